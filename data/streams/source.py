from .feed import describe_stream  # noqa: F401
