from .processes import choose_threads, count_cores

__all__ = ["choose_threads", "count_cores"]
