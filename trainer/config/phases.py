from .checks import NAME_A_METRIC, obstacle_to, stored_part  # noqa: F401
