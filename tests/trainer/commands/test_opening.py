"""A stored run is used with its own code, and a stranger's executes nothing unasked."""

import csv
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import anyrank
from anyrank.general_util.errors import UserError
from tests.projects import NET
from tests.support import ANYRANK, SMALL, run_command, snapshot

RUN = Path("run")
COMMANDS = {
    "evaluate": lambda *more: run_command("evaluate", RUN, *more),
    "predict": lambda *more: run_command(
        "predict", RUN, "test", "--output", "a.csv", "--device=cpu", *more
    ),
    "export": lambda *more: run_command(
        "export", RUN, "--format=state_dict", "--output", "a.pt", *more
    ),
    "load_model": lambda **more: anyrank.load_model(RUN, **more),
    "resume": lambda *more: run_command("resume", RUN, "trainer.max_epochs=2", *more),
    "fork": lambda *more: run_command("fork", RUN, "run_dir=fork", "--step=2", *more),
    "replay": lambda *more: run_command("replay", RUN, "--step=2", *more),
}
COPY = {"_target_": "shutil.copyfile", "_args_": ["shift.txt", "marker"]}


@pytest.fixture
def as_stranger(tmp_path, monkeypatch):
    """Call it to go on under an account that has made no run."""
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))


def rewrite(**groups):
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    (RUN / "config.yaml").write_text(yaml.safe_dump(config | groups))


def test_weights_go_into_the_code_that_trained_them(project):
    def probabilities(*flags):
        COMMANDS["predict"](*flags)
        with open("a.csv") as file:
            return [row["probability"] for row in csv.DictReader(file)]

    run, inputs = project.train(), torch.randn(5, 4)
    outputs, rows = anyrank.load_model(run)(inputs), probabilities()
    project.use("Softplus")
    current, before = importlib.import_module("net"), snapshot(next(RUN.glob("code-*")))
    assert project.evaluate() == run.metrics != project.evaluate("--code=current")
    assert probabilities() == rows != probabilities("--code=current")
    assert anyrank.load_model(run)(inputs).equal(outputs)
    assert isinstance(anyrank.load_model(run, code="current")[1], torch.nn.Softplus)
    run_command("export", RUN, "--format=pt2", "--output", "a.pt2")
    assert torch.export.load("a.pt2").module()(inputs).equal(outputs)
    assert importlib.import_module("net") is current and before == snapshot(
        next(RUN.glob("code-*"))
    )


def test_unchanged_code_gives_the_classes_that_the_caller_has(project):
    project.write({"parts.py": "from torch import nn\nclass activation(nn.Tanh): pass"})
    run = project.train()
    project.write({"plots.py": "a = 1"})
    assert isinstance(anyrank.load_model(run)[1], importlib.import_module("parts").activation)


def test_a_package_comes_from_the_snapshot_and_leaves_no_trace(project):
    source = NET.replace("from parts import activation", "from pkg import act")
    files = {"pkg/net.py": source.replace("activation()", "act.Kind()")}
    project.write(files | {"pkg/act.py": "from torch.nn import Tanh as Kind"})
    run = project.train("model._target_=pkg.net.make")
    project.write({"pkg/act.py": "from torch.nn import ReLU as Kind"})
    for _ in ("before the caller imports it", "after"):
        assert isinstance(anyrank.load_model(run)[1], torch.nn.Tanh)
        assert isinstance(importlib.import_module("pkg.net").make()[1], torch.nn.ReLU)
    assert sys.modules["pkg"].act is sys.modules["pkg.act"]


def test_a_module_that_the_run_never_imported_is_taken_as_it_is_now(project):
    run = project.train()
    project.use("Softplus")
    project.write({"plots.py": "from rows import load"})
    assert project.evaluate("data.test._target_=plots.load") == run.metrics


def test_changed_code_without_a_snapshot_is_refused(project):
    run = project.train()
    shutil.rmtree(next(RUN.glob("code-*")))
    assert project.evaluate() == run.metrics
    project.use("Softplus")
    with pytest.raises(UserError, match=r"(?s)parts\.py has changed.*--code current"):
        project.evaluate()


def test_an_own_run_opens_anywhere_without_its_project(project, monkeypatch, tmp_path):
    run = project.train()
    shutil.copytree(run.path, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project.folder)
    project.forget()
    assert isinstance(anyrank.load_model("copy")[1], torch.nn.Tanh)


def test_no_command_calls_what_a_changed_config_names(project):
    project.train()
    rewrite(model=COPY)
    for command in COMMANDS.values():
        with pytest.raises(UserError, match=r"(?s)model._target_: shutil.copyfile.*--trust"):
            command()
    assert not Path("marker").exists()


