"""Until its importers are rewritten."""

from .run_folder import RecordWriter  # noqa: F401
from .stored_run import record_death  # noqa: F401


def package_versions() -> None:
    pass
