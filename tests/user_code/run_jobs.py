"""Trains each job of jobs.json into the folder of its name. One launch spares many imports.

A job that begins with from=NAME:STEP resumes a copy of an earlier one.
"""

import json
import os
from pathlib import Path

from rewinding import rewind

import anyrank

errors = {}
for name, overrides in json.loads(Path("jobs.json").read_text()).items():
    examples = Path(__file__).parents[2] / "docs/examples/conf"
    if overrides[0].startswith("from="):
        if os.environ["RANK"] == "0":
            rewind(*overrides[0].removeprefix("from=").split(":"), Path(name))
        overrides = overrides[1:]
    try:
        anyrank.train([f"run_dir={name}", *overrides], config_dir=examples)
        errors[name] = None
    except anyrank.RunError as error:
        errors[name] = str(error)
    except KeyboardInterrupt:
        errors[name] = "interrupted"
if os.environ["RANK"] == "0":
    Path("errors.json").write_text(json.dumps(errors))
