"""Models, datasets and weights that work in a plain loop work here."""

import argparse
import itertools
import json
import shlex
from functools import partial
from pathlib import Path

import families
import lab
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.general_util.seeding import Stream, derive
from tests.plain import ENGINES, assert_has_weights, own, plain_loop
from tests.support import assert_identical, run_command, weights_of


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


WHOLE = ["trainer.micro_batch_size=16"]


@pytest.mark.parametrize(
    ("model", "data", "more"),
    [
        ("Centred", "Table", WHOLE),
        ("Remembering", "Table", WHOLE),
        ("Late", "Table", WHOLE),
        ("Unchained", "Table", []),
        ("Paired", "Table", []),
        ("doubled", "Precise", []),
        ("doubled", "Precise", ["trainer.bitwise=true"]),
        ("Small", "Database", ["data.num_workers=2"]),
    ],
)
def test_it_trains_as_the_plain_loop_does(train, model, data, more):
    run = train(*own(model, data, *more))
    expected = plain_loop(getattr(lab, model), getattr(lab, data)(), cross_entropy)
    assert_has_weights(run.path, expected, 1e-12 if model == "doubled" else 1e-5)
    inputs = getattr(lab, data)()[0][0][None]
    if model != "Late":  # Its counter is no part of its state.
        torch.testing.assert_close(anyrank.load_model(run)(inputs), expected(inputs))


@pytest.mark.parametrize("option", [{"max_norm": 0.5}, {"sparse": True}])
def test_embeddings_that_renormalise_or_are_sparse(train, option):
    ((name, value),) = option.items()
    config = own("Lookup", "Table", f"+model.{name}={value}", "optimizer.weight_decay=0", *WHOLE)
    if name == "sparse":
        config.append(f"run_dir={train(*config, 'trainer.max_steps=1').path}")
    run = train(*config)
    expected = plain_loop(partial(lab.Lookup, **option), lab.Table(), cross_entropy, weight_decay=0)
    expected(lab.Table().rows)  # Evaluating renormalises too.
    assert_has_weights(run.path, expected)


