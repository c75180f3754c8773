"""Evaluating a run that successive halving has paused."""

import copy
from dataclasses import replace

from ...general_util.errors import UserError
from ...general_util.logger import get_child_logger
from ..attempts.rungs import asked_by
from ..builders.parts import TrainingParts
from ..callbacks.display import format_metrics
from ..config.phases import NAME_A_METRIC
from ..storage.metric_keys import MetricKey
from ..training.consensus import Consensus
from ..training.run_files import RunFiles

log = get_child_logger("train")


def evaluate_at_rung(parts: TrainingParts, files: RunFiles, consensus: Consensus) -> bool:
    """False if the run was told to stop first.

    The step's checkpoint is written already, and the run goes on from there in a new process.
    So nothing that this evaluation does can reach the rest of the run.
    """
    progress = parts.progress
    metrics: dict[str, float] | None = progress.metrics
    if progress.evaluated_step != progress.step:
        sets = [held_out for held_out in parts.evaluator.sets if _is_validation(held_out.name)]
        metrics = replace(parts.evaluator, sets=sets).run(consensus.should_stop)
    if metrics is None:
        return False
    if not (metrics := {key: value for key, value in metrics.items() if _is_validation(key)}):
        raise UserError(
            "sweep.halving needs a val split to go by, and this run has none.\n"
            "Hold one out, as with data.val_fraction=0.1."
        )
    objective = copy.copy(parts.objective)
    objective.settle(metrics)
    if objective.metric is None:
        raise UserError(f"sweep.halving needs a metric to go by.\n{NAME_A_METRIC}")
    asked = asked_by(files.job.settings)
    files.record_rung(metrics, metric=objective.metric, mode=objective.mode, asked=asked)
    log.info(f"Paused at step {progress.step:,}: {format_metrics(metrics)}")
    return True


def _is_validation(key: str) -> bool:
    return MetricKey.parse(key).split == "val"
