"""A run pins the files, the pretrained models and the notebook's code that its config names."""

import csv
import json
import os
import re
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
import yaml

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.reports.report import report
from anyrank.trainer.runs import pinning
from anyrank.trainer.runs.definitions import Definitions
from tests import chats
from tests.projects import JOB
from tests.support import assert_identical, run_command, snapshot, weights_of

EXTRAS = """import os, signal
from pathlib import Path
import anyrank
from torch.nn import functional as F


def scaled(outputs, targets, scale, notes=None):
    if notes:
        with open(notes, "a") as file:
            file.write("a step\\n")
    return F.cross_entropy(outputs, targets, reduction="none") * float(Path(scale).read_text())


class Accident(anyrank.Callback):
    def __init__(self, file=None, text=None, stops=False):
        self.file, self.text, self.stops = file, text, stops

    def after_step(self, run):
        if self.file:
            Path(self.file).write_text(str(self.text))
        if self.stops and run.step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
"""
SCALED = ["task=custom", "task._target_=extras.scaled", "+task.scale=scale.txt"]
ACCIDENT = "+callbacks.accident._target_=extras.Accident"


@pytest.fixture
def project(project):
    project.write({"extras.py": EXTRAS, "scale.txt": "1"})
    return project


def assert_stands(train, *overrides):
    before = snapshot("run")
    assert train(*overrides).status == "finished" and snapshot("run") == before


def assert_refused(train, message, *overrides):
    before = snapshot("run")
    with pytest.raises(UserError, match=message):
        train(*overrides)
    assert snapshot("run") == before


def test_a_file_that_the_config_names_counts_by_its_content(project):
    job = [*SCALED, "scheduler=constant"]
    whole = project.train(*job, "trainer.max_epochs=2", name="whole")
    project.train(*job)
    project.write({"scale.txt": "2"})
    assert_refused(project.train, "scale.txt, which task.scale names, have changed", *job)
    assert run_command("resume", "run", "trainer.max_epochs=2") == 2
    assert_stands(project.train, *job, "allow_changed_files=[task.scale]")
    project.write({"scale.txt": "1", "moved.txt": "1", "other.txt": "3"})
    assert_stands(project.train, *job)
    assert_refused(project.train, "another experiment", *job, "task.scale=other.txt")
    moved = project.train(*job, "task.scale=moved.txt", "trainer.max_epochs=2")
    assert_identical(moved.path, whole.path)


def test_a_file_that_the_run_writes_is_no_input(project):
    project.write({"edited.txt": "before"})
    job = [*SCALED, "+task.notes=notes.txt", ACCIDENT, "+callbacks.accident.file=edited.txt"]
    project.train(*job)
    project.train(*job, "trainer.max_epochs=2")
    assert_stands(project.train, *job, "trainer.max_epochs=2")


def test_the_same_command_does_not_continue_an_interrupted_run_with_other_code(project):
    job = [ACCIDENT, "+callbacks.accident.stops=true"]
    with pytest.raises(KeyboardInterrupt):
        project.train(*job)
    project.use("Softplus")
    assert_refused(project.train, r"parts\.py.*\n.*anyrank resume", *job)
    project.use("Tanh")
    assert_identical(project.train(*job).path, project.train(name="whole").path)


def test_a_large_file_is_read_once_and_again_when_it_changes(project, monkeypatch, tmp_path):
    read, sha256 = [], pinning.file_sha256
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(pinning, "_LARGE_BYTES", 0)
    monkeypatch.setattr(pinning, "file_sha256", lambda path: read.append(path) or sha256(path))
    monkeypatch.setattr(pinning, "time", types.SimpleNamespace(time=lambda: 1e10))
    project.train(*SCALED)
    assert_stands(project.train, *SCALED)
    assert len(read) == 1
    times = os.stat("scale.txt")
    project.write({"scale.txt": "2"})
    os.utime("scale.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_refused(project.train, "have changed", *SCALED)


def test_a_step_that_does_not_repeat_is_not_passed_off_as_the_runs(project, monkeypatch):
    parent = project.train("trainer.log_every=1").path
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: x.relu())
    with pytest.raises(UserError, match=r"(?s)cannot be rebuilt.*checkpoint \(3\)"):
        run_command("fork", parent, "run_dir=fork", "--step=2")
    assert (
        not Path("fork").exists() and run_command("fork", parent, "run_dir=fork", "--step=3") == 0
    )


def retrain_base(folder):
    from safetensors.torch import load_file, save_file

    file = Path(folder, "model.safetensors")
    save_file({name: value * 2 for name, value in load_file(file).items()}, file, {"format": "pt"})


@pytest.fixture
def tune(project):
    chats.save_base(project.folder / "base", "llama")
    rows = chats.write_rows(project.folder / "rows.jsonl", chats.chat_rows(9))

    def tune(*overrides, base="base"):
        job = ["model=huggingface", f"model.path={base}", "data=text", f"data.path={rows}"]
        job += ["data.val_fraction=0", "scheduler=constant", "trainer.max_steps=1"]
        return anyrank.train([*job, "trainer.plot=false", "run_dir=run", *overrides])

    return tune


