"""Turning a finished run back into an interrupted one, and a callback that cannot go back."""

import json
import shutil

import anyrank
from anyrank.trainer.runs import frozen


class Forgetful(anyrank.Callback):
    """Changes what the model computes after its first step, by a flag that no checkpoint has."""

    is_warm = False

    def on_start(self, run):
        run.model[1].register_forward_hook(lambda _, __, out: out.sin() if self.is_warm else out)

    def after_step(self, run):
        self.is_warm = True


def rewind(source, step, folder):
    """A copy of a finished run as a kill after that step's checkpoint would have left it."""
    shutil.copytree(source, folder)
    for checkpoint in folder.glob("checkpoints/step-*"):
        if int(checkpoint.name.removeprefix("step-")) > int(step):
            shutil.rmtree(checkpoint)
    for path in filter(frozen.is_shortened, folder.glob("checkpoints/frozen/*")):
        path.write_bytes(frozen.whole_content(path))
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    record = json.loads((folder / "run.json").read_text())
    record |= {"status": "running", "checkpoint_step": int(step)}
    (folder / "run.json").write_text(json.dumps(record))
