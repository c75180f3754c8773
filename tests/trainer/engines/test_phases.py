"""Phases against the plain loop that takes the same turns."""

import csv
import json
import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import dcgan
import pytest
import torch
import turns
import wgan
from rewinding import rewind
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

import anyrank
from anyrank.data.images import synthetic
from anyrank.general_util.errors import UserError
from anyrank.general_util.seeding import Stream, derive
from anyrank.trainer.runs.checkpoint import checkpoint_path
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import PLAIN, assert_has_weights, batches
from tests.support import (
    ANYRANK,
    EXAMPLES,
    assert_identical,
    extended,
    history_of,
    run_command,
    weights_of,
)

WHOLE = "trainer.micro_batch_size=null"
SAVED = ["trainer.checkpoint_every=2", "trainer.keep_checkpoints=9", "trainer.log_every=1"]
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
THREE = (
    "phases=[{name:critic,match:['critic*'],repeat:2},{name:penalty,match:'critic.*',every:2},"
    "{name:generator,match:['generator.*'],optimizer:{_target_:torch.optim.Adam,lr:0.01,eps:1e-3}}]"
)
TWO = "phases=[{name:critic,match:['critic*','task.*']},{name:generator,match:['generator.*']}]"
# Each phase's name, the prefix of its parameters, its optimizer, `repeat` and `every`.
THREE_TURNS = [
    ("critic", "critic", SGD, 2, 1),
    ("penalty", "critic.", SGD, 1, 2),
    ("generator", "generator", partial(torch.optim.Adam, lr=0.01, eps=1e-3), 1, 1),
]
# Six steps, of 16, 16 and 9 samples.
PAIR = [
    *[*PLAIN, *SAVED, THREE, "trainer.max_epochs=2", "model=custom", "model._target_=turns.Pair"],
    *["task=custom", "task._target_=turns.Penalised", "data=custom"],
    *[f"data.{split}._target_=turns.Points" for split in ("train", "test")],
    *["+data.test.size=11", "+data.test.seed=1"],
]
RELATIVISTIC = [*PAIR, TWO, "task._target_=turns.Relativistic"]
RECIPE = [
    *["trainer.clip_grad_norm=0.3", "trainer.ema=0.5", "scheduler=linear"],
    "param_groups=[{max_ndim:1,weight_decay:0}]",
]


@contextmanager
def drawing_as(keys, size):
    """Each `size` rows of a draw come from a generator of their own, as a micro-batch's do."""
    generators = [torch.Generator().manual_seed(key) for key in keys]

    def in_parts(draw, rows, *shape, device):
        sizes = [len(part) for part in torch.arange(rows).split(size)]
        return torch.cat([draw(n, *shape, generator=generators[k]) for k, n in enumerate(sizes)])

    own = {name: partial(in_parts, getattr(torch, name)) for name in ("rand", "randn")}
    with mock.patch.multiple(torch, **own):
        yield


