"""Forked ranks behave as new processes do."""

import json
import signal
import sys

import psutil
import pytest

from anyrank.trainer.runs.stored_run import open_run
from tests.support import INTERRUPTED, ROOT, SMOOTH, TRAIN, assert_agree, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.cold]

# Each job's model reports on its process, and then does what its `fate` says.
WITNESS = """
import atexit, ctypes, json, os, signal, sys, time
import numpy, torch, zoo

SEEN = {"pid": os.getpid(), "server": os.getppid(), "leak": os.environ.get("LEAK")}
SEEN |= {"draws": [numpy.random.rand(), torch.rand(1).item()]}
SEEN |= {"blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, []))}
SEEN |= {"is_forked": "fork_server" in open("/proc/self/cmdline").read()}
UNCLOSED = open("seen.jsonl", "a")
atexit.register(print, "an exit handler ran")

def model(fate, in_channels, num_classes):
    os.environ["LEAK"] = fate
    if fate == "segfault":
        ctypes.string_at(0)
    if fate == "lose_server":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)
    print(json.dumps(SEEN), file=UNCLOSED, flush=fate == "afresh")
    return zoo.Smooth(in_channels, num_classes)
"""


def server_of(process):
    children = psutil.Process(process.popen.pid).children
    return wait_until(lambda: [c for c in children() if "fork_server" in str(c.cmdline())])[0]


@pytest.mark.extended
def test_a_sweeps_jobs_share_a_server_and_nothing_else(spawn, tmp_path, reference):
    (tmp_path / "witness.py").write_text(WITNESS)
    fates = ["model._target_=witness.model", "+model.fate=first,segfault,second,lose_server,third"]
    process = spawn(*TRAIN, "-m", *SMOOTH, *fates, "run_dir=s")
    output = process.finish(1)
    first, second, third = map(json.loads, (tmp_path / "seen.jsonl").read_text().splitlines())
    assert process.popen.pid != first["server"] == second["server"] != third["server"]
    assert (second["leak"], second["blocked"], second["is_forked"]) == (None, [], True)
    assert not set(first["draws"]) & set(second["draws"])
    assert output.count("an exit handler ran") == 3
    runs = {r.config["model"]["fate"]: r for r in map(open_run, (tmp_path / "s").glob("*_*/"))}
    for fate in ("first", "second", "third"):
        assert_agree(runs[fate].path, reference(), world_size=1, tolerance=1e-6)
    assert "SIGSEGV" in runs["segfault"].record["error"]
    assert "memory" not in runs["segfault"].record["error"]
    assert "SIGKILL" in output
    wait_until(lambda: not process.family(), 30)


@pytest.mark.parametrize("received", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
def test_a_signal_that_comes_before_the_fork_is_not_lost(spawn, tmp_path, received):
    process = spawn(*TRAIN, *SMOOTH, "dist.nproc=2", "trainer.max_epochs=100000", "run_dir=run")
    server = server_of(process)
    server.suspend()
    process.popen.send_signal(received)
    if received == signal.SIGUSR1:
        server.resume()
    output = process.finish(INTERRUPTED)
    if received == signal.SIGUSR1:
        assert "Interrupted by SIGUSR1, and saved" in output
    else:
        assert (output, list(tmp_path.iterdir())) == ("", [])
    wait_until(lambda: not process.family(), 30)


@pytest.mark.extended
def test_ranks_start_afresh_where_the_server_has_a_thread(spawn, tmp_path, reference):
    (tmp_path / "witness.py").write_text(WITNESS)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import threading, time\n"
        "threading.Thread(target=time.sleep, args=[999], daemon=True).start()\n"
    )
    paths = ":".join(map(str, [tmp_path / "site", *sys.path, ROOT]))
    job = ["model._target_=witness.model", "+model.fate=afresh", "run_dir=s"]
    spawn(*TRAIN, "-m", *SMOOTH, *job, PYTHONPATH=paths).finish()
    seen = json.loads((tmp_path / "seen.jsonl").read_text())
    assert (seen["is_forked"], seen["blocked"]) == (False, [])
    (folder,) = (tmp_path / "s").glob("*_*/")
    assert_agree(folder, reference(), world_size=1, tolerance=1e-6)
