"""data=table: its error and CPU time beside CatBoost's, `speed` beside a plain loop, `scaling`.

python -m benchmarks.tables [FOLDER | FILE:TARGET]… [KEY=VALUE]…
python -m benchmarks.tables speed|scaling

A folder may list its tables in tables.csv, with the columns `file` and `target`. Without any, the
tables are those in $ANYRANK_DATA/tables, or else the four that scikit-learn brings.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest.mock import patch

ROWS, STEPS = 1_000_000, 2000
# For a folder without a list. Any other table's target is its last column.
USUAL_TARGETS = ("median_house_value", "price", "class", "sound", "target")
MOST_CLASSES = 10
CHILD = "--child"


def write_table(path: Path, rows: int) -> Path:
    """Sixteen columns of numbers, one of them with gaps, two of categories, dates and a target."""
    import duckdb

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
    data = ["data=table", f"data.path={path}", "data.target=target"]
    return [*data, "model=mlp", "trainer.plot=false"]


def library(path: str) -> dict[str, float]:
    import duckdb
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
    from anyrank.trainer.loop.metrics_log import Display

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
        Script(["-m", "benchmarks.tables", CHILD, function.__name__, str(path)])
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


def catboost(train_path: str, test_path: str, target: str, task: str) -> dict[str, float]:
    """A whole script, at CatBoost's defaults."""
    import numpy as np
    import pandas as pd
    from catboost import CatBoostClassifier, CatBoostRegressor

    train, test = pd.read_csv(train_path), pd.read_csv(test_path)
    known, wanted = train.pop(target), test.pop(target).to_numpy()
    texts = dict.fromkeys(train.select_dtypes(exclude=["number", "bool"]), "")
    kind = CatBoostRegressor if task == "regression" else CatBoostClassifier
    model = kind(verbose=0, thread_count=1, allow_writing_files=False)
    model.fit(train.fillna(texts), known, cat_features=list(texts))
    if task == "regression":
        return {"rmse": float(np.sqrt(np.mean((model.predict(test.fillna(texts)) - wanted) ** 2)))}
    probabilities = model.predict_proba(test.fillna(texts))
    loss = -np.log(probabilities[wanted[:, None] == model.classes_]).mean()
    accuracy = (model.classes_[probabilities.argmax(1)] == wanted).mean()
    return {"loss": float(loss), "acc": float(accuracy)}


def _tables(given: list[str], scratch: Path) -> Iterator[tuple[Path, str | None]]:
    """Each file, with its target if that is given."""
    import pandas as pd

    usual = Path(os.environ.get("ANYRANK_DATA", scratch), "tables")
    if not given and not usual.is_dir():
        from sklearn import datasets

        (usual := scratch / "tables").mkdir()
        for name in ("wine", "breast_cancer", "digits", "diabetes"):
            frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
            frame.to_csv(usual / f"{name}.csv", index=False)
    for entry in given or [str(usual)]:
        name, _, target = entry.partition(":")
        if not (path := Path(name)).is_dir():
            yield path, target or None
        elif (path / "tables.csv").exists():
            listed = pd.read_csv(path / "tables.csv")
            yield from zip((path / file for file in listed["file"]), listed["target"], strict=True)
        else:
            yield from ((file, None) for file in sorted(path.glob("*.csv*")))


def _with_cpu_time(arguments: list[str]) -> dict[str, float]:
    from .measure import Script

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    figures = Script(arguments)()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return figures | {"cpu_s": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime}


def _contest(frame: Any, target: str, seed: int, overrides: list[str]) -> list[dict[str, float]]:
    """The figures on a random quarter of the rows, which chooses nothing.

    They are anyrank's, CatBoost's on the same training rows, and CatBoost's on those and on val.
    """
    from anyrank.data.load import load_data
    from anyrank.trainer.config.checks import check_config
    from anyrank.trainer.runs.stored_run import open_run

    is_amount = frame[target].dtype.kind in "if" and frame[target].nunique() > MOST_CLASSES
    task = "regression" if is_amount else "classification"
    with tempfile.TemporaryDirectory() as folder:
        train, test, run = (f"{folder}/{name}" for name in ("train.csv", "test.csv", "run"))
        held_out = frame.sample(frac=0.25, random_state=seed)
        held_out.to_csv(test, index=False)
        frame.drop(held_out.index).to_csv(train, index=False)
        data = [f"data.path={train}", f"data.test_path={test}", f"data.target='{target}'"]
        # Real tables have repeated rows, which help both alike.
        data += ["data.allow_overlap=true", f"task={task}", f"run_dir={run}"]
        one_core = ["trainer.device=cpu", "trainer.threads=1"]
        ours = _with_cpu_time(["train.py", "data=table", *data, *one_core, *overrides])
        metrics = json.loads(Path(run, "run.json").read_text())["metrics"]
        ours |= {key[5:]: value for key, value in metrics.items() if key.startswith("test/")}
        stored = open_run(Path(run))
        trained: Any = load_data(check_config(stored.config), stored=stored.stored)[0]["train"]
        frame.drop(held_out.index).iloc[trained.indices].to_csv(f"{folder}/same.csv", index=False)
        scripts = (
            ["-m", "benchmarks.tables", CHILD, "catboost", path, test, target, task]
            for path in (f"{folder}/same.csv", train)
        )
        return [ours, *map(_with_cpu_time, scripts)]


def beside_catboost(arguments: list[str], scratch: Path) -> None:
    """The error is the RMSE or the log loss. A small table's is the mean over three splits."""
    import pandas as pd

    overrides, rows = [word for word in arguments if "=" in word], []
    print("| Table | Rows | Error | Ratio | With val too | Wrong classes | CPU seconds |")
    print("| --- " * 7 + "|")
    for path, target in _tables([word for word in arguments if "=" not in word], scratch):
        frame = pd.read_csv(path)
        target = target or next((n for n in USUAL_TARGETS if n in frame), frame.columns[-1])
        seeds = range(3 if len(frame) < 1500 else 1)
        rounds = [_contest(frame, target, seed, overrides) for seed in seeds]
        ours, same, more = (pd.DataFrame(side).mean() for side in zip(*rounds, strict=True))
        name, wrong = "rmse" if "rmse" in same else "loss", ""
        row = {"error": ours[name] / same[name], "error, with val too": ours[name] / more[name]}
        if "acc" in same and max(ours["acc"], same["acc"]) < 1:
            row["share of wrong classes"] = (1 - ours["acc"]) / (1 - same["acc"])
            wrong = f"{1 - ours['acc']:.2%}, {1 - same['acc']:.2%}"
        rows.append(row | {"CPU time": ours["cpu_s"] / same["cpu_s"]})
        print(
            f"| {path.name.partition('.')[0]} | {len(frame):,} | {ours[name]:.5g} | "
            f"{row['error']:.3f} | {row['error, with val too']:.3f} | {wrong} | "
            f"{ours['cpu_s']:.1f}, {same['cpu_s']:.1f} |",
            flush=True,
        )
    print("\nanyrank's over CatBoost's, as the geometric mean and the highest:")
    for name, ratios in pd.DataFrame(rows).items():
        print(f"{name}: {geometric_mean(ratios.dropna()):.3f}, {ratios.max():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        match sys.argv[1:]:
            case [first, function, *words] if first == CHILD:
                print(json.dumps(globals()[function](*words)))
            case ["speed" | "scaling" as function]:
                globals()[function](Path(temporary))
            case words:
                beside_catboost(words, Path(temporary))
