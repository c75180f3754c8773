from .load import checked_data, log_splits, refuse_streams_split_by_rank  # noqa: F401
