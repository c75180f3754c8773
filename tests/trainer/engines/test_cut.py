"""Cutting a batch over ranks and micro-batches changes nothing, or is refused with the cause."""

import json
import re
from functools import partial

import cuts
import lab
import pytest
import torch
from torch.nn import functional as F

from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import ENGINES, assert_has_weights, masked_reference, own, plain_loop, whole
from tests.support import ANYRANK, TRAIN, assert_identical, extended, run_command, weights_of

DEFAULT_CUT = "trainer.micro_batch_size=null"
PIPELINE = ["dist.pipeline_parallel=2"]


def config(model, task=None, *more, data="Table"):
    model = model if "." in model else f"cuts.{model}"
    named = (
        ["task=custom", f"task._target_={task if '.' in task else f'cuts.{task}'}"] if task else []
    )
    return own("Small", data, f"model._target_={model}", *named, *more)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def in_micro_batches(size):
    def loss_of(model, batch):
        pieces = zip(batch[0].split(size), batch[1].split(size), strict=True)
        return sum(cross_entropy(model, own) * len(own[1]) for own in pieces) / len(batch[1])

    return loss_of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "names"), [(2, "ddp fsdp zero2 zero3"), extended(3, "ddp fsdp zero0 zero1")]
)
def test_batchnorm_sees_the_whole_batch_under_every_engine(on_ranks, tmp_path, ranks, names):
    """The last batch of 9 leaves one rank a single sample, or only a filler."""
    engines = names.split()
    jobs = {name: config("Normed", None, DEFAULT_CUT, *ENGINES[name]) for name in engines}
    recomputed = ["trainer.activation_checkpointing=true", "task=classification"]
    jobs["recomputed"] = config("chain", None, DEFAULT_CUT, *recomputed)
    jobs["penalised"] = config("Normed", "Penalised", DEFAULT_CUT, "engine=fsdp")
    jobs["combined"] = config("Normed", "lab.Spread", DEFAULT_CUT, "optimizer.lr=0.01")
    jobs["uncounted"] = config("Normed", "lab.Masked", DEFAULT_CUT, data="Partly")
    assert on_ranks(ranks, jobs) == dict.fromkeys(jobs)
    for name in engines:
        assert_has_weights(tmp_path / name, plain_loop(cuts.Normed, lab.Table(), cross_entropy))
    assert_has_weights(tmp_path / "recomputed", plain_loop(cuts.chain, lab.Table(), cross_entropy))
    expected = plain_loop(cuts.Normed, lab.Table(), cuts.Penalised().step)
    assert_has_weights(tmp_path / "penalised", expected, 1e-4)
    spread = lab.Spread()
    expected = plain_loop(
        cuts.Normed, lab.Table(), lambda m, b: spread.combine(spread.step(m, b)), rate=0.01
    )
    assert_has_weights(tmp_path / "combined", expected, 1e-4)
    assert_has_weights(tmp_path / "uncounted", masked_reference(cuts.Normed))


@pytest.mark.slow
@pytest.mark.extended
def test_with_a_micro_batch_size_all_state_follows_the_micro_batches_in_order(on_ranks, tmp_path):
    models = {"norms": "Normed", "spectral": "spectral", "cooling": "Cooling"}
    size = ["trainer.micro_batch_size=6", "task=classification"]
    jobs = {
        f"{name}-{engine}": config(model, None, *size, *ENGINES[engine])
        for name, model in models.items()
        for engine in ("ddp", "bitwise", "fsdp", "zero2")
    }
    jobs["chain-ddp"] = config("chain", None, *size)
    for name, model in (("chain", "chain"), ("spectral", "spectral")):
        jobs[f"{name}-pipeline"] = config(model, None, *size, *PIPELINE)
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for job in jobs:
        make = getattr(cuts, {**models, "chain": "chain"}[job.partition("-")[0]])
        assert_has_weights(tmp_path / job, plain_loop(make, lab.Table(), in_micro_batches(6)))


