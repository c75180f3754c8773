"""Nothing of a run's state is forgotten, and nothing but training changes it."""

import json
from functools import partial
from types import SimpleNamespace

import cuts
import lab
import pytest
import stateful
import torch
from rewinding import rewind
from torch.nn import functional as F

import anyrank
from anyrank.general_util import compat
from anyrank.general_util.errors import UserError
from anyrank.trainer.engines.state import WeightAverage
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import ENGINES, assert_has_weights, batches, own, plain_loop, whole
from tests.support import TRAIN, assert_identical, extended, run_command, weights_of

UNCUT = ["trainer.micro_batch_size=null", "trainer.max_epochs=3", "trainer.checkpoint_every=4"]
KEPT = ["trainer.keep_checkpoints=9"]


def config(model="lab.Small", task=None, *more):
    named = ["task=custom", f"task._target_=stateful.{task}"] if task else []
    return own("Small", "Table", f"model._target_={model}", *named, *UNCUT, *KEPT, *more)


def with_optimizer(name, *more):
    kept = [word for word in config() if not word.startswith("optimizer")]
    return [
        *kept,
        "optimizer=custom",
        f"optimizer._target_=stateful.{name}",
        "optimizer.lr=0.1",
        *more,
    ]


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def assert_resumes_exactly(train, overrides):
    """Returns the unbroken run."""
    run = train(*overrides)
    rewind(run.path, 4, resumed := run.path.with_name(f"{run.path.name}-resumed"))
    assert train(*overrides, f"run_dir={resumed}").record["attempts"][1]["start_step"] == 4
    assert_identical(resumed, run.path)
    return run


def evaluated(run, capsys, weights="final"):
    assert run_command("evaluate", run.path, "--weights", weights) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("name", ["Wrapping", "Counting", "Delegating"])
def test_an_optimizers_state_is_resumed_wherever_it_lies(train, name):
    run = assert_resumes_exactly(train, with_optimizer(name))
    make = partial(getattr(stateful, name), lr=0.1)
    expected = plain_loop(lab.Small, lab.Table(), cross_entropy, epochs=3, make_optimizer=make)
    assert_has_weights(run.path, expected)
    own_too = f"param_groups=[{{max_ndim:1,optimizer:{{_target_:stateful.{name},lr:0.1}}}}]"
    grouped = assert_resumes_exactly(train, with_optimizer(name, own_too))
    assert_has_weights(grouped.path, expected)


def schedule_free_reference():
    made = []

    def make(parameters):
        made.append(stateful.ScheduleFree(parameters, 0.1))
        made[0].train()
        return made[0]

    model = plain_loop(lab.Small, lab.Table(), cross_entropy, epochs=3, make_optimizer=make)
    made[0].eval()
    return model


def test_an_optimizer_with_modes_is_evaluated_and_saved_in_eval_mode(train, capsys):
    run = assert_resumes_exactly(train, with_optimizer("ScheduleFree"))
    assert_has_weights(run.path, expected := schedule_free_reference())
    loss = cross_entropy(expected, whole(lab.Table())).item()
    assert run.metrics["test/loss"] == pytest.approx(loss, abs=1e-5)
    assert evaluated(run, capsys, "last") == pytest.approx(run.metrics)
    unsaved = train(*with_optimizer("ScheduleFree", "trainer.checkpoint_every=1"))
    assert_identical(unsaved.path, run.path)


def margin_reference():
    torch.manual_seed(0)
    model, task = lab.Small(), stateful.Margin()
    groups = [
        {"params": [*model.parameters(), task.scale]},
        {"params": task.head.parameters(), "lr": 0.01},
    ]
    optimizer = torch.optim.SGD(groups, 0.03, momentum=0.9, weight_decay=0.01)
    for step, batch in enumerate(batches(lab.Table(), epochs=3)):
        task.run.step, task.run.epoch = step, step // 3 + 1
        optimizer.zero_grad()
        task.step(model, batch).backward()
        optimizer.step()
    task.run.step = 9
    task.criterion.eval()
    return model, task.step(model, whole(lab.Table())).item()


MARGIN = config(
    "lab.Small", "Margin", "optimizer.lr=0.03", "param_groups=[{match:[task.head.*],lr:0.01}]"
)


