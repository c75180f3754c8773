"""Turning a finished run back into an interrupted one."""

import json
import shutil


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