@pytest.mark.slow
def test_finding_each_micro_batchs_state_leaves_no_trace(on_ranks, tmp_path):
    """Each rank works out where spectral norm stands, in passes that must not count."""
    size, task = ["trainer.micro_batch_size=6", "optimizer.lr=0.01"], cuts.Neighbours()
    jobs = {
        "normed": config("spectral_with_batch_norm", None, *size, "task=classification"),
        "combined": config("spectral", "Neighbours", *size),
    }
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)

    def combined(model, batch):
        return task.combine({"outputs": torch.cat([model(part) for part in batch[0].split(6)])})

    make, loss = cuts.spectral_with_batch_norm, in_micro_batches(6)
    assert_has_weights(tmp_path / "normed", plain_loop(make, lab.Table(), loss, rate=0.01))
    expected = plain_loop(cuts.spectral, lab.Table(), combined, rate=0.01)
    assert_has_weights(tmp_path / "combined", expected)


def test_combine_gets_the_samples_in_their_order_when_they_are_grouped_by_length(train):
    task, keys = cuts.Neighbours(), ["trainer.group_by_length=true", "optimizer.lr=0.01"]
    run = train(*config("lab.Small", "Neighbours", *keys, "data.train._target_=cuts.Uneven"))
    expected = plain_loop(
        lab.Small, lab.Table(), lambda model, b: task.combine(task.step(model, b)), rate=0.01
    )
    assert_has_weights(run.path, expected)


@pytest.mark.slow
def test_by_default_state_changes_once_a_step_however_the_batch_is_cut(on_ranks, train, tmp_path):
    cuts_by = {
        "ranks": [],
        "bitwise": ENGINES["bitwise"],
        "lengths": ["trainer.group_by_length=true"],
    }
    jobs = {
        f"{model}-{name}": config(model, None, DEFAULT_CUT, *options)
        for model in ("spectral", "Cooling")
        for name, options in cuts_by.items()
    }
    jobs["spectral-pipeline"] = config("spectral", None, DEFAULT_CUT, *PIPELINE)
    reducing = [DEFAULT_CUT, "+model.reduces=true", "trainer.max_steps=2"]
    jobs["reducing"] = config("Quantised", None, *reducing)
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for job in jobs.keys() - {"reducing"}:
        make = getattr(cuts, job.partition("-")[0])
        assert_has_weights(tmp_path / job, plain_loop(make, lab.Table(), cross_entropy))
    expected = plain_loop(cuts.Quantised, lab.Table(), cross_entropy, steps=2)
    assert_has_weights(tmp_path / "reducing", expected)
    assert_identical(train(*jobs["spectral-bitwise"]).path, tmp_path / "spectral-bitwise")


@pytest.mark.slow
@pytest.mark.parametrize("option", [PIPELINE, ["trainer.group_by_length=true"]], ids=str)
def test_needed_micro_batches_of_a_batchnorm_model_ignore_the_ranks(on_ranks, tmp_path, option):
    ranks = 4 if option == PIPELINE else 3
    assert on_ranks(
        ranks,
        {
            "run": config(
                "chain", None, DEFAULT_CUT, *option, "task=classification", "trainer.max_steps=2"
            )
        },
    ) == {"run": None}
    expected = plain_loop(cuts.chain, lab.Table(), in_micro_batches(4), steps=2)
    assert_has_weights(tmp_path / "run", expected)


def test_a_run_of_the_old_batchnorm_rule_goes_on_by_its_micro_batches(train):
    run = train(*config("Normed", None, "trainer.micro_batch_size=8", "trainer.max_steps=1"))
    stored = run.record | {"format_version": 2}
    for choices in (stored["choices"], *stored["attempts"]):
        del choices["norms_see"], choices["masters"]
    (run.path / "run.json").write_text(json.dumps(stored))
    text = (run.path / "config.yaml").read_text()
    (run.path / "config.yaml").write_text(
        text.replace("micro_batch_size: 8", "micro_batch_size: null")
    )
    for steps in (2, 3):
        more = [DEFAULT_CUT, f"trainer.max_steps={steps}", f"run_dir={run.path}"]
        assert train(*config("Normed", None, *more)).record["choices"]["micro_batch_size"] == 8

    def loss_of(model, batch):
        if len(batch[1]) % 8 != 1:
            return in_micro_batches(8)(model, batch)
        loss = cross_entropy(model, (batch[0][:8], batch[1][:8])) * 8
        return (loss + cross_entropy(model.eval(), (batch[0][8:], batch[1][8:]))) / 9

    assert_has_weights(run.path, plain_loop(cuts.Normed, lab.Table(), loss_of))


