"""Real processes without the imports, which take twenty times as long as a small job.

A server imports the libraries once, and forks a process for each command. Signals, exit statuses,
ranks and sockets are as in a cold start. What libraries read while they are imported is not.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

PRELOADED = (
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "deepspeed"),
    *("deepspeed.runtime.zero.muon.muon_optimizer", "torchvision"),
    *("fairscale.nn.model_parallel", "matplotlib.figure", "matplotlib.backends.backend_agg"),
    *("anyrank.trainer.cli", "anyrank.trainer.commands.train", "anyrank.trainer.api"),
    *("anyrank.general_util.dist_utils", "anyrank.trainer.commands.attempt"),
)
_MAX_MESSAGE = 2**20


class WarmPopen:
    """What the tests and the launcher use of subprocess.Popen, for a command of Python."""

    def __init__(self, address, command, cwd=None, env=None, stdout=None, pass_fds=(), group=0):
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
            "group": group,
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


@contextmanager
def running_server():
    """Yields its address. It ends when this process does, since its input closes."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listening:
            listening.bind(address)
            listening.listen()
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
    import fcntl

    import numpy
    import torch

    from anyrank.trainer.launch import fork_server

    apart = [fcntl.fcntl(own, fcntl.F_DUPFD, 512) for own in descriptors]
    for own in descriptors:
        os.close(own)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for own, wanted in zip(apart, request["descriptors"], strict=True):
        os.dup2(own, wanted)
        os.close(own)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:1] = ["", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    importlib.invalidate_caches()
    numpy.random.seed()
    torch.default_generator.seed()

    def popen(command, **options):
        return WarmPopen(address, command, group=os.getpgid(0), **options)

    warm = SimpleNamespace(**{**vars(subprocess), "Popen": popen})
    fork_server.subprocess = warm


def _run(words):
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, os.path.dirname(os.path.abspath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The other check would start CUDA.
    with warnings.catch_warnings(action="ignore"):
        for name in PRELOADED:
            importlib.import_module(name)
        assert sys.modules["deepspeed"].ops.__compatible_ops__  # Probed at its first use.
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as listening:
        address = listening.getsockname()
        request, descriptors = _next_command(listening)
    _become(request, descriptors, address)
    _run(request["words"])
