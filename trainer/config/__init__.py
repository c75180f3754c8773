"""From overrides to checked, typed settings. Imports no torch."""

from .checks import check_config
from .identity import flatten, is_within, moved
from .job import Job, path_override
from .schema import DataSettings, DistSettings, Node, Settings, TrainerSettings, is_set, task_kind
from .targets import build, import_modules, locate
from .tree import leaves
