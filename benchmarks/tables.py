"""data=table: `accuracy` against scikit-learn, `speed` against a plain loop, and `scaling`.

Run it as: python -m benchmarks.tables accuracy|speed|scaling
"""

import json
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

import duckdb

ROWS, STEPS, FOLDS = 1_000_000, 2000, 5


def write_table(path: Path, rows: int) -> Path:
    """Sixteen columns of numbers, one of them with gaps, two of categories, dates and a target."""

    def uniform(salt: int) -> str:
        return f"(hash(range * 32 + {salt}) % 1000003 / 1000003)"

    cells = [f"round({uniform(n)} * {10 ** (n % 4)}, 4) AS x{n}" for n in range(15)]
    cells += [
        f"CASE WHEN {uniform(15)} > 0.1 THEN round({uniform(16)}, 4) END AS x15",
        f"'site ' || ({uniform(17)} * 10)::INT AS site",
        f"'shop ' || ({uniform(18)} * 100)::INT AS shop",
        f"DATE '2020-01-01' + ({uniform(19)} * 1500)::INT AS day",
        f"CASE WHEN {uniform(0)} + {uniform(17)} > 1 THEN 'yes' ELSE 'no' END AS target",
    ]
    duckdb.execute(f"COPY (SELECT {', '.join(cells)} FROM range({rows})) TO '{path}'")
    return path


def _settings(path: str) -> list[str]:
    return ["data=table", f"data.path={path}", "data.target=target", "trainer.plot=false"]


def library(path: str) -> dict[str, float]:
    import numpy  # noqa: F401 (its import is no part of reading)

    started, used = time.perf_counter(), time.process_time()
    duckdb.read_csv(path).fetchnumpy()
    return {"wall_s": time.perf_counter() - started, "cpu_s": time.process_time() - used}


def first_step(path: str) -> dict[str, float]:
    """From before anyrank's import to the end of the first step."""
    started, used = time.perf_counter(), time.process_time()
    times = _train(path, 1)
    return {"wall_s": times[0][0] - started, "cpu_s": times[0][1] - used}


def steps(path: str) -> dict[str, float]:
    return _rates(_train(path, STEPS))


def _train(path: str, count: int) -> list[tuple[float, float]]:
    """The clocks after each step. A callback of one's own would slow the steps."""
    import anyrank
    from anyrank.trainer.loop.observers import Display

    times, show = [], Display.after_step

    def note(*arguments: Any) -> None:
        show(*arguments)
        times.append((time.perf_counter(), time.process_time()))

    with tempfile.TemporaryDirectory() as folder, patch.object(Display, "after_step", note):
        anyrank.train([*_settings(path), f"trainer.max_steps={count}", f"run_dir={folder}"])
    return times


def plain_steps(path: str) -> dict[str, float]:
    """The same prepared tensors, model and optimizer, with a shuffling DataLoader."""
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from anyrank.data.load import load_data
    from anyrank.trainer.config.checks import check_config
    from anyrank.trainer.config.compose import Composer
    from anyrank.trainer.loop.build_model import build_model

    composer = Composer()
    settings = check_config(composer.resolve(composer.compose(_settings(path))))
    splits, info = load_data(settings)
    train: Any = splits["train"]
    model = build_model(settings.model, info, 0)
    optimizer = torch.optim.AdamW(model.parameters(), settings.optimizer["lr"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    rows = TensorDataset(train.inputs, train.targets)
    loader = DataLoader(rows, settings.trainer.batch_size, shuffle=True)
    times = []
    for _, (inputs, targets) in zip(range(STEPS), loader, strict=False):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
        times.append((time.perf_counter(), time.process_time()))
    return _rates(times)


def _rates(times: list[tuple[float, float]]) -> dict[str, float]:
    """The first hundred steps are the warm-up."""
    wall, cpu = ((times[-1][n] - times[99][n]) / (len(times) - 100) for n in (0, 1))
    return {"wall_ms": 1e3 * wall, "cpu_ms": 1e3 * cpu}


def _compare(contenders: dict[str, tuple[Callable[[str], Any], Path]], count: int = 3) -> None:
    """Each in processes of its own, in turn."""
    from .measure import Script

    scripts = [
        Script(["-m", "benchmarks.tables", function.__name__, str(path)])
        for function, path in contenders.values()
    ]
    rounds = [[script() for script in scripts] for _ in range(count)]
    for name, runs in zip(contenders, zip(*rounds, strict=True), strict=True):
        figures = (f"{k} {median(run[k] for run in runs):.3f}" for k in runs[0] if k != "seconds")
        print(f"{name:<32}{'  '.join(figures)}", flush=True)


def speed(folder: Path) -> None:
    large, tiny = write_table(folder / "large.csv", ROWS), write_table(folder / "tiny.csv", 1000)
    _compare(
        {
            "DuckDB reads a million rows": (library, large),
            "first step, a thousand rows": (first_step, tiny),
            "first step, a million rows": (first_step, large),
            "a step of anyrank": (steps, large),
            "a step of the plain loop": (plain_steps, large),
        }
    )


def scaling(folder: Path) -> None:
    paths = {n: write_table(folder / f"{n}.csv", n) for n in (1000, ROWS, 10 * ROWS)}
    _compare({f"first step, {n:,} rows": (first_step, path) for n, path in paths.items()}, 1)
    _compare({f"a step, {n:,} rows": (steps, paths[n]) for n in (ROWS, 10 * ROWS)}, 1)


def accuracy(folder: Path) -> None:
    """Accuracy or R², on the same five folds for all."""
    import numpy as np
    from sklearn import datasets, linear_model, neural_network
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    import anyrank
    from anyrank.data.held_out import assign_folds

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")  # scikit-learn's MLP stops at its default of 200 epochs.
    print("| Table | anyrank | scikit-learn's MLP | Its linear model |\n| --- | --- | --- | --- |")
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
        table, path = getattr(datasets, f"load_{name}")(), folder / f"{name}.csv"
        x, y, has_classes = table.data, table.target, "target_names" in table
        labels = [f"class {table.target_names[n]}" for n in y] if has_classes else y
        lines = [[*(f"x{n}" for n in range(x.shape[1])), "target"]]
        lines += [[*row, label] for row, label in zip(x.tolist(), labels, strict=True)]
        path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
        if has_classes:
            rivals = neural_network.MLPClassifier(random_state=0), linear_model.LogisticRegression()
        else:
            mlp = neural_network.MLPRegressor(random_state=0)
            scaled = TransformedTargetRegressor(mlp, transformer=StandardScaler())
            rivals = scaled, linear_model.LinearRegression()
        scores, folds = [], assign_folds(len(y), FOLDS)
        for fold in range(FOLDS):
            held = folds == fold
            given = [f"data.folds={FOLDS}", f"data.fold={fold}", f"run_dir={folder}/{name}{fold}"]
            metrics = anyrank.train([*_settings(str(path)), *given]).metrics
            ours = metrics["val/acc"] if has_classes else 1 - metrics["val/loss"] / np.var(y[held])
            fitted = (make_pipeline(StandardScaler(), r).fit(x[~held], y[~held]) for r in rivals)
            scores.append([ours, *(rival.score(x[held], y[held]) for rival in fitted)])
        cells = " | ".join(f"{100 * mean(own):.1f}" for own in zip(*scores, strict=True))
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            {"accuracy": accuracy, "speed": speed, "scaling": scaling}[sys.argv[1]](Path(scratch))
