"""Ranks, logging, seeding and files: the layer that everything else stands on.

The names here need no torch.
"""

from .errors import JobFailed, RunError, UserError, print_error, suggestion
from .files import file_sha256, json_sha256, replacing, write_json, write_text
from .logger import in_notebook, log, printable, silenced, table_lines
from .patches import patched, replaced
from .redaction import redacted
