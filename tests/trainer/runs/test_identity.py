"""Old results never stand for other code, data, settings or starting weights."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.reports.diff import diff
from anyrank.trainer.reports.report import sweep_table
from anyrank.trainer.runs.stored_run import open_run
from tests.projects import JOB, NET, PARTS, ROWS
from tests.support import ANYRANK, assert_identical, free_port, run_command, snapshot, weights_of

EXTRAS = """import os
import anyrank
from torch.nn import functional as F


class Shrink(anyrank.Callback):
    def __init__(self, factor=1.0):
        self.factor = factor

    def after_step(self, run):
        run.model[0].weight.data *= self.factor


class Anchored(anyrank.Task):
    def __init__(self, teacher):
        self.teacher = teacher

    def step(self, model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, self.teacher(batch[0]))


def late_loss(outputs, targets):
    import late

    return F.cross_entropy(outputs, targets, reduction="none") * late.WEIGHT
"""
SHRINK = "+callbacks.shrink._target_=extras.Shrink"
TEACHER = ["task=custom", "task._target_=extras.Anchored", "+task.teacher=${model}"]


@pytest.fixture
def project(project):
    project.write({"extras.py": EXTRAS, "late.py": "WEIGHT = 1"})
    return project


def write_base(seed):
    torch.manual_seed(seed)
    save_file(importlib.import_module("net").make().state_dict(), "base.safetensors")


def assert_finished_already(project, *overrides):
    before = snapshot("run")
    project.train(*overrides)
    assert "already finished" in project.output() and snapshot("run") == before


def assert_refused(project, message, *overrides):
    before = snapshot("run")
    with pytest.raises(UserError, match=message):
        project.train(*overrides)
    assert snapshot("run") == before


def test_a_finished_run_is_refused_once_a_module_that_it_imported_has_changed(project):
    importlib.import_module("plots")  # By the script that trains, and not by the run.
    assert set(project.train().record["attempts"][0]["modules"]) == {
        "net.py",
        "parts.py",
        "rows.py",
    }
    project.write({"plots.py": "a = 1", "new.py": ""})
    assert_finished_already(project)
    project.use("Softplus")
    assert_refused(project, r"code has changed .*: parts\.py\.")
    assert_finished_already(project, "allow_changed_code=true")


def test_a_module_that_only_a_step_imports_counts(project):
    task = ["task=custom", "task._target_=extras.late_loss"]
    project.train(*task)
    project.write({"late.py": "WEIGHT = 2"})
    assert_refused(project, r"late\.py", *task)


def test_a_module_imported_by_a_computed_name_counts_in_every_run_of_a_script(project):
    computed = "activation = __import__('pa' + 'rts').activation"
    project.write({"net.py": NET.replace("from parts import activation", computed)})
    project.train(name="first")
    assert "parts.py" in project.train().record["attempts"][0]["modules"]


def test_a_run_keeps_the_code_that_it_imported_although_the_file_is_edited_since(project):
    project.train(name="first")
    Path("parts.py").write_text(PARTS.format("Softplus"))  # This process keeps the old module.
    run = project.train()
    project.forget()
    assert project.evaluate() == run.metrics != project.evaluate("--code=current")


def test_a_run_goes_on_by_hand_with_fixed_code(project):
    project.train()
    project.use("Softplus")
    assert run_command("resume", "run", "trainer.max_epochs=2") == 0
    assert "warning: the code has changed since this run was trained: parts.py" in project.output()
    assert_finished_already(project, "trainer.max_epochs=2")


def test_a_run_from_before_modules_were_recorded_is_judged_by_its_snapshot(project):
    record = project.train().record
    del record["attempts"][0]["modules"]
    record["format_version"] = 2
    Path("run/run.json").write_text(json.dumps(record))
    project.write({"plots.py": "a = 1"})
    assert_finished_already(project)
    project.use("Softplus")
    assert_refused(project, r"parts\.py")


def test_a_finished_run_is_refused_once_its_labels_have_changed(project):
    project.train()
    project.write({"shift.txt": "1"})
    assert_refused(project, "the data has changed")
    assert_finished_already(project, "data.allow_changed=true")


def test_a_finished_run_does_not_stand_for_other_settings(project):
    same = [SHRINK, "+callbacks.shrink.factor=0.9", "trainer.max_epochs=2"]
    project.train(*same)
    for change in ("callbacks.shrink.factor=0.5", "trainer.precision=bf16", "trainer.max_epochs=1"):
        key = change.partition("=")[0]
        assert_refused(project, f"other settings:\n  {key}", *same, f"++{change}")
    harmless = ["trainer.log_every=1", "trainer.precision=auto", "trainer.micro_batch_size=8"]
    assert_finished_already(project, *same, *harmless, "trainer.threads=1")


@pytest.mark.slow
def test_a_sweep_ranks_no_old_results_as_new(project):
    def sweep(*overrides):
        words = [*JOB, SHRINK, "seed=1", "run_dir=sweep", *overrides]
        return run_command("train", "-m", *words), project.output()

    assert sweep()[0] == 0
    before = snapshot("sweep")
    for change, cause in (("+callbacks.shrink.factor=0.5", "factor"), ("trainer.max_epochs=2", "")):
        project.use("Tanh" if cause else "Softplus")
        status, output = sweep(change)
        assert status == 2 and (cause or "parts.py") in output and "Ranked" not in output
    project.use("Tanh")
    project.write({"shift.txt": "1"})
    status, output = sweep()
    assert status == 1 and "No runs." in output
    runs = {path: value for path, value in before.items() if path.name != "multirun.yaml"}
    assert runs.items() <= snapshot("sweep").items()


@pytest.mark.slow
def test_a_node_with_other_code_is_refused_naming_only_imported_files(spawn, tmp_path):
    def run_nodes(status, **second):
        where = ["dist.nnodes=2", f"dist.init_method=tcp://127.0.0.1:{free_port()}"]
        nodes = []
        for rank, changes in enumerate([{}, second]):
            (folder := tmp_path / f"node{rank}").mkdir(exist_ok=True)
            files = {"net": NET, "rows": ROWS, "parts": PARTS.format("Tanh"), "plots": ""}
            for name, text in (files | changes).items():
                (folder / f"{name}.py").write_text(text)
            (folder / "shift.txt").write_text("0")
            words = ["train", *JOB, *where, f"dist.node_rank={rank}", "run_dir=run"]
            nodes.append(spawn("env", "-C", folder, *ANYRANK, *words, GLOO_SOCKET_IFNAME="lo"))
        return [node.finish(status) for node in nodes]

    for output in run_nodes(2, parts=PARTS.format("Softplus"), plots="a = 1"):
        assert "ranks 0 and 1 have different code: parts.py.\n" in output
    assert not (tmp_path / "node0/run").exists()


def test_a_teacher_is_never_made_from_other_weights(project):
    job = [*TEACHER, "init_from=base.safetensors", "scheduler=constant"]
    write_base(1)
    whole = project.train(*job, "trainer.max_epochs=2", name="whole")
    project.train(*job)
    write_base(2)
    assert_refused(project, "have changed", *job)
    assert run_command("resume", "run", "trainer.max_epochs=2") == 2
    assert "its teacher" in project.output()
    assert run_command("evaluate", "run") == 2
    write_base(1)
    assert_identical(project.train(*job, "trainer.max_epochs=2").path, whole.path)


def test_without_a_teacher_a_checkpoint_needs_no_starting_weights(project):
    job = ["init_from=base.safetensors", "scheduler=constant"]
    write_base(1)
    whole = project.train(*job, "trainer.max_epochs=2", name="whole")
    project.train(*job)
    write_base(2)
    assert_refused(
        project, "which init_from names.*\n.*anyrank resume", *job, "trainer.max_epochs=2"
    )
    assert run_command("resume", "run", "trainer.max_epochs=2") == 0
    assert_identical("run", whole.path)
    Path("base.safetensors").unlink()
    assert_finished_already(project, *job, "trainer.max_epochs=2")


def test_a_fork_starts_from_its_parents_weights_or_not_at_all(project):
    project.train(name="base")
    parent = project.train("init_from=base", "trainer.max_epochs=2").path
    assert run_command("fork", parent, "run_dir=early", "--step=2") == 0
    project.train("trainer.max_epochs=2", name="base")
    for step in (0, 2):
        assert run_command("fork", parent, f"run_dir=refused{step}", "--step", step) == 2
        assert "which init_from names, have changed" in project.output()
    assert run_command("replay", parent, "--step=1") == 2
    assert run_command("fork", parent, "run_dir=late", "--step=6") == 0
    assert_identical("early", parent)


def test_a_fork_rebuilds_its_parents_steps_with_the_parents_code(project):
    parent = project.train("scheduler=constant").path
    expected = project.train("scheduler=constant", "trainer.max_steps=2", name="two").path
    project.use("Softplus")
    assert run_command("fork", parent, "run_dir=fork", "optimizer.lr=0", "--step=2") == 0
    torch.testing.assert_close(weights_of("fork"), weights_of(expected), atol=0, rtol=0)
    assert isinstance(anyrank.load_model("fork")[1], torch.nn.Softplus)


@pytest.mark.parametrize("scheduler", ["cosine", "constant"])
def test_an_extended_run_is_another_experiment_if_its_schedule_stretched(project, scheduler):
    job = [f"scheduler={scheduler}", "trainer.max_epochs=2"]
    whole = project.train(*job, name="whole").path
    project.train(job[0])
    extended = project.train(*job).path
    found = json.loads(diff(whole, extended).splitlines()[-1])
    table = sweep_table([whole, extended])
    if scheduler == "cosine":
        assert found["config"] == {"extended": [None, "from 3 steps, at step 3"]}
        assert found["weights"] > 0 and "in 2 groups" in table and "extended" in table
    else:
        assert (found["config"], found["weights"]) == ({}, 0) and "in 1 group" in table


def test_reports_tell_code_apart_by_the_modules_that_were_imported(project):
    first = project.train(name="first").path
    project.write({"plots.py": "a = 1"})
    second = project.train("seed=1", name="second").path
    project.use("Softplus")
    third = project.train("seed=2", name="third").path
    assert "different code" not in sweep_table([first, second])
    assert "different code" in sweep_table([first, third])
    assert "code changed between" in sweep_table([first, project.train("optimizer.lr=1").path])
    assert "imported modules that differ: parts.py\n" in diff(first, third)


@pytest.mark.parametrize(
    "record",
    [
        {"status": "finished", "metrics": {"accuracy": 0.9}},
        {"format_version": 1, "status": "running", "metrics": {}},
        {"accuracy": 0.9},
    ],
)
def test_another_programs_results_are_refused_untouched(project, record):
    theirs = {"run.json": json.dumps(record), "config.yaml": "lr: 0.1", "model.safetensors": "w"}
    project.write({f"run/{name}": text for name, text in theirs.items()})
    assert_refused(project, "Choose another run_dir")


def test_a_run_that_failed_before_its_first_step_gives_up_its_folder(project):
    project.write({"net.py": "def make(): raise KeyError"})
    with pytest.raises(KeyError):
        project.train()
    assert open_run(Path("run")).status == "failed"
    project.write({"net.py": NET})
    assert project.train().status == "finished"


def test_a_moved_project_still_finds_its_run_finished(project, monkeypatch):
    project.train()
    moved = project.folder.with_name("moved")
    shutil.move(project.folder, moved)
    monkeypatch.chdir(moved)
    monkeypatch.syspath_prepend(moved)
    project.forget()
    assert_finished_already(project)
