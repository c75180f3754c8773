import itertools
import re
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
import yaml

from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import ENGINES_FOR, check_config
from anyrank.trainer.config.compose import Composer
from anyrank.trainer.config.identity import flatten
from anyrank.trainer.config.schema import ENGINES
from tests.support import ROOT, SMALL, config_of, run_command

CONF = ROOT / "conf"


def settings(*overrides, folders=()):
    composer = Composer(folders)
    return check_config(composer.resolve(composer.compose(overrides)))


@pytest.mark.parametrize(
    "group", ["model", "data", "optimizer", "scheduler", "task", "dist", "experiment", "debug"]
)
def test_every_option_composes(group):
    for path in (CONF / group).glob("*.yaml"):
        target = f"{'data.train' if group == 'data' else group}._target_=a.b"
        data = ["data=mnist"] if group == "model" else []  # Synthetic data shortens runs.
        composed = settings(*data, f"{group}={path.stem}", *[target] * (path.stem == "custom"))
        own = yaml.safe_load(path.read_text())
        is_global = path.read_text().startswith("# @package _global_")
        own = {key: own[key] for key in own if key != "defaults"} if is_global else {group: own}
        expected = {key: value for key, value in flatten(own).items() if "${" not in str(value)}
        if path.stem == "tabular":  # The settings have values for its recipe's `auto`.
            expected = {key: value for key, value in expected.items() if value != "auto"}
        expected |= dict([target.split("=")] * (path.stem == "custom"))
        actual = flatten(asdict(composed))
        assert {key: str(actual[key]) for key in expected} == {
            k: str(v) for k, v in expected.items()
        }


@pytest.mark.parametrize(
    ("name", "optimizer", "scheduler", "trainer", "seed"),
    [
        ("mnist_net", {"name": "adadelta", "lr": 1.0}, ("step", 1, 0.7), (64, 14), 1),
        ("cifar10_pyramidnet", {"lr": 0.1, "nesterov": False}, ("step", 2, 0.1), (64, 10), 1),
        ("cifar10_pyramidnet_paper", {"nesterov": True}, ("multistep", 1, 0.1), (128, 300), 1),
        ("linear_regression", {"name": "adamw", "lr": 1e-3}, ("constant", 1, 0.1), (32, 5), 123),
    ],
)
def test_the_presets_are_the_recipes(name, optimizer, scheduler, trainer, seed):
    actual = settings(f"experiment={name}")
    assert actual.optimizer.items() >= optimizer.items()
    assert (actual.scheduler.name, actual.scheduler.step_size, actual.scheduler.gamma) == scheduler
    assert (actual.trainer.batch_size, actual.trainer.max_epochs, actual.seed) == (*trainer, seed)


@pytest.mark.parametrize("weights", ["auto", "last"])
def test_tabular_keeps_val_beside_a_test_file_whichever_weights_are_final(weights):
    table = ["data=table", "data.path=a.csv", "data.test_path=b.csv", "optimized_metric=val/loss"]
    assert settings(*table, f"trainer.final_weights={weights}").data.val_fraction == 0.1
    assert settings(*table, "model=mlp").data.val_fraction is None


