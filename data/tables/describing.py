"""The recipe of an export."""

from .encoding import Encoding

recipe = Encoding.recipe
