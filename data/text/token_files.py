"""Files of token ids."""

from .datasets import TokenBlocks

__all__ = ["TokenBlocks"]