def plain_turns(make_model, task, phases, dataset, size, in_order=False, recipe=False, epochs=2):
    """`size` is the micro-batch's. Unless `in_order`, only the draws follow it."""
    torch.manual_seed(0)
    model, optimizers, lines = make_model(), [], []
    named = dict(model.named_parameters())
    named |= {f"critic.{name}": getattr(task, name) for name in task.trained}
    for _, prefix, make, *_ in phases:
        own = [p for name, p in named.items() if name.startswith(prefix)]
        groups = [{"params": [p for p in own if p.dim() > 1]}]
        groups += [{"params": [p for p in own if p.dim() < 2], "weight_decay": 0}]
        optimizers.append(make(groups if recipe else own))
    total = epochs * math.ceil(len(dataset) / 16)
    shape = (lambda step: 1 - step / total) if recipe else (lambda _: 1)
    schedules = [torch.optim.lr_scheduler.LambdaLR(own, shape) for own in optimizers]
    average = AveragedModel(
        torch.nn.ParameterList(named.values()), multi_avg_fn=get_ema_multi_avg_fn(0.5)
    )
    for step, batch in enumerate(batches(dataset, epochs=epochs)):
        lines.append({})
        for number, (phase, _, _, repeats, every) in enumerate(phases):
            optimizer, rows = optimizers[number], len(batch[0])
            for repeat in range(0 if step % every else repeats):
                key = derive(0, Stream.MODEL, 0, 2**62, number, repeat, step)
                optimizer.zero_grad()
                for place, part in enumerate(batch[0].split(size if in_order else rows)):
                    with drawing_as([derive(key, place + k) for k in range(rows)], size):
                        result = task.step(model, [part.clone()], phase)
                    result = (
                        task.combine(result, phase)
                        if isinstance(task, turns.Relativistic)
                        else result
                    )
                    loss = (result["loss"] if type(result) is dict else result).mean()
                    (loss * len(part) / rows).backward()
                    share = loss.item() * len(part) / rows / repeats
                    lines[-1][phase] = lines[-1].get(phase, 0) + share
                own = [p for group in optimizer.param_groups for p in group["params"]]
                torch.nn.utils.clip_grad_norm_(own, 0.3 if recipe else math.inf)
                optimizer.step()
        for schedule in schedules:
            schedule.step()
        average.update_parameters(torch.nn.ParameterList(named.values()))
    return model, lines, dict(zip(named, average.parameters(), strict=True))


def assert_equals_plain(folder, plain, tolerance=1e-5):
    model, lines, averages = plain
    assert_has_weights(folder, model, tolerance)
    logged = [line for line in history_of(folder) if "lr" in line]
    for line, expected in zip(logged, lines, strict=True):
        losses = {k.split("/")[1]: line[k] for k in line if k.count("/") == 2 and k[-4:] == "loss"}
        assert losses == pytest.approx(expected, abs=1e-4)
    if open_run(folder).config["trainer"]["ema"] == 0.5:
        stored = load_file(folder / "ema.safetensors")
        torch.testing.assert_close({name: stored[name] for name in averages}, averages)


def pair(size, norm=None, **options):
    model = partial(turns.Pair, norm)
    return plain_turns(model, turns.Penalised(), THREE_TURNS, turns.Points(), size, **options)


def relativistic(size):
    phases = [(name, name, SGD, 1, 1) for name in ("critic", "generator")]
    return plain_turns(turns.Pair, turns.Relativistic(), phases, turns.Points(), size)


