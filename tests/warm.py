"""Real processes without the imports, which take twenty times as long as a small job.

A server imports the libraries once, and forks a process for each command. Signals, exit statuses,
ranks and sockets are as in a cold start. What libraries read while they are imported is not, and
nor is Python's own end. Where a launcher starts Python, that process hands its command over.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

PRELOADED = (
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "deepspeed"),
    *("deepspeed.runtime.zero.muon.muon_optimizer", "torchvision"),
    *("torch.distributed.run", "torch.utils.flop_counter"),
    "fairscale.nn.model_parallel",
    *("anyrank.trainer.cli", "anyrank.trainer.commands.train", "anyrank.trainer.api"),
    *("anyrank.general_util.dist_utils", "anyrank.trainer.commands.attempt"),
)
ADDRESS = "TEST_WARM_SERVER"
"""The variable that names a running server."""
_MAX_MESSAGE = 2**20
_PASSED_ON = "SIGTERM SIGINT SIGHUP SIGQUIT SIGUSR1 SIGUSR2"


class WarmPopen:
    """What the tests and the launcher use of subprocess.Popen, for a command of Python."""

    def __init__(self, address, command, cwd=None, env=None, stdout=None, pass_fds=(), **more):
        """All that the command starts joins its process `group`, by default a new one."""
        self.args, self.returncode = command, None
        self._keeper = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._keeper.connect(address)
        self._keeper.settimeout(120)
        outputs = [stdout.fileno()] * 2 if stdout else [1, 2]
        request = {
            "words": [str(word) for word in command[1:]],
            "cwd": str(cwd or os.getcwd()),
            "env": dict(os.environ if env is None else env),
            "descriptors": [1, 2, *pass_fds],
            "group": 0,
            **more,
        }
        socket.send_fds(self._keeper, [json.dumps(request).encode()], [*outputs, *pass_fds])
        self.pid = int(self._keeper.recv(32))

    def wait(self, timeout=120):
        if self.returncode is None:
            self._keeper.settimeout(timeout)
            try:
                self.returncode = int(self._keeper.recv(32))
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._keeper.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def hand_over():
    """Have the server run this process's command, and stand in for it towards the launcher."""
    alive, _held_until_death = os.pipe()
    numbers = [getattr(signal, name) for name in _PASSED_ON.split()]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    options = {"pass_fds": [alive], "alive": alive, "parent": os.getppid()}
    process = WarmPopen(os.environ[ADDRESS], sys.orig_argv, **options)

    def pass_on(number, _frame):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)

    for number in numbers:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    if (status := process.wait(None)) < 0:
        with suppress(OSError):  # KILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def start_fork_servers_warm(find_address):
    from anyrank.trainer.launch import fork_server

    def popen(command, **options):
        return WarmPopen(find_address(), command, group=os.getpgid(0), **options)

    fork_server.subprocess = SimpleNamespace(**{**vars(subprocess), "Popen": popen})


def cut_overheads():
    """A third of a tiny run. No test cuts the power, and Hydra gives the same answers each time."""
    from hydra._internal import defaults_list
    from hydra._internal.sources_registry import SourcesRegistry
    from hydra.core.config_store import ConfigStore
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.plugins import Plugins

    os.fsync = lambda _: None
    Plugins.instance()  # It imports the sources' classes anew.
    packaged = SourcesRegistry.instance().resolve("pkg")
    _remember(packaged, "load_config", lambda source, _: source.provider == "hydra")
    _remember(OverridesParser, "parse_rule", lambda _, text, __: "(" not in text)  # No shuffle().
    ConfigStore.__deepcopy__ = lambda store, _: store
    choices = defaults_list._create_interpolation_map

    def choices_if_used(overrides, defaults, self_added):
        if any(default.is_interpolation() for default in defaults):
            return choices(overrides, defaults, self_added)

    defaults_list._create_interpolation_map = choices_if_used


