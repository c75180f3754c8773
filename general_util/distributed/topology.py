"""A process's place among the ranks, as read from its launcher's environment variables."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from urllib.parse import urlsplit

from .. import UserError

Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
INHERITED = "ANYRANK_TOPOLOGY"
_TAKEN = "ANYRANK_RANK_TAKEN"
MAX_RANKS = 100_000
# SLURM numbers its own steps (batch, extern, interactive) from the top of the 32-bit range.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_JOB_NAMED_BY = {
    "torchrun": ("TORCHELASTIC_RUN_ID", "MASTER_ADDR"),
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "mpirun": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "submitit_local": ("SUBMITIT_LOCAL_JOB_ID",),
}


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
    def shows_errors(self) -> bool:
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


def as_taken(env: Environment) -> dict[str, str | None]:
    """Changes that keep a process started by the user's code from taking this rank's place."""
    names = ("RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_STEP_ID")
    return {INHERITED: None, _TAKEN: json.dumps([env.get(name) for name in names])}


def detect_launcher(env: Environment) -> str:
    """The innermost launcher: under `srun torchrun`, all workers share one SLURM_PROCID."""
    if INHERITED in env:
        return json.loads(env[INHERITED])["launcher"]
    if env.get(_TAKEN) == as_taken(env)[_TAKEN]:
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
    key = str([launcher, port, *(env.get(name) for name in _JOB_NAMED_BY.get(launcher, ()))])
    one_node = local_size == world_size
    if launcher == "torchrun" and not init_method:
        port = None  # The agent's own store holds that port.
    elif launcher == "deepspeed" and one_node and launcher_pid and not init_method:
        key, port = f"{key}:{launcher_pid}", None  # Every deepspeed command defaults to one port.
    elif launcher == "none" and world_size == 1 and not init_method:
        address, port = LOOPBACK, None
    address = address or (LOOPBACK if one_node else _first_slurm_host(launcher, env))
    if port is not None and not 0 < port < 65536:
        raise UserError(f"MASTER_PORT={port} is not a port.\nUse a number from 1 to 65535.")
    return Topology(launcher, rank, world_size, local_rank, local_size, address, port, key)


def place_only(env: Environment) -> Topology:
    """For where only the ranks matter, so that a missing master address is no error."""
    return read_topology({"MASTER_ADDR": "unknown", **env})


def parse_init_method(init_method: str | None) -> tuple[str | None, int | None]:
    if init_method in (None, "env://"):
        return None, None
    with suppress(ValueError):
        if (url := urlsplit(str(init_method))).scheme == "tcp" and url.hostname and url.port:
            return url.hostname, url.port
    raise UserError(
        f"dist.init_method={init_method} is not an address.\n"
        "Use tcp://HOST:PORT, naming the first node, or env:// for MASTER_ADDR and MASTER_PORT."
    )


def _ranks(launcher: str, env: Environment, nnodes: int | None, node_rank: int | None) -> list[int]:
    """Rank, world size, local rank and local world size."""
    if launcher in ("torchrun", "deepspeed", "environment"):
        rank, size, local = (_integer(env, name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        local_size = _integer(env, "LOCAL_WORLD_SIZE", _integer(env, "LOCAL_SIZE", local + 1))
        return [rank, size, local, local_size]
    if launcher == "mpirun":
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        return [_integer(env, f"OMPI_COMM_WORLD_{name}") for name in names]
    if launcher == "submitit_local":
        return [_integer(env, f"SUBMITIT_LOCAL_{name}") for name in ("GLOBALID", "NTASKS")] * 2
    if launcher == "slurm":
        rank, size = _integer(env, "SLURM_PROCID"), _integer(env, "SLURM_STEP_NUM_TASKS")
        counts = tasks_per_node(env, size)
        local_size = counts[min(_integer(env, "SLURM_NODEID", 0), len(counts) - 1)]
        return [rank, size, _integer(env, "SLURM_LOCALID"), local_size]
    if launcher == "pods":
        # Newer Kubeflow counts processes in WORLD_SIZE, and pods in PET_NNODES.
        node_rank = _integer(env, "PET_NODE_RANK" if "PET_NODE_RANK" in env else "RANK")
        nnodes = _integer(env, "PET_NNODES" if "PET_NNODES" in env else "WORLD_SIZE")
    elif (nnodes or 1) > 1 and node_rank is None:
        raise UserError(
            f"dist.nnodes={nnodes}, but nothing says which node this is.\nGive each node its "
            "dist.node_rank, from 0, and all the same dist.init_method=tcp://FIRST_NODE:PORT."
        )
    return [node_rank or 0, nnodes or 1, 0, 1]


def _first_slurm_host(launcher: str, env: Environment) -> str:
    """n008, for the list `n[008-009],m1`. It is parsed here because containers lack scontrol."""
    hosts = env.get("SLURM_STEP_NODELIST" if launcher == "slurm" else "SLURM_JOB_NODELIST", "")
    first = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", hosts).partition(",")[0]
    if not re.fullmatch(r"[^\[\]\s]+", first):
        raise UserError(
            "this job spans several nodes, and nothing names the first one.\n"
            "Set MASTER_ADDR on every node, or dist.init_method=tcp://FIRST_NODE:PORT."
        )
    return first


def _integer(env: Environment, name: str, default: int | None = None) -> int:
    if not env.get(name) and default is not None:
        return default
    try:
        return int(env.get(name, ""))
    except ValueError:
        raise UserError(f"{name} must be a whole number, not {env.get(name)!r}.") from None


def tasks_per_node(env: Environment, default: int) -> list[int]:
    """Those of an srun step. `2(x3),1` becomes 2, 2, 2, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))] or [default]
