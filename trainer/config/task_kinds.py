from .schema import task_kind  # noqa: F401
