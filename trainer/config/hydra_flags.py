from .compose import complete, format_config, show_info  # noqa: F401
