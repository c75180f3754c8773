"""A closed terminal, a broken pipe, and a disk without room."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from accidents import CONFIG

from anyrank.general_util.distributed.failure import Failure
from anyrank.general_util.errors import RunError
from anyrank.general_util.logger import get_child_logger, logging_to
from anyrank.trainer.runs.checkpoint import saved_steps
from anyrank.trainer.runs.stored_run import open_run
from tests.support import INTERRUPTED, ROOT, TRAIN, assert_identical, wait_until

# The tests may themselves run under nohup.
WITH_HUP = ["env", "--default-signal=HUP"]
IN_A_TERMINAL = """
import os, pathlib, pty, select, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])
while not any(pathlib.Path().glob("run/checkpoints/step-*")):
    if select.select([terminal], [], [], 0.05)[0]:
        os.write(1, os.read(terminal, 4096))
os.close(terminal)
pathlib.Path("gate").touch()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


@pytest.mark.slow
def test_closing_the_terminal_saves_the_run(spawn, tmp_path):
    command = [*TRAIN, *CONFIG, "run_dir=run", "trainer.max_epochs=100000"]
    spawn(*WITH_HUP, sys.executable, "-c", IN_A_TERMINAL, *command, GATE="gate").finish(INTERRUPTED)
    run = open_run(tmp_path / "run")
    assert run.status == "interrupted"
    assert saved_steps(run.path)[-1] == run.record["step"]
    assert "Interrupted by SIGHUP" in (run.path / "train.log").read_text()


@pytest.mark.slow
def test_under_nohup_neither_a_hangup_nor_a_broken_pipe_matters(spawn, tmp_path, reference):
    script = 'set -o pipefail; nohup "$@" 2>&1 | (head -1; exec <&-; touch closed)'
    process = spawn(*WITH_HUP, "bash", "-c", script, "-", *TRAIN, *CONFIG, "run_dir=run", GATE="go")
    wait_until(lambda: saved_steps(tmp_path / "run") and (tmp_path / "closed").exists(), 200)
    (rank,) = [member for member in process.family() if member.name().startswith("python")]
    rank.send_signal(signal.SIGHUP)
    (tmp_path / "go").touch()
    process.finish(0)
    assert_identical(tmp_path / "run", reference(*CONFIG))


@pytest.mark.parametrize(("redirect", "status"), [("| true", 3), (">&-", 3), (">/dev/full", 1)])
def test_only_a_lost_reader_is_passed_over(redirect, status):
    program = (
        "from anyrank.general_util.logger import tolerating_closed_output\n"
        "with tolerating_closed_output():\n"
        "    print('x' * 2**20); print('the rest')\n"
        "raise SystemExit(3)"
    )
    command = [
        "bash",
        "-c",
        f'set -o pipefail; "$@" {redirect}',
        "-",
        sys.executable,
        "-c",
        program,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=60)
    assert result.returncode in ((1, 120) if status == 1 else (status,))
    assert bool(result.stderr) == (status == 1)


@pytest.mark.slow
@pytest.mark.extended
def test_a_file_size_limit_is_named(spawn, tmp_path):
    command = [*TRAIN, *CONFIG, "run_dir=run", "trainer.log_every=1", "trainer.max_epochs=100"]
    # A pipe has no size, so the output itself stays clear of the limit.
    script = 'set -o pipefail; (ulimit -f 8; exec "$@" 2>&1) | cat'
    output = spawn("bash", "-c", script, "-", *command).finish(1)
    assert "Files are limited to 8,192 bytes here" in output
    assert "Traceback" not in output
    assert open_run(tmp_path / "run").status == "failed"


def test_a_full_disk_and_a_quota_are_named_whoever_reports_them(capsys):
    def message(error, cause=None):
        error.__cause__ = cause
        return Failure.of(error, 0, 1).message

    with pytest.raises(OSError) as full:
        Path("/dev/full").write_text("text")
    assert message(full.value).startswith(
        "cannot write a file: No space left on device.\nMake room"
    )
    quota = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), "run/run.json")
    assert message(quota).startswith("cannot write run/run.json: Disk quota exceeded.\nRemove")
    assert message(RunError("cannot save.\nTry again."), quota).startswith("cannot save.\nRemove")
    assert "Make room" in message(Exception("I/O error: No space left on device (os error 28)"))
    assert message(OSError(errno.ENOENT, "gone")).startswith("FileNotFoundError")

    with logging_to(Path("/dev/full")):
        get_child_logger("test").info("still shown")
    assert capsys.readouterr() == ("still shown\n", "")


@pytest.mark.extended
def test_a_forked_process_leaves_its_parents_garbage_alone(spawn):
    script = """
import gc, os
import anyrank.general_util.dist_utils

class Group:
    def __del__(self):
        print("freed by the", "parent" if os.getpid() == parent else "child", flush=True)

gc.disable()
parent, group = os.getpid(), Group()
group.cycle = group
del group
if not os.fork():
    gc.collect()
    os._exit(0)
os.wait()
gc.collect()
"""
    assert spawn(sys.executable, "-c", script).finish().strip() == "freed by the parent"
