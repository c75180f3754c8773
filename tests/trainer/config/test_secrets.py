"""A secret reaches the code that needs it, and no file, message or identity."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from guarded import GUARDED, ROTATED, SECRET, digest, holding, received

import anyrank
from anyrank.general_util import redaction
from anyrank.trainer import cli
from anyrank.trainer.config.identity import differences, identity
from anyrank.trainer.config.job import Job
from anyrank.trainer.config.secrets import for_shell, revealed
from anyrank.trainer.runs.stored_run import open_run
from tests.support import config_of

TRAIN = ["train", *GUARDED, "run_dir=run"]
URL = "postgresql://me:{}@localhost/runs"
# What is typed, the variable that gives the secret again, and what the model must get.
WAYS = {
    "variable": (["+model.token=${oc.env:MY_TOKEN}"], "MY_TOKEN", "{}"),
    "command line": (
        [f"+vars.url={URL}", "+model.token='Go to ${vars.url}'"],
        "ANYRANK_SECRET_MODEL_TOKEN",
        f"Go to {URL}",
    ),
}


@pytest.fixture
def typed(project, capsys, monkeypatch):
    """The exit status and all output of a command, in a process that knows no secret yet."""

    def run(*words):
        monkeypatch.setattr(redaction, "_known", set())
        monkeypatch.setattr(sys, "argv", ["anyrank", *words])
        monkeypatch.setattr(cli, "_flush_open_files", lambda: None)
        monkeypatch.setattr(cli.gc, "freeze", lambda: None)
        with pytest.raises(SystemExit) as end:
            cli._exit_with(lambda: cli._dispatch(list(words)))
        output = "".join(capsys.readouterr())
        assert SECRET not in output
        assert ROTATED not in output
        return end.value.code, output

    return run


@pytest.mark.parametrize("way", WAYS)
def test_a_secret_reaches_the_model_in_every_command_and_no_file(typed, monkeypatch, way):
    overrides, variable, form = WAYS[way]
    monkeypatch.setenv("MY_TOKEN", SECRET)
    assert typed(*TRAIN, *(line.replace("{}", SECRET) for line in overrides))[0] == 0
    assert received() == {("0", digest(form.format(SECRET)))}

    monkeypatch.setenv("MY_TOKEN", ROTATED)
    rotated = [line.replace("{}", ROTATED) for line in overrides]
    assert typed(*TRAIN, *rotated, "trainer.max_epochs=2")[0] == 0
    assert len(open_run(Path("run")).stored.attempts) == 2
    assert received() == {("0", digest(form.format(ROTATED)))}

    for command in (
        "resume run trainer.max_epochs=3",
        "fork run --step 1 run_dir=fork",
        "evaluate run",
        "export run --format state_dict --output model.pt",
    ):
        monkeypatch.delenv(variable, raising=False)
        status, output = typed(*command.split())
        assert status == 2
        assert f"export {variable}=" in output
        assert open_run(Path("run")).status == "finished"
        monkeypatch.setenv(variable, ROTATED)
        assert typed(*command.split())[0] == 0
        assert received() == {("0", digest(form.format(ROTATED)))}
    assert typed("report", "run", "fork")[0] == typed("diff", "run", "fork")[0] == 0
    assert holding(SECRET, ".") == holding(ROTATED, ".") == []


def test_a_secret_can_be_typed_again_or_left_empty(typed, monkeypatch):
    typed(*TRAIN, f"+model.token={SECRET}")
    received()
    assert typed("resume", "run", "trainer.max_epochs=2", f"+model.token={ROTATED}")[0] == 0
    assert typed("fork", "run", "--step", "1", "run_dir=fork", f"model.token={ROTATED}")[0] == 0
    assert received() == {("0", digest(ROTATED))}
    monkeypatch.setenv("ANYRANK_SECRET_MODEL_TOKEN", "")
    anyrank.load_model("run")
    assert received() == {("0", digest(None))}
    assert holding(ROTATED, ".") == []


@pytest.mark.parametrize(
    ("override", "content", "stored"),
    [
        ("+model.login=${oc.env:A_TOKEN}", SECRET, "<secret $A_TOKEN>"),
        ("+model.password=${oc.env:VALUE}", "abc", "<secret $VALUE>"),
        ("+model.url=a://me:${oc.env:VALUE}@db", "me", "a://me:<secret $VALUE>@db"),
        ("+model.url=${oc.env:VALUE}", URL.format("me"), URL.format("<secret 1 of $VALUE>")),
        ("+model.pad_token=${oc.env:PAD_TOKEN}", "<pad>", "<pad>"),
        ("+model.path=${oc.env:VALUE}", "/data/set-1", "/data/set-1"),
    ],
)
def test_the_config_names_the_variable_that_a_secret_came_from(
    monkeypatch, override, content, stored
):
    key, _, written = override.removeprefix("+model.").partition("=")
    variable = written.partition("oc.env:")[2].partition("}")[0]
    monkeypatch.setenv(variable, content)
    assert (value := config_of(override)["model"][key]) == stored
    assert revealed(value, key) == written.replace(f"${{oc.env:{variable}}}", content)


@pytest.mark.parametrize(
    "words",
    [
        [*TRAIN, f"+model.token={SECRET}", "+model.fails=true"],
        [*TRAIN, f"+model.token={SECRET},{ROTATED}"],
        [*TRAIN, f"+model.token=[{SECRET}"],
        [*TRAIN, f"+model.token={SECRET}", f"+model.token={ROTATED}"],
        [*TRAIN, "seed=${oc.env:MY_TOKEN}"],
        [*TRAIN, f"+model.token={SECRET}", "seed=${model.token}"],
        ["export", "run", "--format", "pt2", "--output", "a", f"model.token={SECRET}"],
        [f"model.token={SECRET}"],
    ],
)
def test_no_error_quotes_a_secret(typed, monkeypatch, words):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    status, output = typed(*words)
    assert status in (1, 2)
    assert "<secret" in output
    assert holding(SECRET, ".") == []


@pytest.mark.parametrize(
    "flags", ["--cfg job", "--cfg all", "-c all --resolve", "--info config", "dist.dry_run=true"]
)
def test_printing_the_config_shows_no_secret(typed, monkeypatch, flags):
    monkeypatch.setenv("MY_TOKEN", ROTATED)
    given = [f"+model.login={{user:me,password:'{SECRET}'}}", "+model.token=${oc.env:MY_TOKEN}"]
    status, output = typed(*TRAIN, "dist=slurm", *given, *flags.split())
    assert status == 0
    assert "<secret" in output


def test_a_folder_that_is_named_after_the_overrides_holds_no_secret(typed, monkeypatch, project):
    project("conf/experiment/tiny.yaml", "# @package _global_\ntrainer: {max_steps: 1, plot: no}")
    named = ["-cd", "conf", "experiment=tiny", "hydra.run.dir=runs/${hydra.job.override_dirname}"]
    for secret in (SECRET, ROTATED):
        monkeypatch.setenv("MY_TOKEN", secret)
        given = [f"+vars.token={secret}", "+vars.other=${oc.env:MY_TOKEN}"]
        assert typed("train", "model=linear", *named, *given)[0] == 0
    (folder,) = Path("runs").iterdir()
    assert folder.name.startswith("+vars.other=MY_TOKEN,+vars.token=secret,")
    assert holding(SECRET, ".") == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("+model.pad_token='<pad>'", "+model.pad_token='</s>'"),
        ("+model.max_tokens=128", "+model.max_tokens=256"),
        ("+model.tokenizer=gpt2-medium", "+model.tokenizer=t5-small"),
        ("+model.token=cls", "+model.token=mean"),
        ("+model.url=a://me:pw@one/x", "+model.url=a://me:pw@two/x"),
        ("+model.token=patch-16", "+model.token=patch-32"),
    ],
)
def test_other_experiments_stay_apart(first, second):
    plain = ["plain_keys=[model.token]"] if "patch" in first else []
    configs = [Job("train", config_of(line, *plain)).config for line in (first, second)]
    assert len(differences(*map(identity, configs))) == 1


def test_a_secret_may_come_from_another_place_on_resuming(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", ROTATED)
    values = (SECRET, "${oc.env:MY_TOKEN}")
    configs = [config_of(f"+model.authorization='Bearer {value}'") for value in values]
    assert differences(*map(identity, configs)) == []


def test_a_config_can_overrule_the_names_and_the_log_says_how(typed):
    given = ["+model.token=patch-16", f"+model.ticket={SECRET}", "secret_keys=[model.tick*]"]
    assert "plain_keys=[model.token]" in typed(*TRAIN, *given)[1]
    assert typed(*TRAIN, *given, "plain_keys=[model.token]", "run_dir=other")[0] == 0
    run = open_run(Path("other"))
    assert run.config["model"]["token"] == "patch-16"
    assert "model.token=patch-16" in run.stored.attempts[0]["command"]
    assert holding(SECRET, ".") == []


def test_the_fallback_of_a_secret_variable_is_a_secret_under_any_key(monkeypatch):
    monkeypatch.setattr("anyrank.trainer.config.secrets._fallbacks", set())
    given = [f"+model.login='me ${{oc.env:MY_TOKEN,{SECRET}}}'", "+model.set=${oc.env:NO,set-2024}"]
    job = Job("train", config_of(*given))
    assert SECRET not in str(job.config)
    assert job.config["model"]["set"] == "set-2024"
    assert revealed(job.config["model"]["login"], "", job.variables) == f"me {SECRET}"
    assert SECRET in str(Job("train", config_of(*given, "plain_keys=[model.login]")).config)


def test_a_sweep_over_a_secret_is_refused(typed):
    status, output = typed(*TRAIN, "-m", f"+model.token={SECRET},{ROTATED}")
    assert status == 2
    assert "plain_keys=[model.token]" in output
    assert holding(SECRET, ".") == []


def test_an_old_run_goes_on_with_its_secret_and_does_not_spread_it(typed, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    given = ["+model.token=${oc.env:MY_TOKEN}", "+model.login=${oc.env:MY_TOKEN}"]
    typed(*TRAIN, *given)
    config, record = open_run(Path("run")).config, open_run(Path("run")).record
    config["model"] |= {"token": SECRET, "login": ROTATED}
    record["attempts"][0]["command"] = shlex.join(["anyrank", f"+model.token={SECRET}", given[1]])
    record["format_version"] = 3
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    shutil.copytree("run", "second")  # As if a config file had named the variable.
    second = json.loads(Path("run/run.json").read_text().replace("MY_TOKEN", "A"))
    Path("second/run.json").write_text(json.dumps(second | {"format_version": 3}))
    Path("run/run.json").write_text(json.dumps(record | {"error": f"refused: {SECRET}"}))
    monkeypatch.delenv("MY_TOKEN")
    received()
    for command in ("evaluate run", "report run", "fork run --step 1 run_dir=fork"):
        assert typed(*command.split())[0] == 0
    assert typed("resume", "run", "trainer.max_epochs=2")[0] == 0
    assert received() == {("0", digest(SECRET))}
    monkeypatch.setenv("MY_TOKEN", ROTATED)
    assert typed(*TRAIN, *given, "run_dir=second", "trainer.max_epochs=2")[0] == 0
    assert holding(SECRET, ".") == holding(ROTATED, ".") == []


@pytest.mark.parametrize("line", ["echo {}", "echo 'a {} b'", 'echo "it\'s {}"', "echo \\'{}"])
def test_a_shell_line_gets_a_secret_as_text(line):
    secret = "a  $b `c` 'd' \"e\" *"
    script = for_shell(line.format("<secret $MY_TOKEN>"))
    printed = subprocess.check_output(["sh", "-c", script], env={"MY_TOKEN": secret}, timeout=30)
    assert printed.decode() == shlex.split(line)[1].format(secret) + "\n"
