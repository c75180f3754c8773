"""`anyrank replay`: one step again, from the state before it."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..config.job import Job
from ..config.schema import Node
from ..runs import resuming
from ..runs.checkpoint import checkpoint_path, open_checkpoint
from ..runs.outputs import check_folder
from ..runs.stored_run import StoredRun
from .rebuild import (
    RebuildFailed,
    advance,
    check_is_own_step,
    check_step,
    config_of_step,
    copy_up_to,
    cut_of_step,
    first_difference,
    with_chosen_code,
)
from .start import start

log = get_child_logger("replay")


def replay(run: StoredRun, step: int, output: Path, code_choice: str) -> int:
    check_step(run, step, lowest=1)
    if output.resolve() == run.path.resolve():
        raise UserError("--output is the run's own folder.\nName another.")
    check_folder(output, "samples.csv", "samples.png")
    if code_choice != "run":
        resuming.warn_of_changed_code(run, Job("train", run.config), step)
    with tempfile.TemporaryDirectory(prefix="anyrank-replay-") as scratch:
        folder = Path(scratch)
        try:
            copy_up_to(run, step - 1, folder)
            advance(run, folder, step - 1, code_choice)
            check_is_own_step(run, step - 1)
            result = _inspect(run, step, folder, output, code_choice)
            mean = result.pop("mean_since_last_line")
            result["matches_log"] = _matches_log(run, step, folder, mean, code_choice)
        except RebuildFailed as failure:
            return failure.status
    verdicts = {True: "matches the log", False: "does not match the log", None: "was never logged"}
    log.info(f"The loss {verdicts[result['matches_log']]}.")
    print(json.dumps(result))
    return 0


def _inspect(run: StoredRun, step: int, folder: Path, output: Path, code_choice: str) -> Node:
    """With the run's own micro-batches: on one rank, unless BatchNorm saw all ranks' together."""
    config, cut = config_of_step(run, step, folder), cut_of_step(run, step)
    size, norms_see = cut or (1, None)
    ranks = math.ceil(config["trainer"]["batch_size"] / size) if norms_see == "batch" else 1
    config["dist"] |= {"nproc": ranks, "tensor_parallel": 1, "pipeline_parallel": 1}
    config["dist"] |= {"backend": "gloo"} if ranks > 1 else {}  # They may share a GPU.
    config["engine"] = {"name": "ddp"}
    config["trainer"] |= {"skip_steps": None, "compile": False, "ema": None}
    job = Job("replay", config, output=str(output), cut=cut)
    if status := start(with_chosen_code(job, run, folder, step, code_choice)):
        raise RebuildFailed(status)
    return json.loads((folder / "replay.json").read_text())


def _matches_log(
    run: StoredRun, step: int, folder: Path, loss: float | None, code_choice: str
) -> bool | None:
    """`loss` is the mean from the last logged line up to and with the replayed step."""
    logged: dict[int, Any] = {
        line["step"]: line.get("train/loss") for line in run.history() if "lr" in line
    }
    end = min((other for other in logged if other >= step), default=None)
    if end is None:
        has_failed_here = f"at step {step}: it has stopped being finite" in (run.stored.error or "")
        return loss is None if has_failed_here and "the loss is" in str(run.stored.error) else None
    if logged[end] is None or step in (run.config["trainer"].get("skip_steps") or ()):
        return None
    if loss is None or first_difference(run, folder) is not None:
        return False
    expected = logged[end]
    if end > step:
        log.info(f"The log has a mean of several steps, which ends at step {end}.")
        advance(run, folder, step, code_choice)
        unlogged = open_checkpoint(checkpoint_path(folder, step)).progress["unlogged"]
        expected = unlogged.get("loss", 0) / unlogged.get("loss/count", 1)
        advance(run, folder, end, code_choice)
    is_half = config_of_step(run, step, folder)["trainer"]["precision"] in ("bf16", "fp16")
    is_close = math.isclose(loss, expected, rel_tol=1e-3 if is_half else 1e-5, abs_tol=1e-7)
    return is_close and first_difference(run, folder) is None
