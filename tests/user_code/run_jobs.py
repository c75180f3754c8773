"""Trains each job of jobs.json into the folder of its name. One launch spares many imports.

A job that begins with from=NAME:STEP resumes a copy of an earlier one.
"""

import json
import os
import shutil
from pathlib import Path

import anyrank


def rewind(source, step, folder):
    """A copy of a finished run as a kill after that step's checkpoint would have left it."""
    shutil.copytree(source, folder)
    for checkpoint in folder.glob("checkpoints/step-*"):
        if int(checkpoint.name.removeprefix("step-")) > int(step):
            shutil.rmtree(checkpoint)
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    record = json.loads((folder / "run.json").read_text())
    record |= {"status": "running", "checkpoint_step": int(step)}
    (folder / "run.json").write_text(json.dumps(record))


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
