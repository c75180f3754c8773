"""An installed anyrank, in a user's own folder."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from anyrank.trainer.runs.stored_run import open_run
from tests.support import ROOT, snapshot, wait_until

pytestmark = pytest.mark.slow

PACKAGED = "anyrank conf data general_util models trainer pyproject.toml requirements.txt README.md"
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
FIRST = "anyrank train --config-dir conf experiment=first"


def run(*command, cwd=None):
    subprocess.run([str(word) for word in command], cwd=cwd, check=True, timeout=200)


def copy_of_project(folder):
    for name in PACKAGED.split():
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def install(source, folder):
    """Into a new environment that borrows this one's dependencies. Returns its variables."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(folder / "bin/python", *PIP[1:], "install", "--ignore-installed", *OFFLINE, source)
    assert (site / "anyrank/conf/optimizer/preset").is_dir()
    assert not (site / "models").exists()
    return ["env", "-u", "PYTHONPATH", f"PATH={folder / 'bin'}:/usr/bin:/bin"]


@pytest.mark.extended  # The wheel's test installs the package too.
def test_from_a_git_url(spawn, tmp_path, tmp_path_factory):
    source = copy_of_project(tmp_path_factory.mktemp("source"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        run(*git, *command, cwd=source)
    installed = install(f"git+file://{source}", tmp_path_factory.mktemp("venv"))
    # The user's folder is a repository too, with a change that the run must record.
    (tmp_path / "notes.py").write_text("before = 1\n")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        run(*git, *command, cwd=tmp_path)
    (tmp_path / "notes.py").write_text("after = 1\n")
    spawn(*installed, "anyrank", "init", ".").finish()
    spawn(*installed, *FIRST.split(), "run_dir=run").finish()
    (attempt,) = open_run(tmp_path / "run").record["attempts"]
    assert (
        attempt["git_commit"]
        == subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()
    )
    assert "+after" in (tmp_path / "run" / attempt["git_diff"]).read_text()
    assert attempt["command"].endswith(f"{FIRST} run_dir=run")


def test_a_new_project_from_a_wheel_with_a_kill_half_way(spawn, tmp_path, tmp_path_factory):
    source = copy_of_project(tmp_path_factory.mktemp("source"))
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    installed = install(next(source.glob("dist/*.whl")), tmp_path_factory.mktemp("venv"))

    def shell(script):
        return spawn(*installed, "bash", "-ec", script)

    def finished():
        runs = [open_run(path.parent) for path in tmp_path.glob("outputs/rates/*/run.json")]
        return {run.path: snapshot(run.path) for run in runs if run.status == "finished"}

    assert FIRST in shell("anyrank init .").finish()
    commands = re.search(r"```sh\n(.*?)```", (tmp_path / "README.md").read_text(), re.S)[1]
    first, sweep, report, keys, _ = commands.splitlines()
    assert first.startswith(FIRST)
    assert "Finished at" in shell(first).finish()
    assert shell(keys).finish().startswith("trainer.patience")

    process = shell(sweep)
    wait_until(lambda: len(list(tmp_path.glob("outputs/rates/*/run.json"))) == 3, 200, pause=0.01)
    process.kill()
    early = finished()
    assert len(early) == 2
    shell(sweep).finish()
    four = finished()
    assert len(four) == 4
    assert four.items() >= early.items()
    output = shell(sweep.replace("0.02,0.002 seed=0,1", "0.02 seed=3,0")).finish()
    assert output.count("Finished at") == 1
    assert len(finished()) == 5
    assert finished().items() >= four.items()

    shell(report).finish()
    assert "optimizer.lr" in (tmp_path / "outputs/rates/report.html").read_text()
    folder = next(iter(four))
    output = shell(f"anyrank evaluate {folder} dist.nproc=2").finish()
    assert json.loads(output.splitlines()[-1]) == pytest.approx(open_run(folder).metrics)