@pytest.mark.slow
def test_only_norms_over_the_samples_are_joined(on_ranks, train, tmp_path):
    copying = "+callbacks.copy._target_=cuts.Copying"
    combined = config("lab.Small", "Decorrelated", "trainer.eval_batch_size=41")
    jobs = {
        "adaptive": config("Adaptive", None, DEFAULT_CUT, "trainer.batch_size=13"),
        "ghost": config("Ghostly", None, "trainer.micro_batch_size=8", "trainer.max_steps=2"),
        "copied": config("chain", None, DEFAULT_CUT, copying, "task=classification"),
        "combined": [*combined, DEFAULT_CUT],
        "combined-cut": combined,
        "combined-bitwise": [*combined, *BITWISE],
    }
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    expected = plain_loop(cuts.Adaptive, lab.Table(), cross_entropy, size=13)
    assert_has_weights(tmp_path / "adaptive", expected, 1e-3)
    expected = plain_loop(cuts.Ghostly, lab.Table(), cross_entropy, steps=2)
    assert_has_weights(tmp_path / "ghost", expected)
    task = cuts.Decorrelated()
    expected = plain_loop(lab.Small, lab.Table(), lambda m, b: task.combine(task.step(m, b)))
    task.norm.eval()
    loss = task.combine(task.step(expected, whole(lab.Table()))).item()
    for name in ("combined", "combined-cut", "combined-bitwise"):
        assert_has_weights(tmp_path / name, expected)
        assert open_run(tmp_path / name).metrics["test/loss"] == pytest.approx(loss, 1e-4)


@pytest.mark.slow
def test_a_late_penalty_trains_under_fsdp_with_its_layers_sharded(on_ranks, tmp_path):
    starts = {"late": 1, "at_once": 0}
    options = config("OneAtATime", "Penalised", "engine=fsdp")
    jobs = {name: [*options, f"+task.start={start}"] for name, start in starts.items()}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name, start in starts.items():
        losses = iter([cross_entropy] * start + [cuts.Penalised().step] * 3)
        expected = plain_loop(lab.Small, lab.Table(), lambda m, b, each=losses: next(each)(m, b))
        assert_has_weights(tmp_path / name, expected, 1e-4)


def test_a_buffer_that_follows_the_samples_between_two_checks_is_refused(train):
    with pytest.raises(UserError, match="changes centre"):
        train(*config("SetOnce", None, *BITWISE, "trainer.max_epochs=2"))


@pytest.mark.parametrize("assigns", [False, True])
def test_the_check_leaves_no_trace_in_weights_that_a_pass_changes(train, assigns):
    run = train(*config("Following", None, f"+model.assigns={assigns}", *BITWISE))
    assert_has_weights(run.path, plain_loop(cuts.Following, lab.Table(), cross_entropy))


ADAM = [
    "optimizer=adamw",
    "optimizer.lr=0.01",
    "optimizer.weight_decay=0.1",
    "trainer.batch_size=6",
]


def with_adam(model):
    make = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    return plain_loop(model, lab.Table(), cross_entropy, size=6, make_optimizer=make)


