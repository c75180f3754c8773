from .order import Mixture  # noqa: F401
