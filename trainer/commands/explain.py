"""`anyrank explain`: how much the held-out loss rises when a table's column is shuffled."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ...data.tables.encoding import Encoding
from ...general_util import UserError, silenced, table_lines
from ..config.compose import Composer
from ..loop.stored_model import stored_info
from ..reports.tables import write_csv
from ..runs import open_run, outputs
from .evaluate import evaluation_job
from .evaluate_job import scoring_here
from .opening import ChosenWeights

# All shuffles together put about this many rows through the model, and fewer if they are wide.
_ROWS_IN_ALL, _CELLS_IN_ALL = 500_000, 200_000_000
_LEAST_ROWS, _MOST_SHUFFLES = 200, 20


def explain(chosen: ChosenWeights, output: Path | None) -> str:
    with evaluation_job(Composer(), [], chosen) as job:
        if not (table := stored_info(open_run(job.folder)).table):
            raise UserError(
                f"explain ranks the columns of a table, and {chosen.folder} was trained with "
                f"data={job.settings.data.name}.\nGive it a run with data=table."
            )
        if output:
            paths = (getattr(job.settings.data, key) for key in ("path", "val_path", "test_path"))
            outputs.check_csv_file(output, *map(Path, filter(None, paths)))
        with silenced(), scoring_here(job) as scorer:
            split, samples = next(iter(scorer.splits.items()))
            rises, rows, loss = _rises(Encoding.of(table), samples, scorer, job.settings.seed)
    ranked = sorted(rises, key=lambda name: -rises[name])
    if output:
        cells = [("column", "importance"), *((name, rises[name]) for name in ranked)]
        write_csv(cells, output, is_named=True)
    lines = table_lines([["column", *ranked], ["importance", *(f"{rises[n]:.4g}" for n in ranked)]])
    about = f"The loss on {rows:,} {split} rows is {loss:.4g}. Shuffling a column raises it by:"
    return "\n".join([about, *lines])


def _rises(
    encoding: Encoding, samples: Any, scorer: Any, seed: int
) -> tuple[dict[str, float], int, float]:
    """By column. Also the number of rows that were scored, and their loss."""
    places: dict[str, list[int]] = {}
    for place, entry in enumerate(encoding.recipe()["inputs"]):
        places.setdefault(entry["column"], []).append(place)
    budget = max(min(_ROWS_IN_ALL, _CELLS_IN_ALL // encoding.width) // len(places), _LEAST_ROWS)
    generator = np.random.default_rng(seed)
    samples = samples.subset(np.sort(generator.permutation(len(samples))[:budget]))
    # Each column gets the same orders, so that chance favours none.
    shuffles = min(budget // len(samples), _MOST_SHUFFLES)
    orders = [generator.permutation(len(samples)) for _ in range(shuffles)]

    def loss_with(columns: list[int], order: np.ndarray) -> float:
        inputs = samples.inputs.clone()
        inputs[:, columns] = samples.inputs[:, columns][order]
        return float(scorer.evaluator({"val": replace(samples, inputs=inputs)}).run()["val/loss"])

    loss = loss_with([], orders[0])
    rises = {name: fmean(loss_with(at, o) - loss for o in orders) for name, at in places.items()}
    return rises, len(samples), loss