def test_a_pretrained_folder_is_pinned_by_its_weights_config_and_tokenizer(project, tune):
    whole = tune("trainer.max_steps=2", "run_dir=whole")
    tune()
    project.write({"base/README.md": "A model.", "base/eval_results.json": "{}"})
    shutil.copytree("base", "copy")
    assert_stands(tune, f"model.path={project.folder / 'copy'}")
    chats.tokenizer(frame="$A </s>").save_pretrained("copy")
    assert_refused(tune, "another experiment", "model.path=copy")
    retrain_base("base")
    assert_refused(tune, "which model.path names, have changed")
    assert run_command("resume", "run", "trainer.max_steps=2") == 0
    torch.testing.assert_close(weights_of("run"), weights_of(whole.path), atol=0, rtol=0)
    assert anyrank.load_model("run").config.hidden_act == "silu"
    config = Path("base/config.json")
    config.write_text(config.read_text().replace("silu", "relu"))
    with pytest.raises(UserError, match="base has changed"):
        anyrank.load_model("run")
    assert anyrank.load_model("run", code="current").config.hidden_act == "relu"


@pytest.mark.extended
def test_a_sweep_of_format_3_is_found_although_its_target_has_moved(project, tune):
    job = "model=huggingface model.path=base data=text data.path=rows.jsonl data.val_fraction=0"
    job += " scheduler=constant trainer.max_steps=1 trainer.plot=false seed=1"
    run = tune("seed=1", "data.path=rows.jsonl", "run_dir=sweep/named-by-format-3")
    run.config["model"]["_target_"] = "anyrank.trainer.weights.huggingface.load"
    (run.path / "config.yaml").write_text(yaml.safe_dump(run.config))
    (run.path / "run.json").write_text(json.dumps(run.record | {"format_version": 3, "files": {}}))
    before = snapshot(run.path)
    assert run_command("train", "-m", *job.split(), "run_dir=sweep") == 0
    assert [path.parent.name for path in Path("sweep").glob("*/run.json")] == [run.path.name]
    assert snapshot(run.path) == before
    extended = anyrank.train(f"{job} trainer.max_steps=2 run_dir={run.path}")
    assert [attempt["start_step"] for attempt in extended.record["attempts"]] == [0, 1]


def test_a_model_on_the_hub_is_pinned_by_its_commit(project, tune, monkeypatch):
    import huggingface_hub

    cache = project.folder / "hub"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(commit):
        shutil.copytree("base", cache / f"models--org--tiny/snapshots/{commit}")
        project.write({"hub/models--org--tiny/refs/main": commit})

    job = ["model.path=org/tiny", f"+model.cache_dir={cache}"]
    publish(first := "a" * 40)
    assert tune(*job).config["model"]["revision"] == first
    assert_stands(tune, *job)
    retrain_base("base")
    publish("b" * 40)
    assert_refused(tune, f"Hub has changed.*model.revision': '{first}", *job)
    assert_stands(tune, *job, f"++model.revision={first}")
    assert run_command("fork", "run", "run_dir=again", "--step=0") == 0
    assert_identical("again", "run")


CELL = """
import torch
from torch import nn
import parts

SCALE, seen, BIAS = 2.0, [], torch.ones(3)

def squash(x):
    return parts.activation()(x) + BIAS

class Net(nn.Linear):
    power = 1

    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        seen.append(len(x))
        return squash(super().forward(x)) ** self.power * SCALE
"""
NET = "model._target_=__main__.Net"


@pytest.fixture
def run_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    return lambda text: exec(text, vars(notebook))


def test_a_notebooks_model_counts_by_what_it_does(project, run_cell):
    run_cell(CELL)
    project.train(NET)
    assert_stands(project.train, NET)
    commented = CELL.replace("def squash(x):", 'def squash(x):\n    """Squash."""\n    # Softly.')
    run_cell(f"\n\nunused = 1\n{commented}")
    assert_stands(project.train, NET)
    assert anyrank.load_model("run").out_features == 3
    edits = {
        "Net": ("* SCALE", "/ SCALE"),
        "Net.power": ("power = 1", "power = 3"),
        "squash": ("+ BIAS", "- BIAS"),
        "SCALE": ("2.0", "2.5"),
        "BIAS": ("ones", "zeros"),
    }
    for name, edit in edits.items():
        run_cell(CELL.replace(*edit))
        assert_refused(project.train, rf"code has changed .*: __main__\.{name}\.\n", NET)
        with pytest.raises(UserError, match=f"{name} has changed"):
            anyrank.load_model("run")
    project.use("Softplus")
    run_cell(CELL)
    assert_refused(project.train, r"parts\.py", NET)