def test_nothing_hidden_in_a_config_is_executed(project):
    project.train()
    leaves_marker = "open('marker', 'w').close()\ndef make(): pass"
    project.write({"run/brought.py": leaves_marker, "tools.py": "import os\nfrom shutil import *"})
    model = {"_target_": "net.make"}
    names = ["tools.os.system", "tools.copyfile", "run.brought.make", "torch.load", "builtins.eval"]
    names += ["anyrank.general_util.files.write_text", "anyrank.models.net.torch.save", "this.s"]
    names += ["torch.nn.modules.module.torch.hub.load", "net.make.__globals__.clear", ["os.system"]]
    hidden = [{"model": {"_target_": name}} for name in names]
    hidden += [
        {"model": model | {"extra": [{"deep": COPY}]}},
        {"model": model | {"a": "${oc.env:A}"}},
    ]
    hidden += [{"model": model, "imports": [name]} for name in ("run.brought", "this")]
    for groups in hidden:
        rewrite(**groups)
        with pytest.raises(UserError, match="--trust"):
            anyrank.load_model(RUN)
    rewrite(model=model, imports=None, dist={"name": "slurm", "setup": ["touch marker"]})
    with pytest.raises(UserError, match=r"dist\.setup\.0: touch marker"):
        COMMANDS["resume"]()
    assert not Path("marker").exists() and "this" not in sys.modules


def test_a_strangers_run_of_known_code_needs_no_flag(project, as_stranger):
    built_in = anyrank.train([*SMALL, "run_dir=built_in"])
    layer = ["model._target_=torch.nn.Linear", "+model.out_features=3"]
    loss = ["task=custom", "task._target_=torch.nn.CrossEntropyLoss"]
    torchs = project.train(*layer, *loss, name="torchs")
    project.train()
    as_stranger()
    for run in (built_in, torchs):
        assert project.evaluate(name=run.path) == run.metrics
    for command in COMMANDS.values():
        assert (result := command()) == 0 or isinstance(result, torch.nn.Module)


def test_a_strangers_snapshot_needs_trust_which_lasts_until_the_run_changes(project, as_stranger):
    run = project.train()
    as_stranger()
    project.use("Softplus")
    for name in ("evaluate", "load_model", "fork"):
        with pytest.raises(UserError, match=r"the Python files in code-\w+/"):
            COMMANDS[name]()
    assert project.evaluate("--code=current") != run.metrics
    assert project.evaluate("--trust") == project.evaluate() == run.metrics
    (next(RUN.glob("code-*")) / "typing_extensions.py").write_text("open('marker', 'w')")
    with pytest.raises(UserError, match="changed or damaged"):
        project.evaluate()
    rewrite(imports=["this"])
    with pytest.raises(UserError, match="--trust"):
        project.evaluate("--code=current")
    assert project.evaluate("imports=null", "--code=current")


def test_going_on_in_a_strangers_folder_does_not_vouch_for_its_snapshots(project, as_stranger):
    project.train()
    as_stranger()
    project.use("Softplus")
    project.train("trainer.max_epochs=2", "allow_changed_code=true")
    assert project.evaluate()
    with pytest.raises(UserError, match="--trust"):
        COMMANDS["replay"]("--code=run")


def test_a_strangers_working_directory_is_not_searched(project, as_stranger):
    record = project.train().record
    as_stranger()
    record["attempts"][0] |= {"working_dir": str(project.folder.parent), "modules": {}}
    (project.folder.parent / "planted.py").write_text("open('marker', 'w').close()")
    (RUN / "run.json").write_text(json.dumps(record))
    rewrite(imports=["planted"])
    with pytest.raises(UserError, match="planted"):
        anyrank.load_model(RUN)
    assert not Path("marker").exists()


def test_an_own_run_from_before_the_ledger_opens_unless_it_came_from_elsewhere(
    project, as_stranger
):
    record = project.train().record
    del record["attempts"][0]["modules"]
    record["format_version"] = 2
    (RUN / "run.json").write_text(json.dumps(record))
    as_stranger()
    project.use("Softplus")
    shutil.copytree(RUN, "unpacked")
    os.utime("unpacked/config.yaml", (0, 0))
    with pytest.raises(UserError, match="--trust"):
        anyrank.load_model("unpacked")
    assert isinstance(anyrank.load_model(RUN.rename("moved"))[1], torch.nn.Tanh)
    Path("moved").rename(RUN)
    rewrite(model=COPY)
    with pytest.raises(UserError, match="--trust"):
        anyrank.load_model(RUN)


@pytest.mark.slow
def test_a_run_folder_is_no_working_directory_of_ones_own(project, spawn, as_stranger):
    project.train()
    as_stranger()
    project.write({"run/omegaconf.py": "open('marker', 'w')", "run/net.py": "open('marker', 'w')"})
    words = ["export", ".", "--format", "state_dict", "--output", "../a.pt", "--code", "current"]
    output = spawn("env", "-C", project.folder / RUN, *ANYRANK, *words).finish(2)
    assert "model._target_: net.make" in output and not (RUN / "marker").exists()
