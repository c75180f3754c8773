"""A run keeps the user's code and the configs that it read, and nothing else of theirs."""

import errno
import subprocess
from pathlib import Path

import pytest

from anyrank.general_util.distributed.failure import Failure
from anyrank.trainer.runs.stored_run import open_run
from tests.projects import NET
from tests.support import run_command

PRIVATE = "made-up-" + "77e1" * 4


def git(*lines):
    for line in lines:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        subprocess.run(["git", *identity, *line.split()], check=True, timeout=30)


def test_the_snapshot_and_the_diff_hold_only_code_and_the_configs_that_were_read(project):
    tracked = [".env", "settings.toml", "conf/experiment/other.yaml"]
    ignored = ["secrets.yaml", "local_settings.py", "private/keys.py"]
    used = "conf/experiment/mine.yaml"
    project.write(dict.fromkeys(tracked, "") | {used: "# @package _global_\nseed: 1\n"})
    project.write({".gitignore": "secrets.yaml\nlocal_settings.py\nprivate/\nparts.py\n"})
    git("init -q", "add .", "commit -qm test")
    project.write(dict.fromkeys(tracked + ignored, f"# {PRIVATE}\n"))
    project.write({used: "# @package _global_\nseed: 2\n", "plots.py": "edited = 1\n"})
    run = project.train("experiment=mine", config_dir="conf").path
    assert run_command("resume", run, "trainer.max_epochs=2") == 0
    files = [path for path in run.rglob("*") if path.is_file()]
    assert [path for path in files if PRIVATE.encode() in path.read_bytes()] == []
    kept = open_run(run).snapshot(step=1).path
    names = {str(path.relative_to(kept)) for path in kept.rglob("[!.]*") if path.is_file()}
    assert {name for name in names if not name.startswith(".paths")} == {
        "net.py",
        "parts.py",
        "rows.py",
        "plots.py",
        used,
    }
    changes = (run / "uncommitted-1.diff").read_text()
    assert "+seed: 2" in changes and "+edited = 1" in changes


def test_a_config_that_holds_a_secret_is_not_kept_although_it_was_read(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", PRIVATE)
    project.write({"net.py": NET.replace("make()", "make(token)")})
    for name, value in (("written", PRIVATE), ("named", "${oc.env:MY_TOKEN}")):
        config = f"conf/experiment/{name}.yaml"
        project.write({config: f"# @package _global_\nmodel:\n  token: {value}\n"})
        run = project.train(f"experiment={name}", name=name, config_dir="conf").path
        assert any(run.glob(f"code-*/{config}")) == (name == "named")


def test_a_snapshot_without_room_names_the_run_folder(project, monkeypatch):
    def write_bytes(_path, _content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(OSError) as error:
        project.train()
    assert f"cannot write {Path('run').absolute()}/code-" in Failure.of(error.value, 0, 1).message
