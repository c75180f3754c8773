"""A process's place among the ranks, as read from its launcher's environment variables."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from urllib.parse import urlsplit

from ..errors import UserError

Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
INHERITED = "ANYRANK_TOPOLOGY"
_TAKEN = "ANYRANK_RANK_TAKEN"
MAX_RANKS = 100_000
# SLURM numbers its own steps (batch, extern, interactive) from the top of the 32-bit range.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
MAX_HOSTS = 100_000
_ITEM = re.compile(r"(?:[^\[\],\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+")


@dataclass(frozen=True)
class Topology:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str = LOOPBACK
    master_port: int | None = None
    """None where nobody fixed a port: the ranks then derive one from `job_key`."""
    job_key: str = ""
    """The same on all ranks of a job, and different between jobs."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size <= MAX_RANKS:
            raise UserError(
                f"this process is rank {self.rank} of {self.world_size}, which cannot be.\n"
                f"Ranks count from 0, and a job has at most {MAX_RANKS:,}."
            )

    @property
    def is_loopback(self) -> bool:
        return self.master_addr in ("localhost", "::1") or self.master_addr.startswith("127.")

    @property
    def has_own_terminal(self) -> bool:
        """Whether this is the one process that prints errors where its output goes."""
        output_is_merged = self.launcher in ("slurm", "mpirun", "submitit_local")
        return (self.rank if output_is_merged else self.local_rank) == 0

    def fanned_out(self, count: int) -> list["Topology"]:
        """The ranks that this process starts, when every process of the job starts `count`."""
        return [
            replace(
                self,
                launcher="anyrank" if self.launcher == "none" else self.launcher,
                rank=self.rank * count + index,
                world_size=self.world_size * count,
                local_rank=self.local_rank * count + index,
                local_world_size=self.local_world_size * count,
            )
            for index in range(count)
        ]

    def as_environment(self) -> dict[str, str]:
        """Hands this place to a process that anyrank starts."""
        return {INHERITED: json.dumps(asdict(self)), **self.standard_variables()}

    def standard_variables(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "MASTER_ADDR": self.master_addr,
        }


