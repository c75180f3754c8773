"""Optimizers that need a closure, and torch's schedulers, against the plain loop."""

import json
from functools import partial

import pytest
import torch
import turns
from rewinding import rewind
from torch.nn import functional as F
from torch.optim import lr_scheduler

import anyrank
from tests.plain import PLAIN, assert_has_weights, batches
from tests.support import ANYRANK, assert_identical, extended, history_of

# Six steps, of 16, 16 and 9 samples.
COMMON = [
    *[key for key in PLAIN if not key.startswith("optimizer")],
    *["trainer.checkpoint_every=2", "trainer.keep_checkpoints=9", "trainer.log_every=1"],
    *["trainer.max_epochs=2", "model=custom", "model._target_=turns.classifier", "data=custom"],
    *[f"data.{split}._target_=turns.Labelled" for split in ("train", "test")],
    *["+data.test.size=11", "+data.test.seed=1", "task=classification"],
]
LBFGS = [*COMMON, "optimizer=custom", "optimizer._target_=torch.optim.LBFGS", "optimizer.lr=0.2"]
LBFGS += ["+optimizer.max_iter=2"]
SEARCHING = [*LBFGS, "+optimizer.line_search_fn=strong_wolfe", "+optimizer.max_eval=5"]
SAM = [*COMMON, "optimizer=custom", "optimizer._target_=turns.SAM", "optimizer.lr=0.1"]
NORMED = ["+model.norm=true", "trainer.micro_batch_size=null"]
lbfgs = partial(torch.optim.LBFGS, lr=0.2, max_iter=2)
CASES = {
    "lbfgs": (LBFGS, {"make": lbfgs}),
    "searching": (SEARCHING, {"make": partial(lbfgs, line_search_fn="strong_wolfe", max_eval=5)}),
    "lbfgs-normed": ([*LBFGS, *NORMED], {"make": lbfgs, "norm": True}),
    "sam": (
        [*SAM, *NORMED, "trainer.clip_grad_norm=0.3"],
        {"make": partial(turns.SAM, lr=0.1), "norm": True, "clip": 0.3},
    ),
}


def plain_loop(make, norm=False, clip=1e9, schedule=None):
    """The model, and each step's first loss and rate."""
    torch.manual_seed(0)
    model, losses, rates = turns.classifier(norm), [], []
    optimizer = make(list(model.parameters()))
    scheduler = schedule and schedule(optimizer)

    def closure(batch, seen):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        seen.append(loss.item())
        return loss

    for batch in batches(turns.Labelled(), epochs=2):
        if rates and scheduler:
            scheduler.step()
        own = partial(closure, batch, seen := [])
        if isinstance(optimizer, turns.SAM):
            own()
        optimizer.step(own)
        losses.append(seen[0])
        rates.append(optimizer.param_groups[0]["lr"])
    return model, losses, rates


def assert_equals_plain(folder, **options):
    model, losses, rates = plain_loop(**options)
    assert_has_weights(folder, model, 1e-9)
    lines = [line for line in history_of(folder) if "lr" in line]
    assert [line["train/loss"] for line in lines] == pytest.approx(losses, abs=1e-9)
    assert [line["lr"] for line in lines] == pytest.approx(rates)


def assert_resumes(train, overrides, run):
    rewind(run.path, 4, folder := run.path.with_name("resumed"))
    assert_identical(train(*overrides, f"run_dir={folder}").path, run.path)


@pytest.mark.parametrize("name", CASES)
def test_a_closure_gives_the_plain_loops_steps(name, train):
    overrides, options = CASES[name]
    run = train(*overrides)
    assert_equals_plain(run.path, **options)
    if name in ("searching", "sam"):  # The others have no other kind of state.
        assert_resumes(train, overrides, run)


TWICE = [*SAM, "optimizer._target_=turns.Twice", "+model.dropout=0.5"]


def test_each_call_of_a_closure_has_the_draws_of_an_ordinary_step(train):
    ordinary = train(*TWICE, "optimizer._target_=torch.optim.SGD")
    assert_identical(train(*TWICE).path, ordinary.path)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, extended(3)])
