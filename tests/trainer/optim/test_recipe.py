"""Groups, freezing, warm-up, averaging, callbacks and transforms, alone and all at once."""

import json
from functools import cache

import lab
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.optim import swa_utils

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.checkpoint import saved_steps
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import ENGINES, assert_has_weights, batches, own, whole
from tests.support import (
    SMALL,
    TRAIN,
    assert_identical,
    extended,
    history_of,
    run_command,
    weights_of,
    write_image_folder,
)

GROUPS = (
    "param_groups=[{match:['0.*'],start_step:3,lr_scale:0.5},{max_ndim:1,weight_decay:0,lr:0.02}]"
)
RECIPE = own(
    "Small",
    "Table",
    GROUPS,
    "optimizer=adamw",
    "optimizer.lr=0.01",
    "optimizer.weight_decay=0.3",
    "scheduler=linear",
    "scheduler.warmup_steps=2",
    "scheduler.min_factor=0.4",
    "trainer.max_epochs=3",
    "trainer.clip_grad_norm=0.3",
    "trainer.ema=0.7",
    "trainer.eval_every=4",
    "trainer.log_every=1",
    "+callbacks.diary._target_=lab.Diary",
)
MIXUP = "data.batch_transform._target_=torchvision.transforms.v2.MixUp"


@cache
def plain_recipe():
    """The model, its average, and each step's gradient norm."""
    torch.manual_seed(0)
    model, norms = lab.Small(), []
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))
    groups = [{"params": [model[2].weight]}, {"params": model[0].parameters(), "lr": 0.005}]
    groups.append({"params": [model[2].bias], "lr": 0.02, "weight_decay": 0})
    optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (step + 1) / 2 if step < 2 else max((9 - step) / 7, 0.4)
    )
    for step, (inputs, targets) in enumerate(batches(lab.Table(), epochs=3)):
        model[0].requires_grad_(step >= 3)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
    return model, average.module, norms


def assert_is_the_plain_recipe(folder, world_size, engine):
    run, (model, average, norms) = open_run(folder), plain_recipe()
    assert (run.status, run.record["world_size"], run.record["engine"]) == (
        "finished",
        world_size,
        engine,
    )
    assert_has_weights(folder, model)
    torch.testing.assert_close(
        load_file(folder / "ema.safetensors"), dict(average.state_dict()), atol=1e-5, rtol=0
    )
    lines = run.history()
    assert [line["train/grad_norm"] for line in lines if "lr" in line] == pytest.approx(norms, 1e-4)
    assert [line["step"] for line in lines if "test/ema_acc" in line] == [4, 8, 9]
    assert [line["diary/steps"] for line in lines if "diary/steps" in line] == [4, 8, 9]
    inputs, targets = whole(lab.Table())
    assert run.metrics["test/ema_loss"] == pytest.approx(
        F.cross_entropy(average(inputs), targets).item(), 1e-5
    )


def test_the_whole_recipe_is_the_plain_loop(train, capsys):
    run = train(*RECIPE)
    assert_is_the_plain_recipe(run.path, 1, "ddp")
    assert "param_groups[0]: 42 values in 2 tensors" in capsys.readouterr().out
    assert run_command("evaluate", run.path, "--weights=ema") == 0
    assert (
        json.loads(capsys.readouterr().out.splitlines()[-1])["test/loss"]
        == run.metrics["test/ema_loss"]
    )