@pytest.mark.slow
@pytest.mark.extended
def test_ranks_may_call_different_experts_and_unused_ones_are_left_alone(on_ranks, tmp_path):
    engines = {name: ENGINES[name] for name in ("ddp", "bitwise", "zero0", "zero1", "zero2")}
    engines["searching"] = ["engine.find_unused_parameters=true"]
    engines["offloaded"] = [*ENGINES["zero2"], "engine.offload=true"]
    small = ["trainer.micro_batch_size=2", "trainer.checkpoint_every=3", *ADAM]
    jobs = {name: config("Routed", None, *small, *options) for name, options in engines.items()}
    jobs["resumed"] = ["from=zero2:3", *jobs["zero2"]]
    jobs["within"] = config("RoutedWithin", None, *small, "engine=fsdp")
    jobs["once"] = config("Looped", None, *small, "engine=fsdp", "+model.times=1")
    jobs["once-zero3"] = config("Looped", None, *small, *ENGINES["zero3"], "+model.times=1")
    jobs["twice"] = config("Looped", None, *small, *ENGINES["zero1"])
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name in engines:
        assert_has_weights(tmp_path / name, with_adam(cuts.Routed))
    assert_identical(tmp_path / "resumed", tmp_path / "zero2")
    assert_has_weights(tmp_path / "within", with_adam(cuts.RoutedWithin))
    for name in ("once", "once-zero3"):
        assert_has_weights(tmp_path / name, with_adam(partial(cuts.Looped, 1)))
    assert_has_weights(tmp_path / "twice", with_adam(cuts.Looped))


ONE_EACH = ["trainer.batch_size=2", DEFAULT_CUT]
REFUSED_ON_RANKS = {
    "experts_fsdp": (["Routed", None, *ONE_EACH, "engine=fsdp"], "different layers: .*experts"),
    "experts_zero3": (
        ["Routed", None, *ONE_EACH, *ENGINES["zero3"]],
        "different layers: .*experts",
    ),
    "experts_later": (
        ["RoutedLater", None, *ONE_EACH, *ENGINES["zero3"]],
        "different layers: .*experts",
    ),
    "normed_experts": (["Routed", None, *ONE_EACH, "+model.normed=true"], "experts.*channels"),
    "reentrant_fsdp": (["Looped", None, "engine=fsdp"], "block.*twice"),
    "reentrant_zero3": (["Looped", None, *ENGINES["zero3"]], "block.*twice"),
    "reentrant_ddp": (["Looped", None, DEFAULT_CUT], "block.*twice"),
    "ghost": (["Ghostly", None, DEFAULT_CUT], "1 is called more often for more samples"),
    "functional": (["Functional", None, DEFAULT_CUT], "no mean over samples"),
    "following": (["Following", None, "engine=fsdp"], "changes the parameter target"),
    "following_zero3": (["Following", None, *ENGINES["zero3"]], "changes the parameter target"),
    "l2_zero3": (["lab.Small", "Decayed", *ENGINES["zero3"]], r"uses the parameter 0\.w.*ZeRO 3"),
    "codebook": (["Quantised", None], "changes codebook"),
    "late_codebook": (
        [
            "Quantised",
            None,
            DEFAULT_CUT,
            "+model.from_call=3",
            "trainer.batch_size=6",
            "trainer.max_epochs=2",
            "trainer.checkpoint_every=4",
        ],
        "changes codebook",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        extended(name) if name.endswith("zero3") or name == "codebook" else name
        for name in REFUSED_ON_RANKS
    ],
)
def test_what_ranks_would_get_wrong_is_refused_by_name(spawn, tmp_path, name):
    arguments, message = REFUSED_ON_RANKS[name]
    options = ["dist.nproc=2", "dist.timeout_s=10", "run_dir=run"]
    output = spawn(*TRAIN, *config(*arguments), *options).finish(2)
    assert re.search(message, output) and "Traceback" not in output, output
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


ONE_AT_A_TIME = ["trainer.micro_batch_size=1", "~data.test", "trainer.max_epochs=1"]
BITWISE = [DEFAULT_CUT, "trainer.bitwise=true"]


