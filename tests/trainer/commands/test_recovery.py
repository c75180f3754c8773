"""Running out of memory halves the micro-batch, and changes no result."""

import lab
import on_device
import pytest
import torch
from rewinding import rewind

from anyrank.general_util.errors import RunError
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import own
from tests.support import (
    ANYRANK,
    ROOT,
    TRAIN,
    assert_agree,
    assert_identical,
    extended,
    run_command,
    torchrun,
)

UNCUT = ["trainer.micro_batch_size=null", "trainer.max_epochs=2", "trainer.log_every=1"]
UNCUT += ["trainer.checkpoint_every=2", "trainer.keep_checkpoints=9"]
CRAMPED = own("Small", "Table", "model._target_=on_device.Cramped", *UNCUT)
CRAMPED.append("+callbacks.clock._target_=on_device.Clock")
SPACIOUS = own("Small", "Table", "model._target_=on_device.Spacious", *UNCUT, "trainer.device=cuda")
SPACIOUS.append("+callbacks.cap._target_=on_device.Cap")


@pytest.fixture(autouse=True)
def fresh_clock():
    yield
    on_device.Clock.step, on_device.Clock.is_running = 0, False


def cuts_of(folder):
    attempts = open_run(folder).record["attempts"]
    return [(attempt["start_step"], attempt["micro_batch_size"]) for attempt in attempts]


def test_a_run_goes_on_from_its_checkpoint_with_half_the_size(train, reference, monkeypatch):
    expected = reference(*CRAMPED)
    monkeypatch.setenv("LIMIT", "0 5 4")
    run = train(*CRAMPED)
    assert cuts_of(run.path) == [(0, 16), (4, 8), (4, 4)]
    assert_agree(run.path, expected, world_size=1)
    assert (run.path / "train.log").read_text().count("ran out of memory") == 2


def test_resuming_and_forking_keep_each_steps_size(train, tmp_path, monkeypatch):
    monkeypatch.setenv("LIMIT", "0 8 3")
    options = [*CRAMPED, "+model.dropout=0.5"]
    halved = train(*options).path
    monkeypatch.delenv("LIMIT")
    rewind(halved, 4, tmp_path / "resumed")
    assert_identical(train(*options, f"run_dir={tmp_path / 'resumed'}").path, halved)
    for step, expected in ((3, halved), (1, train(*options).path)):
        assert run_command("fork", halved, f"run_dir={tmp_path / str(step)}", "--step", step) == 0
        assert_identical(tmp_path / str(step), expected)


def test_evaluation_halves_alone_and_counts_the_same_samples(train, reference, capsys):
    limited = [*CRAMPED, "trainer.eval_batch_size=16", "trainer.max_eval_batches=2"]
    run = train(*limited, "+model.in_evaluation=5")
    assert {size for _, size in cuts_of(run.path)} == {16}
    assert run.record["choices"]["eval_micro_batch_size"] == 4
    assert run.metrics == pytest.approx(open_run(reference(*limited)).metrics)


def test_the_evaluate_command_halves_too(train, monkeypatch, capsys):
    run = train(*CRAMPED)
    monkeypatch.setenv("LIMIT", "0 3 0")
    capsys.readouterr()
    assert run_command("evaluate", run.path) == 0
    assert f'"test/acc": {run.metrics["test/acc"]}' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "limit", "advice"),
    [
        (["trainer.micro_batch_size=6"], 4, r"Set trainer.micro_batch_size=3\.\n"),
        (["+model.normed=true"], 4, "micro_batch_size=8. BatchNorm then sees that many"),
        (["trainer.bitwise=true"], 2, "micro_batch_size=2. Under trainer.bitwise"),
        ([], 0, "with a single sample"),
    ],
)
def test_a_size_that_would_change_the_result_is_left_to_the_user(
    train, monkeypatch, options, limit, advice
):
    monkeypatch.setenv("LIMIT", f"0 {limit} 0")
    with pytest.raises(RunError, match=advice):
        train(*CRAMPED, *options)


def test_a_model_that_fails_in_half_precision_starts_again_unless_that_was_set(train, monkeypatch):
    forward = lab.Small.forward

    def refusing(model, inputs):
        if torch.is_autocast_enabled("cpu"):
            raise RuntimeError("this is unsafe to autocast")
        return forward(model, inputs)

    expected = train(*own("Small", "Table")).path
    monkeypatch.setattr(lab.Small, "forward", refusing)
    monkeypatch.setattr("anyrank.trainer.loop.auto.choose_precision", lambda *_: "bf16")
    assert_identical(train(*own("Small", "Table", "trainer.precision=auto")).path, expected)
    with pytest.raises(RuntimeError, match=r"in bf16\. Try trainer\.precision=fp32"):
        train(*own("Small", "Table", "trainer.precision=bf16"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", [extended("fsdp"), extended("deepspeed")])
def test_all_ranks_start_again_when_one_runs_out(spawn, reference, tmp_path, engine):
    options = [*CRAMPED, f"engine={engine}", "run_dir=run"]
    options += ["trainer.eval_batch_size=4", "trainer.checkpoint_every=1"]
    command = [*TRAIN, *options, "dist.nproc=2"]
    if engine == "fsdp":
        command = [*torchrun("--nproc-per-node=2"), ROOT / "train.py", *options]
    output = spawn(*command, LIMIT="1 4 3").finish()
    assert output.count("ran out of memory") == 1
    assert "error" not in output.lower()
    assert cuts_of(tmp_path / "run") == [(0, 8), (3, 4)]
    assert_agree(tmp_path / "run", reference(*CRAMPED), world_size=2, engine=engine)


@pytest.mark.slow
def test_a_script_that_is_itself_a_rank_is_told_the_size(spawn, tmp_path):
    (tmp_path / "mine.py").write_text(f"import anyrank\nanyrank.train({[*CRAMPED, 'run_dir=run']})")
    spawn(*torchrun("--nproc-per-node=2"), "mine.py", LIMIT="1 4 0").finish("failure")
    assert "Set trainer.micro_batch_size=4." in open_run(tmp_path / "run").record["error"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "engine"),
    [
        extended(1, "ddp"),
        (1, "fsdp"),
        pytest.param(2, "ddp", marks=[pytest.mark.two_gpus, pytest.mark.extended]),
    ],
)
def test_a_run_recovers_on_a_gpu_whose_memory_is_capped(spawn, tmp_path, ranks, engine):
    options = [*SPACIOUS, f"dist.nproc={ranks}", f"engine={engine}", "trainer.deterministic=true"]
    spawn(*TRAIN, *options, "run_dir=free").finish()
    spawn(*TRAIN, *options, "run_dir=capped", CAP_MIB=48).finish()
    assert cuts_of(tmp_path / "capped")[-1][1] < cuts_of(tmp_path / "free")[-1][1]
    assert_agree(tmp_path / "capped", tmp_path / "free", world_size=ranks, engine=engine)
    rewind(tmp_path / "capped", 4, tmp_path / "resumed")
    spawn(*ANYRANK, "resume", "resumed").finish()
    assert_identical(tmp_path / "resumed", tmp_path / "capped")