@pytest.mark.slow
def test_with_mixup_it_is_killed_and_resumes_to_the_same_bits(spawn, train, tmp_path):
    config = [
        *RECIPE,
        MIXUP,
        *["model._target_=lab.Flattening", "data.train._target_=lab.Strips"],
        "trainer.checkpoint_every=2",
        "trainer.threads=1",
        f"run_dir={tmp_path / 'run'}",
    ]
    spawn(*TRAIN, *config, STOP_AT=7, STOP_WITH="SIGKILL").finish("failure")
    run, unbroken = train(*config), train(*config[:-1])
    assert run.record["attempts"][1]["start_step"] in (4, 6)
    assert_identical(run.path, unbroken.path)
    assert (run.path / "ema.safetensors").read_bytes() == (
        unbroken.path / "ema.safetensors"
    ).read_bytes()
    assert not weights_of(run.path)["2.weight"].allclose(plain_recipe()[0][2].weight, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen", ["ddp zero3 pipeline", extended(" ".join([*ENGINES, "pipeline"]))]
)
def test_every_engine_gives_the_recipe_and_resumes_its_own_and_anothers(on_ranks, tmp_path, chosen):
    engines = ENGINES | {"pipeline": ["dist.pipeline_parallel=2"]}
    names, jobs = chosen.split(), {}
    for name, other in zip(names, names[1:] + names[:1], strict=True):
        jobs[name] = [
            *RECIPE,
            *engines[name],
            "trainer.checkpoint_every=2",
            "trainer.keep_checkpoints=9",
        ]
        jobs[f"{name}-same"] = [f"from={name}:4", *jobs[name]]
        if "bitwise" not in (name, other):
            jobs[f"{name}-{other}"] = [
                f"from={name}:{2 if name == 'zero1' else 6}",
                *RECIPE,
                *engines[other],
            ]
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    for folder in jobs:
        last = folder.removesuffix("-same").rpartition("-")[2]
        engine = {"bitwise": "ddp"}.get(last, "deepspeed" if "zero" in last else last)
        assert_is_the_plain_recipe(tmp_path / folder, 2, engine)
        assert len(open_run(tmp_path / folder).record["attempts"]) == 1 + ("-" in folder)
    for name in names:
        assert_identical(tmp_path / f"{name}-same", tmp_path / name)


@pytest.mark.slow
@pytest.mark.extended
def test_sharded_engines_keep_or_refuse_what_depends_on_shapes(on_ranks, tmp_path):
    custom = ["optimizer=custom", "optimizer.lr=0.1"]
    plain = [line for line in own("Small", "Table") if not line.startswith("optimizer")]
    clamp = own("Small", "Table", "+callbacks.c={_target_:lab.Meddling,action:clamp}")
    jobs = {
        "by_shape": [
            *plain,
            *custom,
            "optimizer._target_=lab.without_decay_on_vectors",
            *ENGINES["zero3"],
        ],
        "stopped": own("Small", "Table", "+callbacks.c={_target_:lab.Meddling,action:stop,rank:1}"),
        "frozen": own("Small", "Table", "freeze=['0.*']", *ENGINES["zero3"]),
        "clamped_zero": [*clamp, *ENGINES["zero2"]],
        "clamped_fsdp": [*clamp, *ENGINES["fsdp"]],
    }
    refused = {
        "pried": own("Small", "Table", "+callbacks.c._target_=lab.Prying", *ENGINES["zero1"]),
        "lost": [*clamp, *ENGINES["zero3"]],
        "normalized": [*plain, *custom, "optimizer._target_=lab.Normalized", *ENGINES["zero1"]],
        "muon": own("Small", "Table", MUON, *ENGINES["fsdp"]),
    }
    errors = on_ranks(1, refused)
    assert "a callback called backward" in errors["pried"]
    assert "which ZeRO 3 would lose" in errors["lost"]
    assert all("needs whole parameters" in errors[name] for name in ("normalized", "muon"))
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    assert open_run(tmp_path / "stopped").record["step"] == 2
    assert_has_weights(
        tmp_path / "by_shape",
        stepped(lambda m: [lab.without_decay_on_vectors(list(m.parameters()), 0.1)]),
    )
    assert_has_weights(tmp_path / "frozen", stepped(lambda m: [sgd(m[2].parameters())]))
    clamped = stepped(lambda m: [sgd(m.parameters())], lambda m: m[0].weight.data.clamp_(-0.1, 0.1))
    for name in ("clamped_zero", "clamped_fsdp"):
        assert_has_weights(tmp_path / name, clamped)


MUON = "param_groups=[{max_ndim:1},{match:'*',optimizer:{_target_:torch.optim.Muon,lr:0.02}}]"


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)


