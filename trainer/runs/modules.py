"""Until its importers are rewritten."""

from .project import code_named, note_callers_modules  # noqa: F401
