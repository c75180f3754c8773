from .feeds import counted_tokens_of  # noqa: F401
