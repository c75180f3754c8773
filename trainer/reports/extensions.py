"""Telling a run whose length was changed on the way from one that always had its length."""

from contextlib import suppress
from itertools import pairwise

from ..config.schema import Node, SchedulerSettings
from ..optim.schedules import depends_on_length
from ..storage.run_folder import Run
from .code_versions import attempts_that_count

EXTENDED = "extended"


def extension_of(run: Run) -> Node:
    """As one more setting, where the schedule depends on the length: it made another experiment."""
    with suppress(LookupError, TypeError, ValueError):  # Format 1 did not record the lengths.
        node = run.config["scheduler"]
        if depends_on_length(SchedulerSettings(node["name"], milestones=node.get("milestones"))):
            lengths = [(_length(run, a), a["start_step"]) for a in attempts_that_count(run)]
            changes = [
                f"from {before} steps, at step {step}"
                for (before, _), (after, step) in pairwise(lengths)
                if before != after
            ]
            return {EXTENDED: ", then ".join(changes)} if changes else {}
    return {}


def _length(run: Run, attempt: Node) -> int:
    if "total_steps" in attempt:
        return attempt["total_steps"]
    trainer = attempt["settings"]["trainer"]
    by_epochs = (trainer["max_epochs"] or 0) * run.stored.steps_per_epoch
    return min(limit for limit in (trainer["max_steps"], by_epochs) if limit)