def stepped(make_optimizers, after_step=lambda model: None, skipped=()):
    torch.manual_seed(0)
    model = lab.Small()
    optimizers = make_optimizers(model)
    for step, (inputs, targets) in enumerate(batches(lab.Table()), 1):
        model.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        for optimizer in optimizers if step not in skipped else ():
            optimizer.step()
        after_step(model)
    return model


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_a_group_has_an_optimizer_of_its_own(train):
    def optimizers(model):
        matrices = torch.optim.Muon([model[0].weight, model[2].weight], 0.02)
        return [matrices, sgd([model[0].bias, model[2].bias])]

    config = own("Small", "Table", MUON, "trainer.micro_batch_size=16")
    run = train(*config, f"run_dir={train(*config, 'trainer.max_steps=2').path}")
    assert_has_weights(run.path, stepped(optimizers), 1e-3)  # Muon orthogonalises in bf16.
    assert weights_of(run.path)["0.weight"].equal(weights_of(train(*config).path)["0.weight"])


def test_a_skipped_step_makes_no_update(train):
    run = train(*own("Small", "Table", "trainer.skip_steps=[2]"))
    assert_has_weights(run.path, stepped(lambda model: [sgd(model.parameters())], skipped=[2]))


def test_frozen_weights_are_stored_once_and_outlive_pruning(train, capsys):
    config = own(
        "Small",
        "Table",
        "freeze=['0.*']",
        "trainer.checkpoint_every=1",
        "trainer.keep_checkpoints=2",
    )
    run = train(*config, f"run_dir={train(*config, 'trainer.max_steps=1').path}")
    assert "Training 24 of the 66 parameters" in capsys.readouterr().out
    assert_has_weights(run.path, stepped(lambda model: [sgd(model[2].parameters())]))
    files = run.path.glob("checkpoints/*/*.safetensors")
    holders = [path for path in files if b"model/0.weight" in path.read_bytes()]
    assert [path.parent.name for path in holders] == ["frozen"]
    assert_has_weights(run.path, anyrank.load_model(run, "last"), 0)


def test_weights_without_gradients_that_change_are_not_lost(train):
    clamp = "+callbacks.c={_target_:lab.Meddling,action:shrink}"
    options = ["freeze=['0.*']", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=1"]
    run = train(*own("Small", "Table", clamp, *options))
    assert_has_weights(run.path, anyrank.load_model(run, "last"), 0)
    assert len(list(run.path.glob("checkpoints/frozen/*"))) == 1


def test_plateau_follows_torch_across_a_resume(train):
    config = own(
        "Small", "Table", "scheduler=plateau", "scheduler.patience=1", "scheduler.factor=0.5"
    )
    config += [
        "optimizer.lr=3",
        "optimized_metric=test/loss",
        "trainer.max_epochs=14",
        "scheduler.min_factor=0.1",
    ]
    run = train(*config, f"run_dir={train(*config, 'trainer.max_epochs=6').path}")
    assert_identical(run.path, train(*config).path)
    optimizer = torch.optim.SGD([torch.zeros(1)], 3)
    scheduler, rates = (
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1, min_lr=0.3),
        [],
    )
    for line in run.history():
        if "lr" in line:
            rates.append(line["lr"])
            assert line["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        else:
            scheduler.step(line["test/loss"])
    assert len(set(rates)) > 1


def test_a_function_gives_the_rate_of_each_step(train):
    options = ["scheduler=custom", "scheduler._target_=lab.halving", "trainer.log_every=1"]
    run = train(*own("Small", "Table", *options, "trainer.max_epochs=2"))
    rates = [line["lr"] for line in run.history() if "lr" in line]
    assert rates == pytest.approx([0.1 * 0.5 ** (n / 1.5) for n in range(6)])


def test_patience_and_the_best_checkpoint_follow_eval_every(train):
    worsening = ["optimized_metric=test/loss", "optimized_mode=max", "trainer.max_epochs=9"]
    run = train(*own("Small", "Table", *worsening, "trainer.eval_every=2", "trainer.patience=2"))
    assert (run.record["step"], run.record["best_step"], saved_steps(run.path)[0]) == (6, 2, 2)


def test_a_callback_stops_the_run_for_good(train):
    config = own("Small", "Table", "+callbacks.c={_target_:lab.Meddling,action:stop}")
    run = train(*config, f"run_dir={train(*config).path}")
    assert (run.status, run.record["step"], len(run.record["attempts"])) == ("finished", 2, 1)
    assert ((run.path / "ended").read_text(), history_of(run.path)[-1]["step"]) == ("2 1 0", 2)


@pytest.mark.slow
def test_an_exception_in_one_ranks_callback_fails_the_run(spawn, tmp_path):
    config = own("Small", "Table", "+callbacks.c={_target_:lab.Meddling,action:raise,rank:1}")
    assert (
        spawn(*TRAIN, *config, "dist.nproc=2", "run_dir=run")
        .finish(1)
        .count("error: rank 1: ZeroDiv")
        == 1
    )
    assert open_run(tmp_path / "run").status == "failed"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("freeze=['0']", r"matches no parameter.\n.*write 0\.\*"),
        ("freeze=['*']", "no parameter to train"),
        ("param_groups=[{match:[head.*]}]", r"param_groups\[0\] has the pattern head"),
        ("param_groups=[{lr:1}]", "selects no parameters"),
        ("param_groups=[{max_ndim:1,weight_decy:0}]", "Did you mean weight_decay"),
        ("param_groups=[{max_ndim:1,start_step:-1}]", "start_step must be"),
        ("freeze=['0.*'] +callbacks.c={_target_:lab.Meddling,action:thaw}", "with start_step"),
        ("+callbacks.c._target_=lab.Table", "no anyrank.Callback"),
        ("scheduler=step +scheduler.patience=3", "no effect"),
    ],
)
def test_a_recipe_that_cannot_be_meant_is_refused(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*own("Small", "Table", *overrides.split()))


