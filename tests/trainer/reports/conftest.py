import csv
import itertools
import json

import pytest
import yaml

from anyrank.trainer.reports.report import report

CONFIG = {
    "seed": 0,
    "model.name": "net",
    "model._target_": "anyrank.models.Net",
    "data.name": "mnist",
    "optimizer.name": "sgd",
    "optimizer.lr": 0.1,
    "trainer.batch_size": 64,
    "dist.nproc": 1,
    "engine.name": "ddp",
}


@pytest.fixture
def sweep(tmp_path):
    folder = tmp_path / "sweep"
    folder.mkdir()
    return folder


@pytest.fixture
def write_run(sweep):
    """Write a run folder from dotted config keys and the fields of run.json."""
    numbers = itertools.count()

    def write(settings=None, *, name=None, acc=0.5, history=(), **record):
        folder = sweep / (name or f"run{next(numbers)}")
        folder.mkdir(parents=True)
        config = {}
        for key, value in {**CONFIG, "run_dir": str(folder), **(settings or {})}.items():
            *sections, last = key.split(".")
            node = config
            for section in sections:
                node = node.setdefault(section, {})
            node[last] = value
        record = {
            "format_version": 1,
            "status": "finished",
            "step": 100,
            "total_steps": 100,
            "metrics": {"val/acc": acc, "val/count": 50},
            "error": None,
            "optimized_metric": "val/acc",
            "optimized_mode": "max",
            **record,
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / "run.json").write_text(json.dumps(record))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in history))
        return folder

    return write


@pytest.fixture
def write_fork(write_run):
    def write(parent, step, settings=None, **options):
        return write_run(settings, parent={"path": str(parent), "step": step}, **options)

    return write


@pytest.fixture
def reported(sweep):
    """Report on the sweep: the terminal text, and the rows of report.csv."""

    def run(**options):
        text = report([sweep], None, **options)
        with (sweep / "report.csv").open(newline="", encoding="utf-8") as file:
            return text, list(csv.DictReader(file))

    return run
