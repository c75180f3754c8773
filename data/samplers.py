from .order import with_checked_order  # noqa: F401