@pytest.mark.parametrize(
    ("model", "task", "more", "message"),
    [
        ("lab.Small", "Variational", ["+task.reduction=sum"], "no mean over samples"),
        ("lab.Small", "Variational", ["+task.reduction=sum", "+task.source=numpy"], "no mean"),
        ("lab.Small", "Variational", ["+task.reduction=sum", "+task.warmup=2"], "no mean"),
        ("Normed", "Variational", ["+task.reduction=sum"], "no mean"),
        ("lab.Small", "Rescaled", [], "its gradient"),
        ("lab.Small", "MaskedSum", [], "no mean"),
        ("lab.Small", "hardest", [], "combine"),
        ("lab.Small", "lab.Mixing", ["trainer.micro_batch_size=7"], "combine"),
        ("lab.Small", "Balancing", ["+task.declares=false"], "no mean"),
        ("Centring", None, [], "no mean"),
        ("Centring", "lab.Spread", [], "no mean"),
        ("Quantised", None, BITWISE, "changes codebook"),
        ("Quantised", None, [*BITWISE, "+model.persistent=false"], "changes codebook"),
        ("lab.Centred", None, BITWISE, "changes shift"),
        ("lab.Small", "Baseline", BITWISE, "changes task.mean"),
    ],
)
def test_a_step_that_depends_on_the_cut_is_refused_unless_accepted(
    train, model, task, more, message
):
    with pytest.raises(UserError, match=f"(?s){message}.*trainer.approximate"):
        train(*config(model, task, *more))
    more = [*more, "optimizer.lr=0.001", "~data.test"]
    run = train(*config(model, task, *more, "trainer.approximate=true"))
    assert run.record["attempts"][0]["settings"]["trainer"]["approximate"]
    uncut = [DEFAULT_CUT, "trainer.bitwise=false"]
    assert train(*config(model, task, *more, *uncut)).status == "finished"


def test_reports_show_a_run_that_is_approximate(train, tmp_path, capsys):
    run = train(*config("Centring", None, "trainer.approximate=true"))
    capsys.readouterr()
    assert run_command("report", run.path, "--output", tmp_path / "report") == 0
    assert "approximate" in capsys.readouterr().out.replace(str(tmp_path), "")


def test_a_models_own_loss_with_another_divisor_is_refused(train):
    with pytest.raises(UserError, match=r"\+task.count"):
        train(*config("Weighted", data="Named"))


@pytest.mark.parametrize(
    ("model", "task", "more"),
    [
        ("Normed", "Variational", []),
        ("lab.normed", "Variational", ["+task.source=numpy"]),
        ("lab.Small", "MixUp", []),
        ("lab.Small", "Stratified", []),
        ("Scripted", "Traced", []),
        ("lab.Small", "annealed", []),
        ("lab.Small", "NearlyExact", []),
        ("lab.Small", "Balancing", []),
        ("lab.Small", "Baseline", [*BITWISE, "+task.uses=false"]),
        ("lab.Small", None, ["data.collate._target_=lab.masking", "+data.collate.rate=0.5"]),
        ("lab.Centred", None, []),
        ("Pooling", None, ["data.train._target_=cuts.Ragged", *ONE_AT_A_TIME]),
        ("Quantised", "Baseline", []),
    ],
)
def test_correct_code_that_looks_so_runs_and_the_check_leaves_no_trace(
    train, monkeypatch, model, task, more
):
    options = config(model, task, "trainer.max_epochs=2", "optimizer.lr=0.003", *more)
    cuts.calls = 0
    checked = train(*options)
    cuts.calls = 0
    monkeypatch.setattr("anyrank.trainer.engines.cut_check.CutCheck.before_step", lambda *_: None)
    torch.testing.assert_close(
        weights_of(checked.path), weights_of(train(*options).path), rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.extended
def test_a_step_of_batchnorm_and_dropout_on_two_ranks_replays_and_forks(spawn, tmp_path):
    options = [DEFAULT_CUT, "dist.nproc=2", "trainer.log_every=1", "run_dir=run"]
    spawn(*TRAIN, *config("lab.normed", None, *options)).finish()
    result = json.loads(spawn(*ANYRANK, "replay", "run", "--step=2").finish().splitlines()[-1])
    assert (result["matches_log"], len(set(result["samples"]))) == (True, 16)
    spawn(*ANYRANK, "fork", "run", "--step=1", "run_dir=fork").finish()
    assert_identical(tmp_path / "fork", tmp_path / "run")
    assert open_run(tmp_path / "fork").record["choices"]["norms_see"] == "batch"
