"""Interpolations, overrides, files and flags, as Hydra's users write them."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from anyrank.trainer.config.compose import Composer, folder_asked_for
from anyrank.trainer.config.identity import identity
from anyrank.trainer.config.job import Job
from anyrank.trainer.config.overrides import literal
from anyrank.trainer.runs.stored_run import open_run
from tests.support import ANYRANK, REGRESSION, ROOT, config_of

MODEL = """
import pathlib, sys, torch

class Notes(torch.nn.Linear):
    def __init__(self, in_features, num_outputs, folder, prompt):
        super().__init__(in_features, num_outputs)
        assert "my_resolvers" in sys.modules
        pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
        pathlib.Path(folder, "prompt").write_text(prompt)
"""
RESOLVERS = """
from omegaconf import OmegaConf
OmegaConf.register_new_resolver("half", lambda number: number / 2, replace=True)
"""
NOTES = [
    *REGRESSION,
    "model._target_=my_model.Notes",
    "+model.folder=${hydra:runtime.output_dir}/notes",
    r'+model.prompt="\${name}"',
    "imports=[my_resolvers]",
    "optimizer.lr=${half:0.002}",
    "trainer.max_epochs=1",
]


@pytest.fixture
def own_code(project):
    project("my_model.py", MODEL)
    project("my_resolvers.py", RESOLVERS)


def test_the_output_folder_resolvers_and_literal_text_survive_a_move(own_code, command, tmp_path):
    run = anyrank.train([*NOTES, "run_dir=first run"])
    assert run.config["optimizer"]["lr"] == 0.001
    assert run.config["model"]["folder"] == str(tmp_path / "first run/notes")
    assert "already finished" in command("train", *NOTES, "run_dir=first run")
    (run.path / "notes/prompt").unlink()
    run.path.rename("second")
    command("resume", "second", "trainer.max_epochs=2")
    assert open_run(Path("second")).stored.step == 2 * run.stored.step
    assert Path("second/notes/prompt").read_text() == "${name}"
    assert not run.path.exists()


@pytest.mark.slow
def test_each_job_of_a_sweep_imports_and_has_its_own_output_folder(own_code, spawn, tmp_path):
    spawn(*ANYRANK, "train", "-m", *NOTES, "seed=0,1", "run_dir=sweep").finish()
    runs = [open_run(path.parent) for path in tmp_path.glob("sweep/*/run.json")]
    assert [(run.path / "notes/prompt").read_text() for run in runs] == ["${name}"] * 2
    assert identity(runs[0].config) | {"seed": 0} == identity(runs[1].config) | {"seed": 0}
    assert "already finished" in spawn(*ANYRANK, "train", "-m", *NOTES, "run_dir=sweep").finish()


def test_hydras_run_dir_is_the_run_folder_too():
    config = config_of("+vars.logs=${hydra:run.dir}/logs")
    assert Job("train", {**config, "run_dir": "/runs/a"}).config["vars"]["logs"] == "/runs/a/logs"


def test_other_processes_get_the_same_config(project):
    project("conf/vars/mine.yaml", "weights: {0: 1.0, 1: 1e-8}\ntext: '1e3'")
    composer = Composer([Path("conf")])
    job = Job("train", composer.resolve(composer.compose(["+vars=mine"])))
    assert Job.from_json(job.to_json()).config["vars"] == {
        "weights": {0: 1, 1: 1e-8},
        "text": "1e3",
    }


def test_the_environment_gives_the_same_config_as_typed_values(monkeypatch):
    values = {"seed": "3", "optimizer.lr": "1e-3", "trainer.plot": "false", "dist.nproc": "2"}
    values["trainer.clip_grad_norm"] = "0.5"
    for number, value in enumerate(values.values()):
        monkeypatch.setenv(f"VALUE{number}", value)
    from_environment = [f"{key}=${{oc.env:VALUE{number}}}" for number, key in enumerate(values)]
    assert config_of(*from_environment) == config_of(*map("=".join, values.items()))


def test_a_tilde_removes_an_optional_key():
    removed = ["~trainer.max_epochs", "~trainer.patience", "~optimizer.weight_decay", "~data.root"]
    config = config_of("trainer.max_steps=5", "~init_from", "~trainer.plot", *removed)
    assert check_config(config).trainer.max_epochs is config["trainer"]["patience"] is None
    assert "weight_decay" not in config["optimizer"]
    amended = Composer().amend(config_of("trainer.max_steps=5"), removed)
    assert amended == config
    with pytest.raises(UserError, match=r"optimizer\._target_ is not set"):
        check_config(config_of("model=linear", "~optimizer"))


def test_a_run_may_be_given_a_key_that_is_newer_than_it():
    stored = config_of()
    del stored["optimized_metric"], stored["data"]["allow_changed"], stored["scheduler"]["gamma"]
    new = ["optimized_metric=test/loss", "data.allow_changed=true", "scheduler.gamma=0.5"]
    assert Composer().amend(stored, new) == config_of(*new)
    with pytest.raises(UserError, match="Did you mean"):
        Composer().amend(stored, ["data.allow_change=true"])


@pytest.mark.parametrize("path", ["my runs/a b", "runs/lr=0.1", "données (1)/é", "a\\b", "it's"])
def test_a_path_needs_no_quotes_for_hydra(path):
    assert config_of(f"run_dir={path}\r")["run_dir"] == path


@pytest.mark.parametrize("path", ["lr=1,seed=2", 'it\'s a, "b"\\'])
def test_a_path_with_commas_is_refused_with_the_form_that_works(path):
    with pytest.raises(UserError) as caught:
        config_of(f"run_dir={path}")
    (advised,) = shlex.split(str(caught.value).rpartition(", write ")[2])
    assert config_of(advised)["run_dir"] == config_of(f"run_dir={literal(path)}")["run_dir"] == path


def test_a_file_from_windows_with_an_unquoted_time_means_what_it_says(project, command):
    lines = ["# Une longue expérience", "---", "# @package _global_", "optimizer: {lr: 1e-3}"]
    lines += ["defaults:", "  - override /dist: slurm", "dist:", "  time: 4:00:00"]
    project("my conf/experiment/long.yaml", "\r\n".join(lines).encode("utf-8-sig"))
    options = ["train", "--config-dir", "my conf", "experiment=long"]
    assert "--time=240\n" in command(*options, "dist.dry_run=true")
    assert command(*options, "--cfg", "job", "--package", "optimizer.lr") == "0.001\n"


@pytest.mark.parametrize(
    ("name", "base"), [("lab", "config"), ("lab", "anyrank"), ("config", "anyrank")]
)
def test_a_primary_config_of_ones_own(project, command, name, base):
    project(f"conf/{name}.yaml", f"defaults: [{base}, _self_]\nseed: 7")
    project("conf/model/net.yaml", "_target_: mine.Net")
    shown = yaml.safe_load(command("train", "-cp", "conf", "-cn", name, "--cfg", "job"))
    assert (shown["seed"], shown["model"]["_target_"]) == (7, "mine.Net")


def test_a_stored_config_works_as_the_primary_config(project):
    stored = config_of("model=pyramidnet", "seed=4")
    project("run/config.yaml", yaml.safe_dump(stored))
    composer = Composer(config_path=Path("run"))
    cfg = composer.compose([])
    assert composer.resolve(cfg) == stored
    assert folder_asked_for(cfg, "hydra.run.dir", "hydra.sweep.dir") is None
    assert Composer([Path("run")]).unused_primary_config() == Path("run/config.yaml").absolute()


def test_cfg_prints_the_part_that_is_asked_for(command):
    assert yaml.safe_load(command("train", "--cfg", "job", "--resolve")) == config_of()
    shown = command("train", "--cfg", "job", "--package", "trainer")
    assert shown.startswith("# @package trainer\n")
    assert yaml.safe_load(shown) == config_of()["trainer"]
    assert "_target_: ???" in command("train", "model=custom", "--cfg", "job")
    assert command("train", "-c", "all", "--resolve", "-p", "hydra.job.name") == "anyrank\n"
    folder = ["train", "hydra.run.dir=r${seed}", "-c", "hydra", "-p", "hydra.run.dir"]
    assert (command(*folder), command(*folder, "--resolve")) == ("r${seed}\n", "r0\n")
    with pytest.raises(UserError, match="Did you mean trainer"):
        command("train", "-c", "job", "-p", "traner")


def test_info_prints_hydras_defaults_list(spawn):
    assert "| optimizer/sgd " in spawn(*ANYRANK, "train", "model=resnet18", "--info").finish()


def test_bash_completes_commands_options_and_keys(project, tmp_path):
    project("conf/model/mine.yaml", "_target_: a.B")
    project("anyrank", f"#!{ANYRANK[0]}\nfrom anyrank.trainer.cli import main\nmain()")
    (tmp_path / "bin").mkdir()
    (tmp_path / "anyrank").rename(tmp_path / "bin/anyrank").chmod(0o755)
    script = 'eval "$(anyrank -sc install=bash)"; complete -p anyrank > /dev/null || exit 1\n'
    for line in ("ev", "train -cd conf model=mi", "train model=pyramidnet model.dep"):
        script += f"COMP_LINE='anyrank {line}' COMP_CWORD={len(line.split())} "
        script += 'hydra_bash_completion; echo "${COMPREPLY[@]}"\n'
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(["bash", "-c", script], env=env, text=True, timeout=120)
    assert output.split() == ["evaluate", "model=mine", "model.depth="]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("imports=[nowhere]", "no module nowhere"),
        ("imports=nowhere", r"imports=\[nowhere\]"),
        ("seed=${unheard_of:1}", r"imports=\[resolvers\]"),
        ("seed=${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ("seed=1 trainer.plot=false", "cannot parse"),
    ],
)
def test_a_mistake_names_its_cause(override, message):
    with pytest.raises(UserError, match=message):
        config_of(override)
