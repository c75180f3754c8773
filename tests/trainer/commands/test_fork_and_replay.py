"""Forks and replays, against the runs that they came from and against plain loops."""

import json
import re
import shlex
import shutil

import lab
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from anyrank.general_util.errors import RunError, UserError
from anyrank.general_util.seeding import Stream, derive, permutation
from anyrank.trainer import cli
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import assert_has_weights, batches, own, plain_loop
from tests.support import (
    ANYRANK,
    ROOT,
    SMOOTH,
    TRAIN,
    assert_identical,
    history_of,
    run_command,
    snapshot,
    torchrun,
    weights_of,
    write_image_folder,
)

PARENT = [
    *SMOOTH,
    "trainer.max_epochs=2",
    "trainer.keep_checkpoints=9",
    "trainer.checkpoint_every=4",
    "trainer.log_every=3",
    "trainer.ema=0.9",
    "+callbacks.d._target_=lab.Diary",
]
VERSION_1 = ROOT / "tests/fixtures/run-v1"


def forked(parent, step, folder, *overrides):
    assert run_command("fork", parent, f"run_dir={folder}", *overrides, "--step", step) == 0
    return open_run(folder)


def replayed(capsys, run, step, output):
    assert run_command("replay", run, "--step", step, "--output", output) == 0
    printed = capsys.readouterr().out
    return json.loads(printed.splitlines()[-1]), printed


@pytest.mark.parametrize("step", [0, 3, 4, 7, 10])
def test_a_fork_without_changes_ends_as_its_parent(reference, tmp_path, capsys, step):
    parent = shutil.copytree(reference(*PARENT), tmp_path / "parent")
    before = snapshot(parent)
    fork = forked(parent, step, tmp_path / "fork")
    assert snapshot(parent) == before
    assert_identical(fork.path, parent)
    assert fork.record["parent"] == {"path": str(parent), "step": step}
    assert "warning" not in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fork", "parent"]


@pytest.mark.slow
@pytest.mark.extended
def test_a_parent_on_two_ranks_forks_to_the_same_bits_and_replays(spawn, tmp_path):
    config = [*PARENT, "trainer.micro_batch_size=null", "run_dir=parent"]
    spawn(*torchrun("--nproc-per-node=2"), ROOT / "train.py", *config).finish()
    spawn(*ANYRANK, "fork", "parent", "--step", 3, "run_dir=fork").finish()
    assert open_run(tmp_path / "fork").record["world_size"] == 2
    assert_identical(tmp_path / "fork", tmp_path / "parent")
    result = json.loads(spawn(*ANYRANK, "replay", "parent", "--step", 5).finish().splitlines()[-1])
    assert (result["matches_log"], len(result["samples"])) == (True, 1)


def test_a_fork_goes_on_with_another_rate_resumes_and_outlives_its_parent(train, tmp_path):
    parent = train(*own("Small", "Table")).path
    fork = forked(parent, 2, tmp_path / "fork", "optimizer.lr=0.5")
    shutil.rmtree(parent)
    assert run_command("resume", fork.path, "trainer.max_epochs=2") == 0
    torch.manual_seed(0)
    model = lab.Small()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    for step, (inputs, targets) in enumerate(batches(lab.Table(), epochs=2)):
        optimizer.param_groups[0]["lr"] = 0.1 if step < 2 else 0.5
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert_has_weights(fork.path, model)
    with pytest.raises(UserError, match="those of its parent"):
        forked(fork.path, 1, tmp_path / "earlier")


@pytest.mark.extended
def test_each_stretch_is_rebuilt_with_the_length_that_it_had(train, tmp_path, capsys):
    config = [*SMOOTH, "trainer.keep_checkpoints=1", "trainer.log_every=1"]
    parent = train(*config, f"run_dir={train(*config).path}", "trainer.max_epochs=3").path
    shutil.rmtree(parent / "checkpoints")
    assert_identical(forked(parent, 7, tmp_path / "fork").path, parent)


def test_a_fork_takes_other_data_but_no_other_optimizer(train, tmp_path):
    parent = train(*own("Small", "Table")).path
    assert forked(parent, 2, tmp_path / "a", "data.train._target_=lab.Partly").status == "finished"
    for overrides, message in (
        ([f"run_dir={tmp_path / 'b'}", "optimizer=adamw"], "optimizer._target_ cannot change"),
        ([f"run_dir={parent / 'inside'}"], "lies in the run"),
        ([f"run_dir={tmp_path}"], "exists already"),
        ([], "run_dir=NEW"),
    ):
        with pytest.raises(UserError, match=message):
            run_command("fork", parent, *overrides, "--step=2")


def step_with_sample_17():
    order = permutation(derive(0, Stream.ORDER, 0), 41).tolist()
    return order.index(17) // 16 + 1


@pytest.mark.parametrize("log_every", [1, 50])
def test_replay_puts_a_poisoned_sample_first(train, tmp_path, capsys, log_every):
    config = own(
        "Small", "Table", "task=regression", "+task.loss=mse", f"trainer.log_every={log_every}"
    )
    run = train(*config, "data.train._target_=lab.Mislabelled", "data.test._target_=lab.Amounts")
    step = step_with_sample_17()
    result, _ = replayed(capsys, run.path, step, tmp_path / "out")
    before = plain_loop(
        lab.Small, lab.Mislabelled(), lambda m, b: F.mse_loss(m(b[0]), b[1]), steps=step - 1
    )
    inputs, targets = torch.utils.data.default_collate(
        [lab.Mislabelled()[n] for n in result["samples"]]
    )
    losses = (before(inputs) - targets).square().mean(1)
    before.zero_grad()
    losses.mean().backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in before.parameters()]).item()
    assert (result["samples"][0], result["matches_log"], result["step"]) == (17, True, step)
    assert result["sample_losses"] == pytest.approx(losses.tolist(), 1e-4)
    assert (result["loss"], result["grad_norm"]) == pytest.approx(
        (losses.mean().item(), norm), 1e-4
    )


