import sys

import pytest

from anyrank.trainer import cli


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into the working directory, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        sys.path_importer_cache.pop(str(tmp_path), None)

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def command(project, capsys):
    """What `anyrank WORDS` prints, run in this process."""

    def run(*words):
        capsys.readouterr()
        assert cli._dispatch([str(word) for word in words]) == 0
        return capsys.readouterr().out

    return run