def test_a_tasks_parts_are_trained_saved_and_evaluated_with(train, capsys, tmp_path):
    run, (model, loss) = (
        assert_resumes_exactly(train, [*MARGIN, "trainer.ema=0.5"]),
        margin_reference(),
    )
    assert_has_weights(run.path, model)
    assert weights_of(run.path).keys() == model.state_dict().keys()
    assert run.metrics["test/loss"] == pytest.approx(loss, rel=1e-5)
    for weights in ("final", "last"):
        assert evaluated(run, capsys, weights)["test/loss"] == pytest.approx(loss, rel=1e-5)
    assert evaluated(run, capsys, "ema")["test/loss"] == pytest.approx(run.metrics["test/ema_loss"])
    run_command("predict", run.path, "test", "--output", tmp_path / "rows.csv", "--device=cpu")
    rows = (tmp_path / "rows.csv").read_text().splitlines()[1:]
    assert sum(float(row.split(",")[1]) for row in rows) / 41 == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engines", ["ddp fsdp zero2", extended("bitwise zero0 zero1 zero3")])
def test_every_engine_keeps_tasks_whole(on_ranks, tmp_path, engines):
    jobs = {name: [*MARGIN, *ENGINES[name]] for name in engines.split()}
    jobs |= {f"{name}-resumed": [f"from={name}:4", *jobs[name]] for name in jobs}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    model, loss = margin_reference()
    for name in engines.split():
        assert_identical(tmp_path / f"{name}-resumed", tmp_path / name)
        assert_has_weights(tmp_path / name, model)
        assert open_run(tmp_path / name).metrics["test/loss"] == pytest.approx(loss, 1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_every_engine_keeps_optimizers_and_attributes_whole(on_ranks, tmp_path):
    jobs = {
        f"free-{name}": with_optimizer("ScheduleFree", *ENGINES[name]) for name in ("ddp", "fsdp")
    }
    jobs["free-pipeline"] = with_optimizer("ScheduleFree", "dist.pipeline_parallel=2")
    jobs |= {
        f"counting-{name}": with_optimizer("Counting", *ENGINES[name])
        for name in ("zero2", "zero3")
    }
    jobs["wrapping"], jobs["noisy"] = with_optimizer("Wrapping"), with_optimizer("Langevin")
    jobs["cooling"] = config("cuts.Cooling", None, "engine=fsdp")
    jobs["approximate"] = config("lab.Small", "Centred", "trainer.approximate=true")
    originals = list(jobs)
    jobs |= {f"{name}-resumed": [f"from={name}:4", *jobs[name]] for name in originals}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for name in originals:
        assert_identical(tmp_path / f"{name}-resumed", tmp_path / name)
    for name in ("ddp", "fsdp", "pipeline"):
        assert_has_weights(tmp_path / f"free-{name}", schedule_free_reference())
    make = partial(stateful.Counting, lr=0.1)
    counted = plain_loop(lab.Small, lab.Table(), cross_entropy, epochs=3, make_optimizer=make)
    assert_has_weights(tmp_path / "counting-zero3", counted)


@pytest.mark.parametrize(
    ("name", "engine", "message"),
    [
        ("Wrapping", "fsdp", "only its own state_dict"),
        ("ScheduleFree", "deepspeed", "train and eval"),
    ],
)
@pytest.mark.slow
def test_an_optimizer_that_an_engine_cannot_save_is_refused(spawn, name, engine, message):
    assert message in spawn(*TRAIN, *with_optimizer(name, f"engine={engine}")).finish(2)


def test_a_loss_module_is_trained_and_held_out_data_leaves_it_alone(train):
    run, criterion = (
        assert_resumes_exactly(train, config("lab.Small", "Centred")),
        stateful.Centred(),
    )

    def make(parameters):
        return torch.optim.SGD([*parameters, criterion.log_scale], 0.1, 0.9, weight_decay=0.01)

    def loss_of(model, batch):
        return criterion(model(batch[0]), batch[1])

    assert_has_weights(
        run.path, plain_loop(lab.Small, lab.Table(), loss_of, epochs=3, make_optimizer=make)
    )


def test_a_tasks_attributes_are_resumed(train):
    run = assert_resumes_exactly(train, config("lab.Small", "Remembering", "+task.slow=${model}"))
    torch.manual_seed(0)
    task = stateful.Remembering(lab.Small().requires_grad_(False))
    assert_has_weights(run.path, plain_loop(lab.Small, lab.Table(), task.step, epochs=3))


def test_a_models_attributes_and_unstored_buffers_are_resumed_and_loaded(train, capsys):
    run = assert_resumes_exactly(train, config("cuts.Cooling"))
    expected = plain_loop(cuts.Cooling, lab.Table(), cross_entropy, epochs=3)
    inputs = whole(lab.Table())[0]
    torch.testing.assert_close(anyrank.load_model(run)(inputs), expected(inputs), atol=1e-5, rtol=0)
    assert evaluated(run, capsys) == pytest.approx(run.metrics)


def test_a_tasks_modules_must_be_declared(train):
    with pytest.raises(UserError, match=r'(?s)critic requires gradients.*trained = \("critic",\)'):
        train(*config("lab.Small", "Undeclared"))
    with pytest.raises(UserError, match="Did you mean critic"):
        train(*config("lab.Small", "Misspelt"))
    torch.manual_seed(0)
    lab.Small()
    expected = plain_loop(lab.Small, lab.Table(), stateful.Declared().step, epochs=3)
    assert_has_weights(train(*config("lab.Small", "Declared")).path, expected)


@pytest.mark.parametrize("hook", ["after_step", "after_evaluation"])
def test_a_layers_own_mode_outlasts_evaluations_and_interruptions(train, hook):
    callback = f"+callbacks.freeze={{_target_:stateful.FreezeNorm,hook:{hook}}}"
    run, steps = (
        assert_resumes_exactly(train, config("stateful.normed", None, callback)),
        iter(range(9)),
    )

    def loss_of(model, batch):
        model[1].train(next(steps) < 3)
        return cross_entropy(model, batch)

    assert_has_weights(run.path, plain_loop(stateful.normed, lab.Table(), loss_of, epochs=3))


def test_adam_trains_weights_that_the_model_assigns(train):
    adam = ["optimizer=adamw", "optimizer.lr=0.1", "trainer.micro_batch_size=8"]
    run = train(*config("stateful.MaxNorm", None, *adam, "trainer.eval_every=9"))
    make = partial(torch.optim.AdamW, lr=0.1, weight_decay=0.01)
    expected = plain_loop(
        stateful.MaxNorm, lab.Table(), cross_entropy, epochs=3, make_optimizer=make
    )
    expected(whole(lab.Table())[0])  # As the last evaluation does.
    assert_has_weights(run.path, expected)


SMALL_STEPS = [
    "optimizer.lr=1e-4",
    "optimizer.momentum=0",
    "trainer.max_epochs=20",
    "trainer.eval_every=60",
]


def test_weights_stored_in_half_precision_train_as_their_fp32_copies(train, capsys):
    run = assert_resumes_exactly(train, config("stateful.Halved", None))
    assert run.record["choices"]["masters"] == "fp32"
    assert_identical(run.path, train(*config("stateful.Halved", None, "+model.dtype=float32")).path)
    assert evaluated(run, capsys) == pytest.approx(run.metrics)


@pytest.mark.parametrize("more", ["freeze=[0.*]", "freeze=[3.*,1.bias]", "+model.insists=true"])
def test_a_model_that_must_compute_in_half_precision_loses_no_small_update(train, capsys, more):
    options = [*SMALL_STEPS, "trainer.checkpoint_every=null", more]
    run = train(*config("stateful.Halved", None, *options))
    in_fp32 = config("stateful.Halved", None, *options, "+model.dtype=float32")
    exact = weights_of(train(*[word for word in in_fp32 if "insists" not in word]).path)
    torch.manual_seed(0)
    for name, start in stateful.Halved().state_dict().items():
        actual, moved = weights_of(run.path)[name], exact[name] - start
        assert actual.dtype == (torch.float32 if moved.any() else torch.bfloat16)
        assert (actual - exact[name]).norm() <= 0.05 * moved.norm()
    assert evaluated(run, capsys) == pytest.approx(run.metrics)


@pytest.mark.parametrize(
    ("task", "precision"),
    [
        ("task=classification", "bf16"),
        ("task=custom task._target_=lab.focal +task.gamma=2", "fp32"),
    ],
)
def test_auto_halves_only_what_is_known_to_classify(train, monkeypatch, task, precision):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    options = [
        *task.split(),
        "trainer.precision=auto",
        "trainer.batch_size=64",
        "trainer.max_epochs=1",
    ]
    assert train(*config("lab.broad", None, *options)).record["choices"]["precision"] == precision


@pytest.mark.parametrize("data", ["ByEpoch", "wrapped_by_epoch"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_is_told_the_epoch(train, data, workers):
    options = [f"data.train._target_=stateful.{data}", f"data.num_workers={workers}"]
    run, steps = train(*config("lab.Small", None, *options)), iter(range(9))

    def loss_of(model, batch):
        return cross_entropy(model, (batch[0] + next(steps) // 3, batch[1]))

    assert_has_weights(run.path, plain_loop(lab.Small, lab.Table(), loss_of, epochs=3))


def test_evaluating_a_part_of_the_training_set_leaves_its_epoch_alone(train):
    options = ["data.train._target_=stateful.ByEpoch", "data.val_fraction=0.2"]
    often = assert_resumes_exactly(
        train, config("lab.Small", None, *options, "trainer.eval_every=1")
    )
    seldom = train(*config("lab.Small", None, *options, "trainer.eval_every=9"))
    torch.testing.assert_close(weights_of(often.path), weights_of(seldom.path), atol=0, rtol=0)


def test_the_generators_of_a_dataset_and_its_transform_are_keyed(train, monkeypatch):
    seen, forward = [], lab.Small.forward

    def noting(model, inputs):
        seen.extend(inputs.flatten().tolist() if torch.is_grad_enabled() else [])
        return forward(model, inputs)

    transforms = [f"data.{key}._target_=stateful.Jitter" for key in ("transform", "eval_transform")]
    options = config(
        "lab.Small", None, "data.train._target_=stateful.Drawing", *transforms, "optimizer.lr=0.001"
    )
    run = assert_resumes_exactly(train, options)
    monkeypatch.setattr(lab.Small, "forward", noting)
    assert_identical(train(*options, "data.num_workers=2").path, run.path)
    assert len(set(seen)) == len(seen) == 3 * 41 * 5


@pytest.mark.parametrize("way", ["back", "whole"])
def test_a_callback_that_only_looks_at_a_layer_freezes_nothing(train, way):
    callback = f"+callbacks.look={{_target_:stateful.Sampling,way:{way}}}"
    run = train(*config("stateful.normed", None, callback))
    assert_has_weights(run.path, plain_loop(stateful.normed, lab.Table(), cross_entropy, epochs=3))


@pytest.mark.parametrize(
    "overrides",
    [
        config("stateful.Pruned", None, "+callbacks.prune._target_=stateful.Pruning"),
        config("stateful.Inspected"),
        config("lab.Small", "Replacing"),
        config("lab.Small", None, "data.train._target_=stateful.Repaired"),
    ],
    ids=["mask", "counter beside caches", "replaced object", "set_epoch"],
)
def test_state_in_unusual_places_is_resumed(train, overrides):
    assert_resumes_exactly(train, overrides)


@pytest.mark.parametrize("copied_values", [2**26, 3])
def test_evaluation_does_not_move_a_teacher(train, monkeypatch, copied_values):
    monkeypatch.setattr("anyrank.trainer.engines.state_tree.MAX_COPIED_VALUES", copied_values)
    run = train(*config("lab.Small", "Averaging", "+task.teacher=${model}", "trainer.eval_every=2"))
    torch.manual_seed(0)
    task = stateful.Averaging(lab.Small().requires_grad_(False))
    assert_has_weights(run.path, plain_loop(lab.Small, lab.Table(), task.step, epochs=3))


def test_a_copy_of_the_model_that_could_not_be_resumed_is_refused(train):
    with pytest.raises(UserError, match=r"(?s)depends on task.teacher.*\+task.teacher="):
        train(*config("lab.Small", "Averaging"))
    assert train(*config("stateful.repeated", "Pointing")).status == "finished"


def test_a_callback_may_call_the_layers_of_a_model_in_half_precision(train):
    callback = "+callbacks.call._target_=stateful.CallingLayers"
    run = train(*config("stateful.Halved", None, "freeze=[0.*]", callback))
    assert sum(any("called" in key for key in line) for line in run.history()) == 3


def test_averages_that_a_fork_adds_have_the_parameters_order():
    """The ranks gather them in that order, and each process may hash names differently."""
    named = {f"layer{number}": torch.full([2], float(number)) for number in range(20)}
    averages = {"layer0": torch.ones(2)}
    state = SimpleNamespace(parameters=named, of_task={}, averages=averages, held=torch.detach)
    WeightAverage(state, 0.75, lambda: None).update()
    assert list(averages) == list(named)
    assert [float(average[0]) for average in averages.values()] == [0.75, *range(1, 20)]
