"""What anyrank chooses or guesses is right, or is refused with the override."""

import json
from types import SimpleNamespace

import pytest
import torch
import yaml
from everyday import job

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.commands import sweep_runners as runners
from anyrank.trainer.commands.start import start
from anyrank.trainer.runs.metrics import mode_of
from anyrank.trainer.tasks.supervised import refuse_probabilities
from tests.support import SMALL, extended, run_command, weights_of

VAL = "data.val_fraction=0.25"
NLL = f"{VAL} task=custom task._target_=everyday.with_nll optimized_metric=val/nll"
TRANSFORM = "data.transform._target_=everyday."
IMAGES = [*SMALL, "model=custom", "model._target_=zoo.Smooth"]
UNAUGMENTED = [*IMAGES, "data.crop_padding=0", "data.flip=false"]
TO_TENSOR = "torchvision.transforms.ToTensor"


def headed(data, head, outputs, *more):
    return job(data, data, f"+model.head={head} +model.outputs={outputs}", *more, model="Headed")


def masks(*more):
    return job("masks", "masks", *more, model="pixelwise")


REFUSED = {
    "patience": (job("points", "points", "trainer.patience=2"), "needs a val split"),
    "plateau": (job("points", "points", "scheduler=plateau"), "needs a val split"),
    "no split": (job("points", None, "optimized_metric=test/acc"), "not evaluated"),
    "direction": (job("points", None, NLL), "optimized_mode=min"),
    "sigmoid": (headed("yes_no", "sigmoid", 1, "task=binary"), "ends in a sigmoid"),
    "guessed sigmoid": (headed("yes_no", "sigmoid", 1), "ends in a sigmoid"),
    "softmax": (headed("points", "softmax", 3), "ends in a softmax"),
    "cut softmax": (headed("points", "softmax", 3, "trainer.micro_batch_size=4"), "a softmax"),
    "floats": (headed("yes_no_floats", "none", 1), "task=binary"),
    "rare floats": (headed("rare_yes", "none", 1), "task=binary"),
    "void": (masks(), r"ignore_index=255"),
    "void of many": (masks("+data.train.classes=150"), r"ignore_index=255"),
    "wide head": (headed("points", "none", 9), "9 outputs.*3 classes"),
    "one output": (headed("points", "none", 1), "1 outputs.*3 classes"),
    "named val": (
        job("points", None, "+data.val.a._target_=everyday.points"),
        "val/a split overlaps",
    ),
    "arguments": (job("points", None, "+data.test.seed=2"), r"data\.test\.seed has no effect"),
    "test_size": (job("points", None, "data.test_size=9"), "test_size has no effect"),
    "root": ([*IMAGES, "data.root=pets"], r"data\.root has no effect"),
    "own root": (job("points", None, "data.root=pets"), r"data\.root has no effect"),
    "transform": (job("measurements", None, VAL, f"{TRANSFORM}standardise"), "eval_transform"),
    "fixed transform": (job("points", "points", f"{TRANSFORM}mirror"), "eval_transform"),
    "random transform": (
        job("measurements", None, VAL, f"{TRANSFORM}jitter_and_standardise"),
        "eval_transform",
    ),
    "pixels": ([*UNAUGMENTED, f"data.transform._target_={TO_TENSOR}"], "prepared differently"),
    "hook": (job("points", None, "+callbacks.a._target_=everyday.Misnamed"), "never called"),
}
TAKEN = {
    "patience": job("points", "points", VAL, "trainer.patience=2 scheduler=plateau"),
    "named test": job("points", "points", "trainer.patience=2 optimized_metric=test/acc"),
    "small logit": headed("yes_no", "small", 1, "task=binary"),
    "small logits": headed("points", "small", 3),
    "capped logits": headed("points", "capped", 3),
    "log_softmax": headed("points", "log_softmax", 3),
    "regression by sigmoid": headed("yes_no_floats", "sigmoid", 1, "task=regression"),
    "floats": headed("yes_no_floats", "none", 1, "task=binary"),
    "rare amounts": headed("rare_amounts", "none", 1),
    "void": masks("task=classification +task.ignore_index=255"),
    "class 255": masks("data.num_classes=256"),
    "root": job("Stored", None, "data.root=files +data.train.path=${data.root}/rows.pt"),
    "augmentation": job("measurements", None, VAL, f"{TRANSFORM}jitter"),
    "prepared test": job("measurements", "points", f"{TRANSFORM}standardise"),
    "no eval transform": job(
        "points", "points", f"{TRANSFORM}mirror data.eval_transform._target_=torch.nn.Identity"
    ),
    "hook": job("points", None, "+callbacks.a._target_=everyday.Delegating"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_give_a_wrong_number_is_refused(train, name):
    config, message = REFUSED[name]
    with pytest.raises(UserError, match=message):
        train(*config)


@pytest.mark.parametrize("name", TAKEN)
def test_what_only_looks_like_it_runs(train, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "files").mkdir()
    torch.save((torch.eye(4), torch.arange(4) % 3), "files/rows.pt")
    assert train(*TAKEN[name]).status == "finished"


@pytest.mark.slow
@pytest.mark.extended
def test_a_head_that_gives_probabilities_is_refused_on_two_ranks(on_ranks):
    engines = ["engine=ddp", "engine=fsdp", "engine=deepspeed engine.zero_stage=3"]
    jobs = {
        f"{head}{number}": [*REFUSED[head][0], *engine.split()]
        for head in ("sigmoid", "softmax")
        for number, engine in enumerate(engines)
    }
    errors = on_ranks(2, jobs)
    assert [name for name in jobs if f"ends in a {name[:-1]}" not in str(errors[name])] == []


@pytest.mark.parametrize("head", [torch.nn.Sigmoid(), torch.nn.Softmax(1), torch.nn.Identity()])
def test_probabilities_are_seen_behind_a_compiled_graph(head):
    class CompiledFunction(torch.autograd.Function):
        forward = staticmethod(lambda _context, values: values.clone())

    model = torch.nn.Sequential(torch.nn.Linear(4, 3), head)
    outputs = CompiledFunction.apply(model(10 * torch.eye(4) - 5))
    if isinstance(head, torch.nn.Identity):
        assert refuse_probabilities(outputs, isinstance(head, torch.nn.Sigmoid)) is None
    else:
        with pytest.raises(UserError, match=type(head).__name__.lower()):
            refuse_probabilities(outputs, isinstance(head, torch.nn.Sigmoid))


def test_without_a_val_split_the_best_weights_are_the_last(train):
    run = train(*job("points", "points", "trainer.max_epochs=4 optimizer.lr=3"))
    assert (run.record["optimized_metric"], run.record["best_step"]) == (None, None)
    assert anyrank.load_model(run, "best").weight.equal(weights_of(run.path)["weight"])


def test_a_given_mode_picks_the_best(train):
    run = train(*job("points", None, NLL, "optimized_mode=min trainer.max_epochs=3"))
    assert run.record["best_value"] == min(n["val/nll"] for n in run.history() if "val/nll" in n)


def test_a_name_gives_a_direction_only_where_it_is_plain():
    names = {
        "min": ["loss", "ema_loss", "logloss", "top5_error", "rmse", "perplexity"],
        "max": ["acc", "acc5", "top1_acc", "f1_2", "miou", "balancedAccuracy"],
        None: ["wer", "nll", "berries", "acc_loss", "score"],
    }
    assert {mode: [n for n in own if mode_of(n) == mode] for mode, own in names.items()} == names


@pytest.fixture
def search(tmp_path, monkeypatch):
    """An Optuna search over a useless rate and a good one, whose jobs run in this process."""
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    monkeypatch.setattr(runners.DirectRunner, "begin_importing", lambda *_: None)
    monkeypatch.setattr(runners.DirectRunner, "run", lambda _, jobs: [*map(start, jobs)])

    def run(*more):
        words = "hydra/sweeper=optuna hydra/sweeper/sampler=grid hydra.sweeper.n_jobs=1"
        config = job("points", "points", words, "optimizer.lr=choice(1e-6,0.2)", *more)
        status = run_command("train", "-m", *config, "trainer.max_epochs=3", f"run_dir={tmp_path}")
        results = tmp_path / "optimization_results.yaml"
        return SimpleNamespace(
            status=status,
            best=yaml.safe_load(results.read_text()) if results.exists() else None,
            records=[json.loads(path.read_text()) for path in tmp_path.glob("*/run.json")],
        )

    return run


@pytest.mark.parametrize(
    "more", [VAL, f"{NLL} optimized_mode=min", extended("optimized_metric=test/acc")]
)
def test_a_search_finds_the_better_rate(search, more):
    found = search(more)
    assert (found.status, found.best["best_params"]) == (0, {"optimizer.lr": 0.2})
    assert [len(record["attempts"]) for record in found.records] == [1, 1]


@pytest.mark.parametrize(
    ("more", "message", "runs"),
    [
        ("", "no val split", 0),
        (f"{VAL} optimized_metric=val/loss hydra.sweeper.direction=maximize", "direction", 0),
        (f"{VAL} hydra.sweeper.direction=minimize", "direction=maximize", 1),
    ],
)
def test_a_search_that_would_choose_wrongly_is_refused(search, capsys, more, message, runs):
    found = search(more)
    assert (found.status, found.best, len(found.records)) == (2, None, runs)
    assert message in capsys.readouterr().err