def test_a_notebooks_objects_count_by_their_values(run_cell):
    cell = """
import dataclasses, functools, numpy, torch, torchvision.transforms as T

@dataclasses.dataclass
class Sizes:
    width: int = 8

class Base(torch.nn.Module):
    gain = 1

class Layer(Base):
    gain = 5
    def forward(self, x, bias=7): return x + bias

def times(factor):
    def power(n): return factor * power(n - 1) if n else 1
    return power

sizes, layer, double, crop = Sizes(), Layer(), [times(1), times(2)], T.Compose([T.CenterCrop(4)])
table, names = numpy.arange(6), {"a", "b"}

@functools.cache
def make(): return sizes, layer, double, crop, table, names, [n + 9 for n in table]
"""

    def checksums(text):
        run_cell(text)
        return Definitions(["__main__.make"], {}).checksums

    first = checksums(cell)
    assert checksums(cell) == first
    for old in ("= 8", "= 5", "=7", "(2)", "(4)", "(6)", "+ 9"):
        now = checksums(cell.replace(old, re.sub(r"\d", "3", old)))
        assert now.keys() == first.keys() and now != first, old


def test_a_notebooks_objects_may_refer_to_each_other(run_cell):
    cell = """
class Node:
    __slots__ = "weight", "neighbours"

nodes = [Node() for _ in range(30)]
for node in nodes:
    node.weight, node.neighbours = 1, list(nodes)
"""
    run_cell(cell)
    first = Definitions(["__main__.nodes"], {}).checksums
    run_cell(cell)
    assert Definitions(["__main__.nodes"], {}).checksums == first
    run_cell("nodes[-1].weight = 2")
    assert Definitions(["__main__.nodes"], {}).checksums != first


def sweep(*overrides):
    return run_command("train", "-m", *JOB, "run_dir=sweep", *overrides)


@pytest.mark.slow
def test_all_jobs_of_a_sweep_get_the_code_that_it_began_with(project):
    expected = weights_of(project.train("seed=1").path)
    edit = ["+callbacks.accident.file=parts.py", "+callbacks.accident.text=broken"]
    assert sweep("seed=0,1", ACCIDENT, *edit) == 0
    (second,) = Path("sweep").glob("seed-1*")
    torch.testing.assert_close(weights_of(second), expected)


@pytest.mark.extended
def test_a_job_fails_if_its_files_or_data_have_changed_since_its_sweep_began(project):
    edit = ["+callbacks.accident.file=scale.txt", "+callbacks.accident.text=2"]
    assert sweep("seed=0,1", *SCALED, ACCIDENT, *edit, "run_dir=files") == 1
    (record,) = Path("files").glob("seed-1*/run.json")
    assert "scale.txt, which task.scale names, have changed since this sweep" in record.read_text()
    edit = ["+callbacks.accident.file=shift.txt", "+callbacks.accident.text=1"]
    assert sweep("seed=0,1", ACCIDENT, *edit, "run_dir=data") == 1
    (record,) = Path("data").glob("seed-1*/run.json")
    assert "the data has changed since this sweep" in record.read_text()


@pytest.mark.extended
def test_jobs_that_join_a_sweep_on_a_later_day_get_its_first_date(project):
    chats.save_base(project.folder / "base", "llama")
    chats.tokenizer("{{ 'a' * strftime_now('%d')|int }}" + chats.TEMPLATE).save_pretrained("base")
    chats.write_rows(project.folder / "rows.jsonl", chats.chat_rows(9))
    project.write({"sweep/.code/date": "2020-02-03"})
    job = "model=huggingface model.path=base data=text data.path=rows.jsonl data.val_fraction=0"
    job += " trainer.max_steps=1 trainer.plot=false run_dir=sweep seed=1"
    assert run_command("train", "-m", *job.split()) == 0
    (log,) = Path("sweep").glob("*/train.log")
    assert re.search(r"(?<!a)aaa<s><user>", log.read_text())


def counts(*over):
    report([Path("runs")], None, over=over)
    with open("runs/report.csv", newline="") as file:
        return sorted(int(row["n"]) for row in csv.DictReader(file))


def test_a_report_averages_seeds_only_of_the_same_data_and_files(project):
    changes = [{}, {}, {"shift.txt": "1"}, {}, {"scale.txt": "2"}]
    for seed, change in enumerate(changes):
        project.write(change)
        project.train(*SCALED, f"seed={seed}", name=f"runs/{seed}")
    assert counts() == [1, 2, 2]


def test_a_report_averages_folds_only_of_the_same_table(project):
    def train(fold, rows):
        lines = [f"{n % 7 / 3},{n * n % 11 / 5},{'ab'[n % 2]}\n" for n in range(rows)]
        project.write({"rows.csv": "".join(["x,y,kind\n", *lines])})
        job = "data=table data.path=rows.csv data.target=kind data.folds=3 trainer.plot=false"
        anyrank.train(f"{job} trainer.max_epochs=1 data.fold={fold} run_dir=runs/{fold}")

    train(0, 60)
    train(1, 60)
    train(2, 70)
    assert counts("data.fold") == [1, 2]