def _remember(owner, name, is_repeatable):
    """Each call of that method gets a copy of the first result for its arguments."""
    method, results = getattr(owner, name), {}

    def remembering(self, *args, **kwargs):
        if not is_repeatable(self, *(key := (*args, *kwargs.values()))):
            return method(self, *args, **kwargs)
        if key not in results:
            results[key] = pickle.dumps(method(self, *args, **kwargs))
        return pickle.loads(results[key])

    setattr(owner, name, remembering)


@contextmanager
def running_server():
    """Yields its address. It ends when this process does, since its input closes."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listening:
            listening.bind(address)
            listening.listen(64)
            server = subprocess.Popen(
                [sys.executable, "-m", __name__, str(listening.fileno())],
                cwd=Path(__file__).parents[1],
                stdin=subprocess.PIPE,
                pass_fds=[listening.fileno()],
            )
        try:
            yield address
        finally:
            server.kill()
            server.wait(30)


def _next_command(listening):
    """Returns only in a forked process that is to run a command."""
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listening, sys.stdin], [], [])[0]:
        with listening.accept()[0] as client:
            if os.fork():
                continue
            # This one stays behind, to tell the client how the command has ended.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            message, descriptors, *_ = socket.recv_fds(client, _MAX_MESSAGE, 16)
            request = json.loads(message)
            if not (pid := os.fork()):
                os.setpgid(0, request["group"])
                client.send(b"%d" % os.getpid())
                return request, descriptors
            for descriptor in descriptors:
                os.close(descriptor)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with suppress(OSError):
                client.send(b"%d" % status)
            os._exit(0)
    os._exit(0)


def _become(request, descriptors, address):
    import numpy
    import torch

    apart = [fcntl.fcntl(own, fcntl.F_DUPFD, 512) for own in descriptors]
    for own in descriptors:
        os.close(own)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for own, wanted in zip(apart, request["descriptors"], strict=True):
        os.dup2(own, wanted)
        os.close(own)
    # The server's own streams remember what kind of file they were opened on.
    lines = {"buffering": 1, "closefd": False}
    sys.stdout = sys.__stdout__ = open(1, "w", **lines)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", errors="backslashreplace", **lines)  # noqa: SIM115
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:1] = ["", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    importlib.invalidate_caches()
    numpy.random.seed()
    torch.default_generator.seed()
    start_fork_servers_warm(lambda: address)
    if "alive" in request:
        # The kernel kills this process group once its stand-in, at the pipe's other end, is gone.
        fcntl.fcntl(request["alive"], fcntl.F_SETOWN, -os.getpgid(0))
        fcntl.fcntl(request["alive"], fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(request["alive"], fcntl.F_SETFL, os.O_ASYNC)
        pid, getppid = os.getpid(), os.getppid
        os.getppid = lambda: request["parent"] if os.getpid() == pid else getppid()


def _run(words):
    """Ends without taking the libraries apart, which takes longer than most commands."""
    try:
        _execute(words)
        status = 0
    except SystemExit as end:
        if not isinstance(status := end.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)


def _execute(words):
    if words[0] == "-u":
        _execute(words[1:])
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, os.path.dirname(os.path.abspath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


def _warm_up():
    """Fill the caches of Hydra's parsers, and those of the files that they read."""
    from anyrank.general_util.user_code import note_sources
    from anyrank.trainer.config.compose import Composer

    composer = Composer()
    overrides = ["model=custom", "model._target_=a.B", "+model.c={d:[1,0.5,'e']}", "optimizer=sgd"]
    composer.resolve(composer.compose([*overrides, "run_dir=/f/g-1", "trainer.plot=false"]))
    note_sources()


if __name__ == "__main__":
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The other check would start CUDA.
    gc.disable()
    with warnings.catch_warnings(action="ignore"):
        for name in PRELOADED:
            importlib.import_module(name)
        assert sys.modules["deepspeed"].ops.__compatible_ops__  # Probed at its first use.
    cut_overheads()
    _warm_up()
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False  # Such as those that unregister torch's operators.
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as listening:
        address = listening.getsockname()
        request, descriptors = _next_command(listening)
    _become(request, descriptors, address)
    _run(request["words"])
