"""Until its importers are rewritten."""

from .run_folder import Record  # noqa: F401
