"""Snapshots of the user's code."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anyrank.general_util.errors import UserError
from anyrank.general_util.user_code import is_users_module
from anyrank.trainer.config.job import Job
from anyrank.trainer.runs import code, resuming
from anyrank.trainer.runs.project import MAX_FILES
from anyrank.trainer.runs.stored_run import open_run
from tests.support import ROOT, SMOOTH, config_of, run_command


def write(folder, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def job_in(project, *overrides, paths=(), run="runs/one"):
    config = config_of(f"run_dir={project / run}", *overrides)
    return Job("train", config, working_dir=str(project), import_paths=[*map(str, paths)])


def copied(snapshot):
    files = (path for path in snapshot.path.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(snapshot.path)) for path in files}


def test_source_is_kept_but_no_data_environment_output_or_unread_config(tmp_path):
    kept = ["net.py", "data/reader.py", "pkg/__init__.py", "pkg/deep/a.py"]
    others = ["data/table.csv", "secret.json", ".env", ".git/hook.py", "outputs/old/a.py"]
    others += ["env/pyvenv.cfg", "env/bin/a.py", "runs/old/run.json", "runs/old/config.yaml"]
    others += ["conf/model/unused.yaml", "secrets.yaml", "credentials.toml"]
    others += [*(f"images/{n}.png" for n in range(101)), "images/labels.yaml"]
    write(tmp_path, kept + others)
    (tmp_path / "pkg/loop").symlink_to(tmp_path)
    site_packages = Path(pytest.__file__).parents[1]
    assert copied(code.take_snapshot(job_in(tmp_path, paths=[site_packages, ROOT]))) == set(kept)


def test_of_a_checkout_only_the_models_are_kept(tmp_path):
    names = copied(code.take_snapshot(job_in(ROOT, run=tmp_path)))
    assert "models/net.py" in names
    assert not [name for name in names if name.startswith(("trainer/", "anyrank/", "tests/"))]


def test_the_checksum_follows_the_python_source_alone(tmp_path):
    def checksum(project, run):
        return code.take_snapshot(job_in(project, run=run)).sha256

    project = tmp_path / "project"
    write(project, {"net.py": "act = 'relu'", "conf/a.yaml": "a: 1"})
    first = checksum(project, "runs/1")
    write(project, {"conf/a.yaml": "a: 2", "conf/b.yaml": "", "notes.txt": ""})
    moved = project.rename(tmp_path / "moved")
    assert checksum(moved, "runs/2") == first
    write(moved, {"net.py": "act = 'tanh'"})
    assert checksum(moved, "runs/3") != first


def test_a_huge_folder_gives_only_the_code_that_can_matter(tmp_path):
    write(tmp_path, ["net.py", "named/a.py", "pkg/__init__.py"])
    write(tmp_path, [f"other/{n // 500}/m{n}.py" for n in range(MAX_FILES + 1)])
    job = job_in(tmp_path, "model=custom", "model._target_=named.a.Net")
    assert copied(code.take_snapshot(job)) == {"net.py", "named/a.py"}
    write(tmp_path, {"named/a.py": "import pkg"})
    assert copied(code.take_snapshot(job)) == {"net.py", "named/a.py", "pkg/__init__.py"}


def test_a_file_that_is_added_to_the_built_in_models_is_the_users(tmp_path, monkeypatch):
    def is_users(name):
        return is_users_module(f"anyrank.models.{name}", ROOT / f"models/{name}.py")

    monkeypatch.chdir(tmp_path)
    shipped = {path.stem for path in (ROOT / "models").glob("[!_]*.py")}
    assert is_users("layers") and not any(map(is_users, shipped))
    assert is_users("mine") and not is_users("net") and not is_users_module("pytest")
    monkeypatch.chdir(ROOT)
    assert is_users("net") and not is_users_module(code.__name__)


IMPORTER = """
import importlib.resources, sys
from anyrank.trainer.config.job import Job
from anyrank.trainer.runs import code
code.import_code_of(Job.from_json(sys.argv[1]))
import pkg.edited, pkg.removed, library
print(pkg.edited.x, pkg.removed.x, library.x, pkg.edited.__file__)
print(importlib.resources.files("pkg").joinpath("words.txt").read_text())
"""


def test_modules_come_from_the_snapshot_and_their_data_from_its_place(tmp_path):
    project, library = tmp_path / "project", tmp_path / "library"
    modules = ["project/src/pkg/edited.py", "project/src/pkg/removed.py", "library/library.py"]
    write(tmp_path, dict.fromkeys(modules, "x = 'old'"))
    write(project, {"src/pkg/__init__.py": "", "src/pkg/words.txt": "hello"})
    job = job_in(project, paths=[project / "src", library])
    job = code.with_snapshot(job, snapshot := code.take_snapshot(job))
    write(tmp_path, dict.fromkeys(modules, "x = 'new'"))
    (tmp_path / modules[1]).unlink()
    command = [sys.executable, "-c", IMPORTER, job.to_json()]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60)
    assert output.split() == ["old", "old", "old", str(tmp_path / modules[0]), "hello"]

    fork = Job("train", {**job.config, "run_dir": str(tmp_path / "fork")}, snapshot=job.snapshot)
    kept = code.take_snapshot(fork)
    assert (kept.path.parent, kept.sha256) == (fork.folder, snapshot.sha256) and kept.is_intact()
    write(snapshot.path, {"src/pkg/edited.py": "x = 'damaged'"})
    with pytest.raises(UserError, match="changed or damaged"):
        code.import_code_of(job)


def test_resuming_warns_only_of_code_that_has_changed(train, tmp_path, monkeypatch, capsys):
    def go_on(folder, steps):
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.syspath_prepend(project)
            length = f"trainer.max_steps={steps}"
            if steps == 1:
                train(*SMOOTH, "imports=[net]", f"run_dir={tmp_path / 'run'}", length)
            else:
                assert run_command("resume", tmp_path / "run", length) == 0
            del sys.modules["net"]
        return open_run(tmp_path / "run"), capsys.readouterr().out

    project = tmp_path / "project"
    write(tmp_path, {"project/net.py": "a = 1", "elsewhere/unrelated.py": ""})
    go_on(project, 1)
    run, output = go_on(tmp_path / "elsewhere", 2)
    assert "code has changed" not in output
    write(project, {"net.py": "a = 2"})
    assert resuming.changed_modules(run, job_in(project)) == ["net.py"]
    run, output = go_on(project, 3)
    assert "warning: the code has changed since this run was trained: net.py." in output
    first, second, third = (attempt["code_sha256"] for attempt in run.record["attempts"])
    assert first == second != third
    texts = [(run.snapshot(step).path / "net.py").read_text() for step in (2, 3, None)]
    assert texts == ["a = 1", "a = 2", "a = 2"]


def test_a_run_from_before_snapshots_says_that_it_has_none(tmp_path):
    run = open_run(shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run"))
    assert resuming.changed_modules(run, job_in(tmp_path)) == []
    with pytest.raises(UserError, match="no snapshot"):
        code.with_code_of(run, job_in(tmp_path))
