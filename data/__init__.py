"""Where samples come from, their order, and their augmentation."""

from ..general_util.logger import get_child_logger

log = get_child_logger("data")
