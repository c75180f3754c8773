"""`anyrank replay`: one step again, from the state before it. Imports no torch."""

import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path

from ...general_util import JobFailed, UserError, log
from ..config import Job, import_modules
from ..config.compose import absolute
from ..runs import checkpoint_path, fetch, open_checkpoint, outputs, resuming
from .opening import to_train
from .rebuild import RunCopy, check_step
from .start import start

_VERDICTS = {True: "matches the log", False: "does not match the log", None: "was never logged"}


def replay(folder: Path, step: int, output: Path | None, code: str, trust: bool) -> int:
    with (
        to_train(folder, code, trust, step) as run,
        tempfile.TemporaryDirectory(prefix="anyrank-replay-") as scratch,
    ):
        import_modules(run.config.get("imports"))
        check_step(run, step, lowest=1)
        output = absolute(output or f"replay-{run.path.name}-{step}")
        if output.resolve() == run.path.resolve():
            raise UserError("--output is the run's own folder.\nName another.")
        outputs.check_folder(output, "samples.csv", "samples.png")
        if code != "run":
            resuming.warn_of_changed_code(run, Job("train", run.config), step)
        fetch(run.path, step - 1)
        copy = RunCopy(run, Path(scratch), code)
        copy.copy_up_to(step - 1)
        copy.train_to(step - 1)
        copy.refuse_steps_of_parent(step - 1)
        job = copy.job_of("replay", step)
        # With the run's micro-batches: on one rank, unless BatchNorm saw all ranks' together.
        config, (size, norms_see) = job.config, job.cut or (1, None)
        batch_size = run.stored.choices.get("batch_size") or config["trainer"]["batch_size"]
        ranks = math.ceil(batch_size / size) if norms_see == "batch" else 1
        dist = config["dist"] | {"nproc": ranks, "tensor_parallel": 1, "pipeline_parallel": 1}
        if ranks > 1:
            dist["backend"] = "gloo"  # They may share a GPU.
        trainer = config["trainer"] | {"skip_steps": None, "compile": False, "ema": None}
        config = config | {"dist": dist, "engine": {"name": "ddp"}, "trainer": trainer}
        JobFailed.raise_for(start(replace(job, config=config, output=str(output))))
        result = json.loads((copy.folder / "replay.json").read_text())
        result["matches_log"] = _matches_log(copy, step, result.pop("mean_since_last_line"))
    log.info(f"The loss {_VERDICTS[result['matches_log']]}.")
    print(json.dumps(result))
    return 0


def _matches_log(copy: RunCopy, step: int, loss: float | None) -> bool | None:
    """`loss` is the mean from the last logged line up to and with `step`, if that is finite."""
    run = copy.run
    logged = {line["step"]: line.get("train/loss") for line in run.history() if "lr" in line}
    end = min((other for other in logged if other >= step), default=None)
    if end is None:  # A loss that is not finite is never logged: the run fails at its step.
        return True if loss is None and run.status == "failed" and run.stored.step == step else None
    expected = logged[end]
    if expected is None or step in (run.config["trainer"].get("skip_steps") or ()):
        return None
    if loss is None or copy.first_difference() is not None:
        return False
    if end > step:
        log.info(f"The log has a mean of several steps, which ends at step {end}.")
        copy.train_to(step)
        unlogged = open_checkpoint(checkpoint_path(copy.folder, step)).progress["unlogged"]
        expected = unlogged.get("loss", 0) / unlogged.get("loss/count", 1)
        copy.train_to(end)
    is_half = copy.job_of("replay", step).config["trainer"]["precision"] in ("bf16", "fp16")
    is_close = math.isclose(loss, expected, rel_tol=1e-3 if is_half else 1e-5, abs_tol=1e-7)
    return is_close and copy.first_difference() is None
