from .held_out import assign_folds  # noqa: F401
