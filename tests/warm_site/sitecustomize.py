"""Python imports this at its start, so a launcher's processes can come from the warm server."""

import os
import re
import runpy
import sys

_SLOW_TO_START = r"train\.py|-m anyrank|bin/torchrun|bin/deepspeed|deepspeed\.launcher|handed_job"
# The fork server has a descriptor to inherit, and is started warm in another way.
_command = " ".join(sys.orig_argv)
if re.search(_SLOW_TO_START, _command) and "fork_server" not in _command:
    _tests = os.path.dirname(os.path.dirname(__file__))
    runpy.run_path(os.path.join(_tests, "warm.py"))["hand_over"]()
