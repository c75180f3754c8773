import subprocess
from pathlib import Path

from tests.support import SMOOTH


def test_the_uncommitted_diff_applies_whatever_its_bytes(train, tmp_path, monkeypatch):
    def git(line):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        subprocess.run(["git", *identity, *line.split()], check=True, timeout=30)

    monkeypatch.chdir(tmp_path)
    changed = {"latin.py": "caf\xe9\r\n".encode("latin-1"), "table.h": bytes(range(256))}
    for name in changed:
        Path(name).write_text("before\n")
    for line in ("init -q", "config diff.noprefix true", "add .", "commit -qm test"):
        git(line)
    for name, content in changed.items():
        Path(name).write_bytes(content)
    run = train(*SMOOTH)
    git("checkout -q .")
    git(f"apply {run.path / 'uncommitted-1.diff'}")
    assert {name: Path(name).read_bytes() for name in changed} == changed
