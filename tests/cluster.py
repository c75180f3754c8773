"""A real SLURM of two nodes on loopback, with two pretend GPUs each and no accounting."""

import getpass
import os
import random
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support import wait_until

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
NODES = ("127.0.0.1", "127.0.0.2")


def can_start():
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    return all(shutil.which(name, path=SEARCH_PATH) for name in programs)


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}

    def ask(self, *command, check=True):
        variables = {**os.environ, **self.env}
        options = {"capture_output": True, "text": True, "timeout": 30, "check": check}
        return subprocess.run(command, env=variables, **options).stdout.strip()

    def state(self, job_id):
        return self.ask("squeue", "-h", "--states=all", "-j", job_id, "-o", "%T")

    def hurry(self, job_id):
        """SLURM holds a requeued job back for a while."""
        wait_until(lambda: self.state(job_id) == "PENDING", pause=0.2)
        self.ask("scontrol", "update", f"JobId={job_id}", "StartTime=now", check=False)

    def wait_for_end(self, job_id):
        busy = ("PENDING", "RUNNING", "COMPLETING")
        wait_until(lambda: self.state(job_id) not in busy, 200, pause=0.3)
        return self.state(job_id)

    def clear(self):
        self.ask("scancel", "--user", getpass.getuser())
        wait_until(lambda: not self.ask("squeue", "-h"), pause=0.2)


def _free_ports(count):
    """Below the range of outgoing connections, which could take one before its daemon starts."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10_000, 20_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def _write_config(folder):
    controller, *ports = _free_ports(3)
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": controller,
        "SlurmUser": getpass.getuser(),
        "SlurmdUser": getpass.getuser(),
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "MailProg": "/bin/true",
        "KillWait": 15,
        "GresTypes": "gpu",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node, port in zip(NODES, ports, strict=True):
        (folder / node).mkdir()
        lines.append(f"NodeName={node} NodeAddr=127.0.0.1 Port={port} CPUs=8 Gres=gpu:2")
    lines.append("PartitionName=main Nodes=ALL Default=YES PriorityTier=1")
    lines.append("PartitionName=urgent Nodes=ALL PriorityTier=2")
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    for number, device in enumerate(("/dev/null", "/dev/zero")):
        (folder / f"gpu{number}").symlink_to(device)  # SLURM wants character devices.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))


@contextmanager
def running_cluster():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write_config(folder)
        cluster = Cluster(folder)
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            variables = {**os.environ, **cluster.env, "PATH": SEARCH_PATH}
            daemon = subprocess.Popen(command, env=variables, stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D", "-c")
        for node in NODES:
            start("slurmd", "-D", "-c", "-N", node)
        idle = ("sinfo", "-h", "-N", "-p", "main", "-o", "%T")
        wait_until(lambda: cluster.ask(*idle, check=False).split() == ["idle"] * 2, pause=0.2)
        yield cluster