def test_the_model_is_called_only_to_train_and_to_evaluate(train, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    train(*own("Watched", "Table", *WHOLE))
    assert (tmp_path / "calls").read_text().split() == ["16", "16", "9"] * 2


def test_extra_state_resumes_and_is_evaluated(train, capsys):
    config = own("Remembering", "Table", "trainer.max_epochs=2")
    run = train(*config, f"run_dir={train(*config, 'trainer.max_epochs=1').path}")
    assert_identical(run.path, train(*config).path)
    assert anyrank.load_model(run, "last").memory["calls"] == 30
    assert run_command("evaluate", run.path) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == run.metrics


def test_an_argument_from_the_data_is_logged_and_named_when_the_model_fails(train, capsys):
    with pytest.raises(RuntimeError, match=r"given in_features=5.*\+model\.in_features="):
        train(*own("recurrent", "Table"))
    assert "the model was given in_features=5" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_with_its_own_generator_is_keyed_and_resumes(train, capsys, workers):
    config = own("Small", "Jittered", f"data.num_workers={workers}")
    folder = f"run_dir={train(*config).path}"
    assert "will not repeat" not in capsys.readouterr().out
    assert train(*config, folder, "trainer.max_epochs=2").record["step"] == 6


@pytest.mark.slow
def test_on_two_ranks_it_works_or_is_refused_by_name(on_ranks, tmp_path):
    sparse = own("Lookup", "Table", "+model.sparse=true", "optimizer.weight_decay=0")
    refused = {
        "engine=fsdp does not take sparse": [*sparse, *ENGINES["fsdp"]],
        "has max_norm": own("Lookup", "Table", "+model.max_norm=0.5", *ENGINES["fsdp"]),
        "changes the parameter shift": own("Centred", "Table", *ENGINES["fsdp"]),
        "does not train in float64": own("doubled", "Precise", *ENGINES["zero2"]),
    }
    jobs = {
        "sparse": sparse,
        "jittered": own("Small", "Jittered"),
        "centred": own("Centred", "Table", "trainer.approximate=true"),
    }
    jobs["doubled"] = own("doubled", "Precise", *ENGINES["fsdp"])
    errors = on_ranks(1, {f"refused{n}": job for n, job in enumerate(refused.values())})
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for number, message in enumerate(refused):
        assert message in errors[f"refused{number}"]
    expected = plain_loop(
        partial(lab.Lookup, sparse=True), lab.Table(), cross_entropy, weight_decay=0
    )
    assert_has_weights(tmp_path / "sparse", expected)
    assert_has_weights(
        tmp_path / "doubled", plain_loop(lab.doubled, lab.Precise(), cross_entropy), 1e-12
    )
    assert weights_of(tmp_path / "centred")["shift"].any()


class Explosive:
    def __reduce__(self):
        return open, ("exploded", "w")


@pytest.mark.parametrize("entry", ["state_dict", "model", "model_state_dict", None])
def test_init_from_takes_checkpoints_as_people_have_them(train, tmp_path, monkeypatch, entry):
    monkeypatch.chdir(tmp_path)
    source = lab.Small(9)
    weights = {f"module.net.{name}": value for name, value in source.state_dict().items()}
    others = {"args": argparse.Namespace(lr=1), "best": np.float64(0.5), "bomb": Explosive()}
    torch.save({entry: weights, **others} if entry else weights, "old.ckpt")
    config = own("Small", "Table", "init_from=old.ckpt", "optimizer.lr=0")
    with pytest.raises(UserError, match=r"2.weight is \[9, 7\] there and \[3, 7\] here") as error:
        train(*config)
    advice = shlex.split(str(error.value).splitlines()[1])[-1]
    trained = weights_of(train(*config, advice).path)
    torch.manual_seed(0)
    assert trained["0.weight"].equal(source[0].weight)
    assert trained["2.weight"].equal(lab.Small()[2].weight)
    assert not Path("exploded").exists()


def test_init_skip_must_match_something(train, tmp_path):
    save_file(lab.Small().state_dict(), tmp_path / "old.safetensors")
    with pytest.raises(UserError, match="the pattern head, which matches no name"):
        train(
            *own("Small", "Table", f"init_from={tmp_path / 'old.safetensors'}", "init_skip=[head]")
        )


def family_config(family, *more):
    config = own("Small", "Table", "trainer.layout=contiguous", "model._target_=families.model")
    config += [f"data.{split}._target_=families.samples" for split in ("train", "test")]
    config += [f"+{key}.family={family}" for key in ("model", "data.train", "data.test")]
    return [*config, *more]


@pytest.mark.slow
@pytest.mark.extended
def test_models_of_other_libraries_pass_the_check_on_two_ranks(on_ranks, tmp_path):
    jobs = {name: family_config(name, "trainer.micro_batch_size=null") for name in families.MODELS}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for family in jobs:
        assert "could not be checked" not in (tmp_path / family / "train.log").read_text()
        assert not (tmp_path / family / "state.safetensors").exists()
    for family in ("efficientnet", "llama"):  # These have no dropout, and the first has BatchNorm.

        def loss_of(model, batch):
            return model(**batch).loss if isinstance(batch, dict) else cross_entropy(model, batch)

        expected = plain_loop(families.MODELS[family], families.samples(family), loss_of)
        assert_has_weights(tmp_path / family, expected, 1e-4)


@pytest.mark.parametrize("family", families.MODELS)
def test_models_of_other_libraries_match_the_plain_loop(train, family):
    run = train(*family_config(family, *WHOLE))
    steps = itertools.count()

    def loss_of(model, batch):
        torch.manual_seed(
            derive(derive(0, Stream.MODEL, 0), next(steps), 0)
        )  # For the same dropout.
        return model(**batch).loss if isinstance(batch, dict) else cross_entropy(model, batch)

    assert run.record["step"] == 3
    assert_has_weights(
        run.path, plain_loop(families.MODELS[family], families.samples(family), loss_of)
    )