def test_transforms_replace_the_built_in_preparation(train, reference):
    steps = "{_target_:%ToTensor},{_target_:%Normalize,mean:[0.5],std:[0.25]}"
    compose = f"{{_target_:%Compose,transforms:[{steps}]}}".replace("%", "torchvision.transforms.")
    still = [*SMALL, "data.crop_padding=0", "data.flip=false", "trainer.layout=contiguous"]
    run = train(*still, f"++data.transform={compose}", f"++data.eval_transform={compose}")
    assert_identical(run.path, reference(*still))


def test_held_out_images_get_the_evaluation_transform_in_training_and_predicting(train, tmp_path):
    root = write_image_folder(tmp_path / "images", (("train", 6),)) / "train"
    config = [
        "model=linear",
        "data=image_folder",
        f"data.root={root}",
        "data.val_fraction=0.5",
        "data.num_workers=0",
    ]
    config += [
        "data.transform._target_=lab.cropped",
        "+data.transform.blank=true",
        "data.eval_transform._target_=lab.cropped",
    ]
    with pytest.raises(UserError, match=r"data\.flip has no effect"):
        train(*config, "data.flip=true")
    run = train(*config, "trainer.plot=false")
    assert run.record["data"]["input_shape"] == [3, 4, 4]
    run_command("predict", run.path, "val", "--output", tmp_path / "val.csv", "--device=cpu")
    run_command("predict", run.path, root, "--output", tmp_path / "files.csv", "--device=cpu")
    by_split, by_file = (
        {row.split(",")[2][:6] for row in (tmp_path / name).read_text().splitlines()[1:]}
        for name in ("val.csv", "files.csv")
    )
    assert len(by_split) > 5  # Blank images would all give one answer.
    assert by_split <= by_file


@pytest.mark.parametrize("engine", ["ddp", "bitwise"])
def test_a_callbacks_eval_mode_and_gradients_do_not_reach_training(train, engine):
    config = own("normed", "Table", *ENGINES[engine])
    assert_identical(train(*config, "+callbacks.c._target_=lab.Prying").path, train(*config).path)