def test_a_model_brings_its_recipe_and_any_part_can_be_swapped():
    pyramid = settings("model=pyramidnet", "data=cifar10")
    assert (pyramid.optimizer["name"], pyramid.scheduler.name) == ("sgd", "cosine")
    swapped = settings("experiment=cifar10_pyramidnet_paper", "optimizer=adamw", "scheduler=cosine")
    assert (swapped.optimizer["lr"], swapped.scheduler.milestones) == (1e-3, None)
    assert "nesterov" not in swapped.optimizer


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.max_epoch=1", "Did you mean trainer.max_epochs?"),
        ("+trainer.max_epoch=1", "Did you mean trainer.max_epochs?"),
        ("modle=net", "Did you mean model?"),
        ("model=pyramid", "Did you mean pyramidnet?"),
        ("dist.time=3", "It comes with dist=slurm."),
        ("optimizer.momentum=0.9", "It comes with optimizer=sgd."),
        ("model.depth=20", "It comes with model=pyramidnet."),
        ("model.width=3", "+model.width="),
        ("+model.fc_dropot=0", "Did you mean fc_dropout?"),
        ("model=custom", "model._target_ is not set"),
        ("model=custom model._target_=zoo.Smoth", "Did you mean Smooth?"),
        ("model=custom model._target_=nowhere.Net", "no module nowhere"),
        ("model=pyramidnet model.depth=21", "6n + 2, such as 20 or 26"),
        ("model.fc_dropout=2", "between 0 and 1"),
        ("seed=0,1", "add --multirun"),
        ("seed", "Write key=value"),
        ("seed=-1", "seed must be"),
        ("trainer.batch_size=0", "at least 1"),
        ("trainer.batch_size=1.5", "a whole number"),
        ("trainer.micro_batch_size=99", "exceeds trainer.batch_size"),
        ("trainer.precision=fp8", "one of auto"),
        ("trainer.compile=1", "one of false, true"),
        ("trainer.max_epochs=null", "has no length"),
        ("optimizer.lr=fast", "must be a number"),
        ("optimizer=sgd optimizer.momentum=-1", "Invalid momentum"),
        ("optimized_metric=val/acc", "data.val_fraction"),
        ("+scheduler.warmup_fraction=0.1", "no effect with scheduler=step"),
        ("task=classification +task.label_smothing=0.1", "Did you mean label_smoothing?"),
        ("optimizer._target_=torch.optim", "no class or function"),
        ("data.mean=[0,0]", "2 values"),
        ("hydra/launcher=submitit_local", "Add -m"),
        ("engine.zero_stage=3", "no effect with engine=ddp"),
        ("dist.tensor_parallel=2", "does not divide the 1 rank"),
        ("dist.tensor_parallel=2 model=linear", "without tensor_plan.column"),
        ("engine=data_parallel dist.nproc=2", "one process"),
        ("dist=slurm dist.time=soon", "dist.time must be minutes"),
        pytest.param(
            "trainer.device=cuda",
            "no CUDA device",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU"),
        ),
    ],
)
def test_a_mistake_names_its_fix_and_leaves_nothing(train, tmp_path, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(*SMALL, *overrides.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("+lr=0.1", "Did you mean optimizer.lr?"),
        ("--lr 0.1", "Did you mean optimizer.lr?"),
        ("--batch-size=8", "Did you mean trainer.batch_size?"),
        ("--seed 1", "key=value. Did you mean seed?"),
        ("learning_rate=0.1", "Did you mean optimizer.lr?"),
        ("epochs=3", "Did you mean trainer.max_epochs?"),
        ("trainer.epochs=3", "Did you mean trainer.max_epochs?"),
        ("batch_size=64", "Did you mean trainer.batch_size?"),
        ("data.batch_size=64", "Did you mean trainer.batch_size?"),
        ("model=mlp model.droput=0", "Did you mean model.dropout?"),
        ("task.label_smoothing=0.1", "Did you mean +task.label_smoothing?"),
        ("vars.width=3", "Did you mean +vars.width?"),
        ("logger=null", "write '~logger'"),
        ("data=x.csv", "data=table data.path=FILE"),
        ("data=image_folder data.path=pets", "goes in `data.root`"),
        ("model=mlp model.widths=32", "Write 'model.widths=[32]'"),
        ("x.csv", "such as data.path=FILE"),
        ("data=table data.drop=[A, B]", "quote it whole: 'data.drop=[A, B]'"),
        ("dist=slurm dist.gpus=a100:2", "+dist.sbatch.gres=gpu:a100:2"),
        ("optimizer=adam", "optimizer._target_=torch.optim.Adam"),
        ("qzx=1", "anyrank keys WORD"),
        ("-cd conf variant=full", "needs a plus.\nWrite +variant=full"),
        ("-cd conf varient=full", "Did you mean +variant?"),
        ("-cd conf +variant=bare", "# @package _global_"),
        ("remote=runs/a", "must be a URL"),
        ("remote=file://me:hunter22@/a", "Give credentials in the environment"),
    ],
)
def test_a_hint_names_what_was_meant(project, words, hint):
    project("conf/variant/full.yaml", "# @package _global_\nseed: 1")
    project("conf/variant/bare.yaml", "seed: 1")
    with pytest.raises(UserError, match=re.escape(hint)):
        run_command("train", *words.split())


