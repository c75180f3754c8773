import gc
import itertools
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from hypothesis import settings

import anyrank
from tests import standin
from tests.cluster import can_start, running_cluster
from tests.projects import project  # noqa: F401 (a fixture)
from tests.support import EXAMPLES, SMOOTH, USER_CODE, Process, free_port, wait_until
from tests.warm import ADDRESS, cut_overheads, running_server, start_fork_servers_warm

sys.path[:0] = [str(USER_CODE), str(EXAMPLES)]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# The tests may themselves run inside somebody's job.
for name in list(os.environ):
    if name.startswith(("SLURM_", "OMPI_", "PET_", "MASTER_", "ANYRANK_")):
        del os.environ[name]
_state = tempfile.TemporaryDirectory()  # In place of the home folder, for trust and the cache.
os.environ["XDG_STATE_HOME"] = os.environ["XDG_CACHE_HOME"] = _state.name
if sys.platform == "linux":
    # gloo's thread spins on a lock that the thread it has preempted holds. This halves its latency.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
_LAUNCHERS = ("srun", "sbatch", "salloc", "mpirun", "torchrun", "deepspeed")
_servers = ExitStack()


def _can_be_warm():
    """A real driver may not survive the warm server's fork. TEST_COLD=1 does without the server."""
    if os.environ.get("TEST_COLD"):
        return False
    return sys.platform == "linux" and (standin.IS_ACTIVE or not torch.cuda.is_available())


@cache
def _warm_server():
    return os.environ.get(ADDRESS) or _servers.enter_context(running_server())


def pytest_configure(config):
    config.add_cleanup(_servers.close)
    cut_overheads()
    if _can_be_warm():
        start_fork_servers_warm(_warm_server)
        if config.getoption("numprocesses", None):  # The workers share one.
            os.environ[ADDRESS] = _warm_server()


def pytest_collection_modifyitems(items):
    gpus = 2 if standin.IS_ACTIVE else torch.cuda.device_count()
    lacking = {"gpu": gpus < 1, "two_gpus": gpus < 2, "real_gpu": standin.IS_ACTIVE}
    for item in items:
        for marker in (name for name in lacking if lacking[name] and item.get_closest_marker(name)):
            item.add_marker(pytest.mark.skip(reason=f"needs other GPUs ({marker})"))
    gc.freeze()  # The collector need not walk through the libraries after each job.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and "CI" in os.environ and "GPU" not in (reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"CI installs all but a GPU, yet: {reason}"
    return report


@pytest.fixture
def train(tmp_path):
    """Train in this process, in a new folder unless the overrides name one."""
    numbers = itertools.count()
    return lambda *overrides, **options: anyrank.train(
        [f"run_dir={tmp_path / f'run{next(numbers)}'}", *map(str, overrides)], **options
    )


@pytest.fixture
def spawn(tmp_path, request):
    """Start a command in the test's folder. Whatever is left of it is ended afterwards.

    Python, also under a launcher, is forked from a warm server unless the test is marked `cold`.
    """
    started = []
    is_cold = request.node.get_closest_marker("cold") or not _can_be_warm()

    def start(*command, cwd=tmp_path, **env):
        if request.node.get_closest_marker("two_gpus"):
            env["STANDIN_GPUS"] = 2
        is_known = command[0] == sys.executable or os.path.basename(command[0]) in _LAUNCHERS
        warm = _warm_server() if is_known and not is_cold else None
        hands_over = warm and not standin.IS_ACTIVE  # That has a sitecustomize of its own.
        started.append(Process(command, cwd, env, warm, hands_over))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def on_ranks(spawn, tmp_path):
    """Run named lists of overrides in turn, in one launch. Returns each one's error, or None."""

    def run(ranks, jobs, **env):
        (tmp_path / "jobs.json").write_text(json.dumps(jobs))
        # What torchrun sets.
        env |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        script = USER_CODE / "run_jobs.py"
        started = [
            spawn(sys.executable, script, RANK=rank, LOCAL_RANK=rank, **env)
            for rank in range(ranks)
        ]
        wait_until(lambda: {p.popen.poll() for p in started} - {None}, seconds=380)
        for process in sorted(started, key=lambda process: not process.popen.poll()):
            process.finish(seconds=60)
        return json.loads((tmp_path / "errors.json").read_text())

    return run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The single-process run of some overrides, by default SMOOTH's, made once."""
    folders = {}

    def folder_of(*overrides):
        if overrides not in folders:
            folder = tmp_path_factory.mktemp("reference")
            folders[overrides] = anyrank.train([*(overrides or SMOOTH), f"run_dir={folder}"]).path
        return folders[overrides]

    return folder_of


@pytest.fixture(scope="session")
def running_slurm():
    if not can_start():
        pytest.skip("needs SLURM and munge installed")
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_slurm):
    yield running_slurm
    running_slurm.clear()