def test_the_commands_that_a_diverged_run_prints_find_the_sample_and_train_on(
    train, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my $(run)"
    config = own("normed", "Amounts", "data.train._target_=lab.Poisoned", "+data.train.value=nan")
    with pytest.raises(RunError, match="stopped being finite") as error:
        train(*config, "trainer.micro_batch_size=16", f"run_dir='{folder}'")
    replay, _, skip = (
        shlex.split(line)[1:] for line in str(error.value).splitlines() if line.startswith("  ")
    )
    assert cli._dispatch(replay) == 0
    printed = capsys.readouterr().out
    result = json.loads(printed.splitlines()[-1])
    assert (result["samples"][0], result["loss"], result["matches_log"]) == (17, None, True)
    assert "the data of sample 17, and reaches 0 (Linear)" in printed
    assert cli._dispatch(skip) == 0
    assert all(weight.isfinite().all() for weight in weights_of(f"{folder}-fork").values())


def test_a_diverged_run_advises_a_step_from_before_the_loss_rose(train, tmp_path):
    config = own("Small", "Amounts", "task=regression", "+task.loss=mse", "trainer.log_every=1")
    with pytest.raises(RunError) as error:
        train(
            *config, "scheduler=custom", "scheduler._target_=lab.exploding", "trainer.max_epochs=30"
        )
    assert 3 <= int(re.search(r"--step (\d+) optimizer.lr=0.01", str(error.value))[1]) <= 6


def test_replay_names_files_draws_them_and_notices_other_code(train, tmp_path, capsys, monkeypatch):
    root = write_image_folder(tmp_path / "images")
    config = [
        "data=image_folder",
        f"data.root={root}",
        "trainer.max_steps=2",
        "trainer.batch_size=9",
    ]
    run = train(*config, "trainer.plot=false", "trainer.log_every=1")
    result, printed = replayed(capsys, run.path, 2, tmp_path / "out")
    worst = result["samples"][0]  # The classes take turns in the listing.
    assert (
        f"{root}/train/{('cat', 'dog', 'éléphant')[worst % 3]}/"
        in printed.split("loss\n")[1].splitlines()[0]
    )
    assert (result["matches_log"], Image.open(tmp_path / "out/samples.png").size) == (
        True,
        (56, 56),
    )
    monkeypatch.setattr(F, "relu", lambda x, inplace=False: x.tanh())
    assert replayed(capsys, run.path, 2, tmp_path / "out")[0]["matches_log"] is False


@pytest.mark.slow
def test_changed_code_is_named_and_the_runs_own_can_be_used(spawn, tmp_path):
    source = "from torch import nn\ndef model(): return nn.Sequential(nn.Linear(5, 3), nn.{}())\n"
    (tmp_path / "edited.py").write_text(source.format("ReLU"))
    spawn(*TRAIN, *own("Small", "Table", "model._target_=edited.model", "run_dir=run")).finish()
    (tmp_path / "edited.py").write_text(source.format("Softplus"))
    before = snapshot(tmp_path / "run")
    output = spawn(*ANYRANK, "replay", "run", "--step", 1).finish()
    assert "the code has changed since this run was trained: edited.py" in output
    assert json.loads(output.splitlines()[-1])["matches_log"] is False
    spawn(*ANYRANK, "fork", "run", "--step", 2, "run_dir=fork", "--code", "run").finish()
    assert_identical(tmp_path / "fork", tmp_path / "run")
    assert snapshot(tmp_path / "run") == before


def test_a_run_of_format_1_forks_and_replays(tmp_path, capsys):
    fork = forked(VERSION_1, 5, tmp_path / "fork")
    torch.testing.assert_close(weights_of(fork.path), weights_of(VERSION_1))
    assert len(history_of(fork.path)) == len(history_of(VERSION_1))
    assert replayed(capsys, VERSION_1, 2, tmp_path / "out")[0]["matches_log"] is True
    assert run_command("diff", VERSION_1, fork.path) == 0


@pytest.mark.parametrize("command", [["fork", "run_dir=new"], ["replay"]])
def test_a_step_past_the_end_and_a_folder_that_is_no_run_are_named(tmp_path, command):
    with pytest.raises(UserError, match="reached step 6, so it has no step 7"):
        cli._dispatch([command[0], str(VERSION_1), "--step", "7", *command[1:]])
    with pytest.raises(UserError, match="is not a run folder"):
        cli._dispatch([command[0], str(tmp_path), "--step", "1", *command[1:]])


def test_a_fork_unfreezes_a_layer_and_keeps_the_step_that_it_came_from(train, tmp_path, capsys):
    often = ["trainer.checkpoint_every=1", "trainer.keep_checkpoints=1", "trainer.max_epochs=2"]
    parent = train(*own("Small", "Table", "freeze=['0.weight']", "trainer.ema=0.5", *often)).path
    fork = forked(parent, 2, tmp_path / "fork", "freeze=null")
    assert not weights_of(fork.path)["0.weight"].equal(weights_of(parent)["0.weight"])
    assert replayed(capsys, fork.path, 3, tmp_path / "out")[0]["matches_log"] is True


def test_replay_does_not_vouch_for_a_step_that_it_could_not_rebuild(train, tmp_path, capsys):
    config = own("Small", "Table", "+callbacks.c._target_=rewinding.Forgetful")
    assert replayed(capsys, train(*config).path, 2, tmp_path / "out")[0]["matches_log"] is False
