"""Run folders, which docs/reference/formats.md describes: writing, opening and resuming them.

The names here need no torch.
"""

from .bucket import fetch, url_of
from .checkpoint import Checkpoint, checkpoint_path, open_checkpoint, saved_steps
from .metrics import MetricKey, finite_or_none
from .progress import Length, Progress
from .run_folder import Record, RecordWriter
from .stored_run import StoredRun, find_run, open_run, read_record
