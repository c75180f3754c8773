"""Signs that an option is at work, where it must leave no trace in the result."""

import gc
import json
import sys

import torch

import anyrank


class Probe(anyrank.Callback):
    """Writes probe-RANK.json into the run folder."""

    def on_start(self, run):
        self.recomputed = False
        for layer in list(run.model.modules())[1:]:  # A pipeline refuses a hook on the whole.
            layer.register_forward_pre_hook(self._note_call)

    def _note_call(self, _layer, _inputs):
        is_in_backward_pass = torch._C._current_graph_task_id() != -1
        self.recomputed |= is_in_backward_pass

    def on_end(self, run):
        seen = {"recomputed": self.recomputed, "offloaded": _offloaded_by_zero_3()}
        (run.folder / f"probe-{run.rank}.json").write_text(json.dumps(seen))


def _offloaded_by_zero_3():
    """On a CPU nothing moves, so this asks DeepSpeed's optimizer which path it takes."""
    module = sys.modules.get("deepspeed.runtime.zero.stage3")
    for found in gc.get_objects() if module else ():
        if type(found) is module.DeepSpeedZeroOptimizer_Stage3:
            return [part for part in ("optimizer", "param") if getattr(found, f"offload_{part}")]
    return []