def test_the_option_of_ones_own_group_is_noted_and_cannot_be_changed_later(project):
    project("conf/variant/full.yaml", "# @package _global_\nseed: 1")
    composer = Composer(["conf"])
    config = composer.resolve(composer.compose(["+variant=full"]))
    assert config["_label_"] == ["variant=full"]
    assert flatten(config) == flatten(config_of("seed=1"))
    with pytest.raises(UserError, match="cannot take another variant"):
        composer.amend(config, ["+variant=full"])


def test_an_unwritable_or_foreign_run_folder_is_refused(train, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="cannot write to the run folder"):
        train(f"run_dir={tmp_path / 'config.yaml/run'}")
    with pytest.raises(UserError, match="no run to go on with"):
        train(f"run_dir={tmp_path}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("arguments", [["--help"], ["sed=1"], ["trainer.threads=0"], ["-c", "job"]])
def test_help_and_config_errors_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == (0 if arguments[0].startswith("-") else 2)
    assert " torch\n" not in done.stderr
    assert "Traceback" not in done.stderr


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)


def test_a_config_folder_that_was_not_named_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf").mkdir()
    write(tmp_path / "conf", "model/mine.yaml", b"_target_: models.Mine")
    with pytest.raises(UserError, match=r"FOLDER/model/mine\.yaml, and needs --config-dir FOLDER"):
        settings("model=mine")


def test_a_users_folder_adds_options_as_editors_save_them(tmp_path):
    write(
        tmp_path, "optimizer/rms.yaml", b"\xef\xbb\xbf_target_: torch.optim.RMSprop\r\nlr: 1e-3\r\n"
    )
    actual = settings("optimizer=rms", folders=[tmp_path]).optimizer
    assert actual == {"name": "rms", "_target_": "torch.optim.RMSprop", "lr": 0.001}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model/net.yaml", b"a: 1", "name of a built-in"),
        ("experiment/mine.yaml", b"just words", "no `key: value` lines"),
        ("experiment/mine.yaml", b"defaults: model", "defaults list"),
        ("experiment/mine.yaml", b"a: ${b", "mine.yaml"),
        ("experiment/mine.yml", b"seed: 1", "must be named FOLDER/experiment/mine.yaml"),
        ("experiment/mine.yaml", "seed: 1".encode("utf-16"), "as YAML in UTF-8"),
        ("experiment/mine.yaml", b"seed: 1\n# @package _global_", "after its first key"),
        ("experiment/mine.yaml", b"# @package _global_\ntrainer:", "no keys below it"),
        ("experiment/mine.yaml", b"a:\n\tb: 1", "(?s)as YAML in UTF-8.*line 2"),
        ("experiment/mine.yaml", b"seed: 1", "@package _global_"),
        ("experiment/mine.yaml", b"defaults: [override /model: mlp]", "@package _global_"),
    ],
)
def test_a_config_file_that_hydra_would_misread_is_named_only_if_used(
    tmp_path, name, content, message
):
    write(tmp_path, name, content)
    chosen = ["experiment=mine"] if name.startswith("experiment") else []
    with pytest.raises(UserError, match=message):
        settings(*chosen, folders=[tmp_path])
    assert settings("model=linear", folders=[tmp_path]).model["name"] == "linear"


def test_the_documented_table_of_combinations_is_true():
    (page,) = (ROOT / "docs").rglob("large-models.md")
    rows = re.findall(r"^\| `([\w.]+)` \|(.*)\|$", page.read_text(), re.M)
    table = {key: [cell.strip() for cell in cells.split("|")] for key, cells in rows}
    for key, (column, engine) in itertools.product(ENGINES_FOR, enumerate(ENGINES)):
        stages = ["dist.pipeline_parallel=2"] * (engine == "pipeline")
        value = "true" if key.startswith("trainer") else "2"
        try:
            accepted = bool(settings(f"engine={engine}", *stages, f"{key}={value}"))
        except UserError:
            accepted = False
        assert accepted == (table[key][column] != "no"), (key, engine)
