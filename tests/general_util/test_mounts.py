import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.run_folder import LOCK, claim

HOLDER = (
    "import fcntl, sys; file = open(sys.argv[1], 'a'); fcntl.lockf(file, fcntl.LOCK_EX); "
    "print(flush=True); sys.stdin.read()"
)


def test_only_on_a_network_file_system_is_a_lock_waited_out(tmp_path, monkeypatch, capsys):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path.parent), fstype="autofs")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / LOCK], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match="another run"), claim(tmp_path, patience_s=0):
            pass
        mounts.append(SimpleNamespace(mountpoint=str(tmp_path.parent), fstype="nfs4"))
        threading.Timer(2, holder.kill).start()
        with claim(tmp_path, patience_s=0):
            assert holder.wait(30) != 0
    assert "Waiting 120 s" in capsys.readouterr().out