def test_a_closure_covers_all_ranks(ranks, on_ranks, train, tmp_path):
    jobs = {name: CASES[name][0] for name in ("searching", "sam")}
    jobs |= {"twice": TWICE, "bitwise": [*SEARCHING, "trainer.bitwise=true", "trainer.threads=1"]}
    jobs["collective"] = [*SAM, "optimizer._target_=turns.Talkative"]
    jobs["resumed"] = ["from=searching:2", *SEARCHING]
    assert on_ranks(ranks, jobs) == dict.fromkeys(jobs)
    for name in ("searching", "sam"):
        assert_equals_plain(tmp_path / name, **CASES[name][1])
    assert_identical(tmp_path / "resumed", tmp_path / "searching")
    assert_identical(tmp_path / "bitwise", train(*jobs["bitwise"]).path)


@pytest.mark.extended
def test_verify_and_replay_take_a_closure(train, spawn):
    assert "FAILS" not in spawn(*ANYRANK, "verify", *SEARCHING).finish()
    replayed = spawn(*ANYRANK, "replay", train(*SAM).path, "--step", 4).finish()
    assert json.loads(replayed.splitlines()[-1])["matches_log"] is True


SCHEDULED = [*COMMON, "optimizer=sgd", "optimizer.lr=0.1", "optimizer.weight_decay=0"]
SCHEDULED += ["scheduler=custom", "param_groups=[{max_ndim:1,lr_scale:0.5}]"]
TORCHS = "scheduler._target_=torch.optim.lr_scheduler."


def in_two_groups(parameters):
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.05}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def one_after_another(optimizer):
    stages = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, stages, [3])


@pytest.mark.parametrize(
    ("overrides", "schedule"),
    [
        (
            [f"{TORCHS}CosineAnnealingWarmRestarts", "+scheduler.T_0=4", "+scheduler.eta_min=0.02"],
            partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=4, eta_min=0.02),
        ),
        (  # It cycles the momentum too.
            [f"{TORCHS}OneCycleLR", "+scheduler.max_lr=[0.5,0.1]", "+scheduler._partial_=true"],
            partial(lr_scheduler.OneCycleLR, max_lr=[0.5, 0.1], total_steps=6),
        ),
        (
            [
                *[f"{TORCHS}SequentialLR", "+scheduler.milestones=[3]"],
                "+scheduler.schedulers=[{_target_:torch.optim.lr_scheduler.LinearLR,"
                "start_factor:0.1},{_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.5}]",
            ],
            one_after_another,
        ),
        (
            ["scheduler._target_=turns.decay", "+scheduler.base=0.5"],
            partial(lr_scheduler.ExponentialLR, gamma=0.5),
        ),
    ],
)
def test_torchs_schedulers_set_each_groups_rate(overrides, schedule, train):
    run = train(*SCHEDULED, *overrides)
    assert_equals_plain(run.path, make=in_two_groups, schedule=schedule)
    if "OneCycleLR" in overrides[0] or "SequentialLR" in overrides[0]:  # These keep most state.
        assert_resumes(train, [*SCHEDULED, *overrides], run)


def test_the_warm_up_and_the_floor_hold_for_torchs_schedulers(train):
    more = ["+scheduler.gamma=0.5", "scheduler.warmup_steps=2", "scheduler.min_factor=0.1"]
    run = train(*SCHEDULED, f"{TORCHS}ExponentialLR", *more)
    rates = [line["lr"] for line in history_of(run.path) if "lr" in line]
    assert rates == pytest.approx([0.05, 0.1, 0.025, 0.0125, 0.01, 0.01])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*LBFGS, "engine=fsdp"], "LBFGS needs a closure, .* engine=fsdp"),
        ([*SAM, "trainer.precision=fp16"], "SAM needs a closure, .* fp16"),
        ([*SAM, "param_groups=[{max_ndim:1,start_step:2}]"], "closure, .* start_step"),
        ([*SCHEDULED, f"{TORCHS}StepLR"], "step_size"),
        (
            [*SCHEDULED, f"{TORCHS}ExponentialLR", "+scheduler.gamma=1", "+scheduler.gama=1"],
            "gamma",
        ),
        ([*SCHEDULED, f"{TORCHS}ReduceLROnPlateau"], "Use scheduler=plateau"),
        (
            [*SCHEDULED, f"{TORCHS}OneCycleLR", "+scheduler.max_lr=1", "+scheduler.total_steps=3"],
            "count steps, not epochs",
        ),
    ],
)
def test_mistakes_are_named(overrides, message, train):
    with pytest.raises(anyrank.RunError, match=message):
        train(*overrides)