def example(name):
    """Overrides for five short steps, and their plain loop for a micro-batch size.

    A large eps keeps Adam from making whole steps out of rounding errors.
    """
    common = [f"experiment={name}", *SAVED, "trainer.batch_size=16", "trainer.max_epochs=1"]
    common += ["+optimizer.eps=1e-3", "scheduler=constant", "trainer.plot=false"]
    common += ["trainer.device=cpu", "++model.width=4"]
    if name == "wgan":
        adam = partial(torch.optim.Adam, betas=(0.5, 0.9))
        phases = [("critic", "critic", partial(adam, lr=2e-3, eps=1e-3), 5, 1)]
        phases += [("generator", "generator", partial(adam, lr=5e-4), 1, 1)]
        parts = partial(wgan.WGAN, 4), wgan.Wasserstein(), phases, wgan.Ring(75)
        return [*common, "+data.train.size=75", "data.test.size=9"], partial(
            plain_turns, *parts, epochs=1
        )
    adam = partial(torch.optim.Adam, lr=4e-4, betas=(0.5, 0.999), eps=1e-3)
    phases = [(name, name, adam, 1, 1) for name in ("critic", "generator")]
    pixels = synthetic.images(75, 0, 28, 1, 10).inputs.permute(0, 3, 1, 2)
    parts = partial(dcgan.DCGAN, 4), dcgan.Adversarial(), phases, TensorDataset(pixels / 127.5 - 1)
    data = ["data=synthetic", "data.train_size=75", "data.test_size=9", "data.image_size=28"]
    return [*common, *data, "data.channels=1"], partial(plain_turns, *parts, epochs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"), [("dcgan", 1), ("wgan", 1), extended("dcgan", 2), extended("wgan", 2)]
)
def test_example_equals_its_plain_loop_and_survives_a_kill(name, ranks, train, spawn, tmp_path):
    overrides, plain = example(name)
    overrides += ["+callbacks.kill._target_=turns.Kill", "trainer.threads=1"]
    overrides += [f"dist.nproc={ranks}"]
    whole = train(*overrides, config_dir=EXAMPLES / "conf")
    assert_equals_plain(whole.path, plain(16 // ranks))
    command = [*ANYRANK, "train", "--config-dir", EXAMPLES / "conf", *overrides, "run_dir=killed"]
    spawn(*command, KILL_AT=4).finish("failure")
    resumed = train(*overrides, f"run_dir={tmp_path / 'killed'}", config_dir=EXAMPLES / "conf")
    assert resumed.record["attempts"][-1]["start_step"] == 2
    assert_identical(resumed.path, whole.path)
    pictures = [[p.read_bytes() for p in run.path.glob("images/*/*")] for run in (whole, resumed)]
    assert pictures[0] == pictures[1] and len(pictures[0]) == (name == "dcgan")


@pytest.mark.parametrize(
    ("overrides", "plain"),
    [
        ([*PAIR, *RECIPE], partial(pair, 3, recipe=True)),
        ([*PAIR, "+model.norm=spectral"], partial(pair, 3, "spectral", in_order=True)),
        extended([*PAIR, "task._target_=turns.SetsFlags"], partial(pair, 3)),
        extended(RELATIVISTIC, partial(relativistic, 3)),
        extended([*PAIR, "trainer.activation_checkpointing=true"], partial(pair, 3)),
    ],
)
def test_phases_equal_the_plain_loop_and_resume(overrides, plain, train, tmp_path):
    run = train(*overrides)
    assert_equals_plain(run.path, plain())
    for step in (2, 3):  # Before and after an evaluation.
        rewind(run.path, step, folder := tmp_path / f"from{step}")
        assert_identical(train(*overrides, f"run_dir={folder}").path, run.path)


FSDP, BITWISE = "engine=fsdp", ["trainer.bitwise=true", "trainer.threads=1"]
SPECTRAL, NORMED = [*PAIR, "+model.norm=spectral"], [*PAIR, "+model.norm=batch"]
IN_CI = {
    "dcgan": example("dcgan"),
    "wgan": example("wgan"),
    "fsdp": ([*PAIR, *RECIPE, FSDP], lambda _: pair(3, recipe=True)),
    "bitwise": (
        [*NORMED, *BITWISE, "trainer.micro_batch_size=6"],
        lambda _: pair(6, "batch", in_order=True),
    ),
}
FURTHER = {
    "normed": ([*NORMED, WHOLE], partial(pair, norm="batch")),
    "normed-fsdp": ([*NORMED, WHOLE, FSDP], partial(pair, norm="batch")),
    **{f"{name}-fsdp": ([*IN_CI[name][0], FSDP], IN_CI[name][1]) for name in ("dcgan", "wgan")},
    **{
        f"{name}-{engine}": ([*overrides, *more], plain)
        for engine, more in {"ddp": [], "fsdp": [FSDP], "bitwise": BITWISE}.items()
        for name, (overrides, plain) in {
            "recipe": ([*PAIR, *RECIPE], lambda _: pair(3, recipe=True)),
            "spectral": (SPECTRAL, lambda _: pair(3, "spectral", in_order=True)),
            "combine": (RELATIVISTIC, lambda _: relativistic(3)),
            "recomputed": ([*PAIR, "trainer.activation_checkpointing=true"], lambda _: pair(3)),
            "flags": ([*PAIR, "task._target_=turns.SetsFlags"], lambda _: pair(3)),
        }.items()
    },
    "spectral-whole": ([*SPECTRAL, WHOLE], partial(pair, norm="spectral")),
    "spectral-whole-fsdp": ([*SPECTRAL, WHOLE, FSDP], partial(pair, norm="spectral")),
    "unused": ([*PAIR, "engine.find_unused_parameters=true"], lambda _: pair(3)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cases"), [(2, IN_CI), extended(2, FURTHER), extended(3, IN_CI | FURTHER)]
)
def test_ranks_equal_the_plain_loop_and_resume(ranks, cases, on_ranks, train, tmp_path):
    jobs = {name: overrides for name, (overrides, _) in cases.items()}
    resumed = cases.keys() - {"dcgan", "wgan"}  # Their own test kills and resumes them.
    jobs |= {f"{name}-resumed": [f"from={name}:2", *jobs[name]] for name in sorted(resumed)}
    assert on_ranks(ranks, jobs) == dict.fromkeys(jobs)
    for name, (_, plain) in cases.items():
        assert_equals_plain(tmp_path / name, plain(math.ceil(16 / ranks)))
    for name in resumed:
        assert_identical(tmp_path / f"{name}-resumed", tmp_path / name)
    if "bitwise" in cases:
        assert_identical(train(*jobs["bitwise"]).path, tmp_path / "bitwise")


def test_only_a_phases_own_parameters_require_gradients(train):
    line, model = history_of(train(*PAIR, "task._target_=turns.SeesFlags").path)[0], turns.Pair()
    for phase, prefix, *_ in THREE_TURNS:
        own = [p.numel() for name, p in model.named_parameters() if name.startswith(prefix)]
        assert line[f"train/{phase}/required"] == sum(own)


def test_evaluation_and_predict_go_through_each_phase(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, model = train(*PAIR), turns.Pair()
    model.load_state_dict(weights_of(run.path))
    batch = turns.Points(11, 1).tensors
    penalty = turns.Penalised().step(model, [batch[0].clone()], "penalty").item()
    assert run.metrics["test/penalty/loss"] == pytest.approx(penalty, rel=1e-5)
    assert run.metrics["test/critic/acc"] == (model.critic(batch[0] / 2) > 0).sum().item() / 11
    losses = [run.metrics[f"test/{name}/loss"] for name, *_ in THREE_TURNS]
    assert run.metrics["test/loss"] == pytest.approx(sum(losses) / 3)
    assert run.metrics["test/count"] == 11
    run_command("predict", run.path, "test", "--output=rows.csv", "--device=cpu")
    with open("rows.csv", encoding="utf-8-sig") as file:
        each = [float(row["penalty/loss"]) for row in csv.DictReader(file)]
    assert sum(each) / 11 == pytest.approx(penalty, rel=1e-5)


def test_each_phase_has_a_loss_scale_of_its_own(train, tmp_path):
    overrides = [*PAIR, "task._target_=turns.Overflows", "trainer.precision=fp16"]
    run = train(*overrides)
    values = json.loads((checkpoint_path(run.path, 6) / "manifest.json").read_text())["values"]
    assert values["loss_scale/generator"] == {"scale": 2.0**10, "good_steps": 0}
    assert values["loss_scale/critic"] == {"scale": 2.0**16, "good_steps": 12}
    torch.manual_seed(0)
    start, end = turns.Pair().state_dict(), weights_of(run.path)
    moved = {name.partition(".")[0] for name in start if not torch.equal(start[name], end[name])}
    assert moved == {"critic"}
    rewind(run.path, 4, tmp_path / "resumed")
    resumed = train(*overrides, f"run_dir={tmp_path / 'resumed'}")
    manifest = json.loads((checkpoint_path(resumed.path, 6) / "manifest.json").read_text())
    assert manifest["values"] == values


@pytest.mark.slow
def test_fork_and_replay_repeat_a_step_with_its_updates(train, spawn, tmp_path):
    run = train(*PAIR, *RECIPE, "trainer.checkpoint_every=null")
    replayed = spawn(*ANYRANK, "replay", run.path, "--step", 4).finish()
    assert json.loads(replayed.splitlines()[-1])["matches_log"] is True
    fork = [*ANYRANK, "fork", run.path, "--step", 3]
    spawn(*fork, "run_dir=fork").finish()
    assert_identical(tmp_path / "fork", run.path)
    refused = spawn(*fork, "run_dir=other", "phases.2.optimizer._target_=torch.optim.RMSprop")
    assert "phases cannot change" in refused.finish(2)


@pytest.mark.extended
@pytest.mark.parametrize("task", ["Penalised", "SumsInOnePhase"])
def test_verify_looks_at_each_phases_gradient(task, spawn):
    more = [f"task._target_=turns.{task}", "trainer.approximate=true", "+model.norm=batch"]
    output = spawn(*ANYRANK, "verify", *PAIR, *more, WHOLE).finish(int(task != "Penalised"))
    holds = {"repeat": True, "resume": True, "micro_batches": task == "Penalised", "ranks": True}
    assert json.loads(output.splitlines()[-1]) == holds
    assert ("in the phase generator" in output) == (task != "Penalised")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task._target_=turns.SumsInOnePhase"], "the loss of the phase generator is no mean"),
        (["phases=[{name:critic,match:['critic*']}]"], "no phase matches .* generator.0.weight"),
        (["phases.0.match=[critic]"], r"write critic\.\*"),
        (["freeze=['generator.*']"], "all that the phase generator matches is frozen"),
        (["phases.1.match=[critic_spare]", "phases.1.name=b"], "that the phase b matches"),
        (["phases=null"], "takes a phase, and this run has none"),
        (["task._target_=torch.nn.L1Loss"], r"needs a task that has step\(model, batch, phase\)"),
        (["phases.1.name=critic"], "two phases have the name critic"),
        (["phases.1.name=a/b"], r"phases\[1\].name"),
        (["phases.0.repeat=0"], "phases.repeat must be from 1"),
        (["+phases.0.evry=2"], "Did you mean phases.every"),
        (["engine=deepspeed"], "phases does not combine with engine=deepspeed"),
        (["dist.pipeline_parallel=2"], "phases does not combine with engine=pipeline"),
    ],
)
def test_mistakes_are_named(overrides, message, train):
    with pytest.raises(anyrank.RunError, match=message):
        train(*PAIR, *overrides)


@pytest.mark.gpu
@pytest.mark.two_gpus
@pytest.mark.extended
def test_phases_and_closures_on_gpus(on_ranks, tmp_path):
    on_gpus = ["trainer.device=cuda", "trainer.deterministic=true"]
    jobs = {
        "dcgan": [*example("dcgan")[0], *on_gpus, "trainer.precision=fp16"],
        "fsdp": [*SPECTRAL, *RECIPE, *on_gpus, FSDP, "trainer.precision=bf16"],
        "lbfgs": [*PAIR, *on_gpus, "phases.2.optimizer={_target_:torch.optim.LBFGS,lr:0.1}"],
    }
    jobs["lbfgs"] += ["~phases.2.optimizer.eps", "+phases.2.optimizer.max_iter=3"]
    jobs |= {f"{name}-resumed": [f"from={name}:2", *jobs[name]] for name in jobs}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name in ("dcgan", "fsdp", "lbfgs"):
        assert_identical(tmp_path / f"{name}-resumed", tmp_path / name)


def test_the_mean_of_the_phases_losses_chooses_nothing_unless_it_is_named(train):
    job = [*PAIR, "data.val_fraction=0.25"]
    assert train(*job).record["best_step"] is None
    with pytest.raises(UserError, match="patience needs a metric"):
        train(*job, "trainer.patience=2")
    assert train(*job, "trainer.patience=2", "optimized_metric=val/loss").record["best_step"]