@dataclass(frozen=True)
class Mesh:
    """One rank's place among data × pipeline × tensor ranks. Tensor peers are neighbours."""

    rank: int = 0
    data: int = 1
    pipeline: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, rank: int, world_size: int, *, tensor: int = 1, pipeline: int = 1) -> "Mesh":
        replica = tensor * pipeline
        if world_size % replica:
            sizes = {"dist.tensor_parallel": tensor, "dist.pipeline_parallel": pipeline}
            asked = " × ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
            raise UserError(
                f"{asked} does not divide the {world_size} rank{'s' * (world_size > 1)} of this "
                f"job.\nStart a multiple of {replica} ranks (such as dist.nproc={replica}), "
                f"or use sizes that divide {world_size}."
            )
        return cls(rank, world_size // replica, pipeline, tensor)

    @property
    def data_rank(self) -> int:
        return self.rank // (self.tensor * self.pipeline)

    @property
    def pipeline_rank(self) -> int:
        return self.rank // self.tensor % self.pipeline

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline_rank == self.pipeline - 1

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor


def _in_slurm_step(env: Environment) -> bool:
    """Whether srun started this process as a task. A shell from `srun --pty` is not one."""
    return (
        "SLURM_STEP_NUM_TASKS" in env
        and "SLURM_PROCID" in env
        and "SLURM_PTY_PORT" not in env
        and 0 <= _integer(env, "SLURM_STEP_ID", 0) < _FIRST_SPECIAL_STEP
    )


def marked_as_taken(env: Environment) -> dict[str, str | None]:
    """Changes that keep a process started by the user's code from taking this rank's place."""
    names = ("RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_STEP_ID")
    return {INHERITED: None, _TAKEN: json.dumps([env.get(name) for name in names])}


def detect_launcher(env: Environment) -> str:
    """The innermost launcher: under `srun torchrun`, all workers share one SLURM_PROCID."""
    if INHERITED in env:
        return json.loads(env[INHERITED])["launcher"]
    if env.get(_TAKEN) == marked_as_taken(env)[_TAKEN]:
        return "none"
    has_rank = "RANK" in env and "WORLD_SIZE" in env
    if has_rank and "LOCAL_RANK" in env:
        if "TORCHELASTIC_RUN_ID" in env:
            return "torchrun"
        return "deepspeed" if "LOCAL_SIZE" in env and "CROSS_SIZE" in env else "environment"
    if "OMPI_COMM_WORLD_RANK" in env:
        return "mpirun"
    if "SUBMITIT_LOCAL_JOB_ID" in env:
        return "submitit_local"
    if _in_slurm_step(env):
        return "slurm"
    return "pods" if has_rank or "PET_NODE_RANK" in env else "none"


def read_topology(
    env: Environment,
    *,
    nnodes: int | None = None,
    node_rank: int | None = None,
    init_method: str | None = None,
    launcher_pid: int | None = None,
) -> Topology:
    """This process's place among those that its launcher, or the user, started."""
    if INHERITED in env:
        return Topology(**json.loads(env[INHERITED]))
    launcher = detect_launcher(env)
    rank, world_size, local_rank, local_size = _ranks(launcher, env, nnodes, node_rank)
    address, port = parse_init_method(init_method)
    address = address or env.get("MASTER_ADDR") or env.get("PET_MASTER_ADDR")
    port = port or _integer(env, "MASTER_PORT", _integer(env, "PET_MASTER_PORT", 0)) or None
    key = f"{launcher}:{port}:{_job_identity(launcher, env)}"
    one_node = local_size == world_size
    if launcher == "torchrun" and not init_method:
        port = None  # The agent's own store holds that port.
    elif launcher == "deepspeed" and one_node and launcher_pid and not init_method:
        key, port = f"{key}:{launcher_pid}", None  # Every deepspeed command defaults to one port.
    elif launcher == "none" and world_size == 1 and not init_method:
        address, port = LOOPBACK, None
    if not address:
        address = LOOPBACK if one_node else _first_slurm_host(launcher, env)
    if port is not None and not 0 < port < 65536:
        raise UserError(f"MASTER_PORT={port} is not a port.\nUse a number from 1 to 65535.")
    return Topology(launcher, rank, world_size, local_rank, local_size, address, port, key)


def place_only(env: Environment) -> Topology:
    """For where only the ranks matter, so that a missing master address is no error."""
    return read_topology({"MASTER_ADDR": "unknown", **env})


def parse_init_method(init_method: str | None) -> tuple[str | None, int | None]:
    if init_method in (None, "env://"):
        return None, None
    try:
        url = urlsplit(str(init_method))
        if url.scheme == "tcp" and url.hostname and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise UserError(
        f"dist.init_method={init_method} is not an address.\n"
        "Use tcp://HOST:PORT, naming the first node, or env:// for MASTER_ADDR and MASTER_PORT."
    )


def _ranks(
    launcher: str, env: Environment, nnodes: int | None, node_rank: int | None
) -> tuple[int, int, int, int]:
    """Rank, world size, local rank and local world size."""

    def read(*names: str) -> list[int]:
        return [_integer(env, name) for name in names]

    if launcher in ("torchrun", "deepspeed", "environment"):
        rank, size, local = read("RANK", "WORLD_SIZE", "LOCAL_RANK")
        local_size = _integer(env, "LOCAL_WORLD_SIZE", _integer(env, "LOCAL_SIZE", local + 1))
    elif launcher == "mpirun":
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        rank, size, local, local_size = read(*(f"OMPI_COMM_WORLD_{name}" for name in names))
    elif launcher == "submitit_local":
        rank, size = read("SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS")
        local, local_size = rank, size
    elif launcher == "slurm":
        rank, size, local = read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        counts = expand_task_counts(env.get("SLURM_STEP_TASKS_PER_NODE", str(size)))
        local_size = counts[min(_integer(env, "SLURM_NODEID", 0), len(counts) - 1)]
    elif launcher == "pods":
        # Newer Kubeflow counts processes in WORLD_SIZE, and pods in PET_NNODES.
        rank = _integer(env, "PET_NODE_RANK" if "PET_NODE_RANK" in env else "RANK")
        size = _integer(env, "PET_NNODES" if "PET_NNODES" in env else "WORLD_SIZE")
        local, local_size = 0, 1
    else:
        rank, size, local, local_size = node_rank or 0, nnodes or 1, 0, 1
        if size > 1 and node_rank is None:
            raise UserError(
                f"dist.nnodes={size}, but nothing says which node this is.\nGive each node its "
                "dist.node_rank, from 0, and all the same dist.init_method=tcp://FIRST_NODE:PORT."
            )
    return rank, size, local, local_size


def _job_identity(launcher: str, env: Environment) -> str:
    names = {
        "torchrun": ("TORCHELASTIC_RUN_ID", "MASTER_ADDR"),
        "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
        "mpirun": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
        "submitit_local": ("SUBMITIT_LOCAL_JOB_ID",),
    }
    return ":".join(env.get(name, "") for name in names.get(launcher, ()))


def _first_slurm_host(launcher: str, env: Environment) -> str:
    hosts = env.get("SLURM_STEP_NODELIST" if launcher == "slurm" else "SLURM_JOB_NODELIST")
    if not hosts:
        raise UserError(
            "this job spans several nodes, and nothing names the first one.\n"
            "Set MASTER_ADDR on every node, or dist.init_method=tcp://FIRST_NODE:PORT."
        )
    return expand_hostlist(hosts)[0]


def _integer(env: Environment, name: str, default: int | None = None) -> int:
    if not env.get(name) and default is not None:
        return default
    try:
        return int(env.get(name, ""))
    except ValueError:
        raise UserError(f"{name} must be a whole number, not {env.get(name)!r}.") from None


def expand_hostlist(text: str) -> list[str]:
    """`n[008-009],m1` becomes n008, n009, m1, in the order of `scontrol show hostnames`.

    It is parsed here because containers often lack scontrol.
    """
    if not text.strip(", ") or _ITEM.sub("", text).strip(", "):
        raise UserError(f"cannot parse the SLURM host list {text[:200]!r}.\nSet MASTER_ADDR.")
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"\[(.*?)\]", item)
        groups = [_ranges(group) for group in pieces[1::2]]
        count = math.prod(sum(span.stop - span.start for span, _ in group) for group in groups)
        if len(hosts) + count > MAX_HOSTS:
            raise UserError(f"the SLURM host list names over {MAX_HOSTS:,} hosts.")
        numbers = [[str(n).zfill(width) for span, width in group for n in span] for group in groups]
        # SLURM counts the last group fastest, then the others from the first on.
        for choice in itertools.product(*numbers[-2::-1], *numbers[-1:]):
            pieces[1::2] = [*choice[-2::-1], *choice[-1:]]
            hosts.append("".join(pieces))
    return hosts


def _ranges(group: str) -> list[tuple[range, int]]:
    ranges = []
    for part in group.split(","):
        first, _, last = part.partition("-")
        if len(part) > 40 or int(last or first) < int(first):
            raise UserError(f"the SLURM host list has an impossible range, [{part[:50]}].")
        ranges.append((range(int(first), int(last or first) + 1), len(first)))
    return ranges


def expand_task_counts(text: str) -> list[int]:
    """`2(x3),1` becomes 2, 2, 2, 1: the tasks on each node."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:\(x(\d{1,9})\))?", part)
        if not match or len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise UserError(f"cannot parse SLURM's tasks per node, {text[:200]!r}.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
