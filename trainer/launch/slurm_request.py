"""What a job asks SLURM for, as submitit's parameters or as srun's options."""

import math
import os
import re

from ...general_util.distributed import slurm
from ...general_util.errors import UserError, suggestion
from ..config.identity import is_within
from ..config.job import Job
from ..config.schema import DistSettings, Node
from ..config.secrets import MARK, for_shell, marks_in, revealed
from .fork_server import GRACE_S
from .ranks import check_ranks

# Killing at the first exit would race the others' report of it; they end by themselves.
_STEP_OPTIONS = ("--export=ALL", f"--wait={GRACE_S}", "--kill-on-bad-exit=0")
_MAY_GO_UNUSED = ("vars", "data.mirror", "engine")
_EXPORTED = re.compile(rf"(\w+)=({MARK.pattern})")
_SET_BY_ANYRANK = {
    "nodes": "dist.nnodes",
    "ntasks": "dist.nproc",
    "ntasks_per_node": "dist.nproc",
    "cpus_per_task": "dist.cpus",
    "gpus_per_node": "dist.gpus",
    "mem": "dist.memory",
    "partition": "dist.partition",
    "account": "dist.account",
    "time": "dist.time",
    "output": "run_dir",
    "error": "run_dir",
    "array": "-m",
}
# Beside a GPU, the loop, autograd, NCCL's proxy and the pinning of batches each have a thread.
_DEFAULT_THREADS = 4
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")
# In the name of a log file, SLURM replaces these, and a backslash turns its replacing off.
_FILE_PATTERN = re.compile(r"\\|%\d*[%A-Za-z]")


def request_for(job: Job) -> Node:
    dist, extra = job.settings.dist, _further_options(job)
    _check_text(job, extra)
    _check_secrets(job)
    # sbatch takes the option in the singular too.
    usable = _usable_partitions(dist.partition, extra.get("clusters") or extra.get("cluster"))
    tasks, gpus = dist.nproc or 1, dist.gpus
    # Bound to its own GPU, a task cannot see its peers', which NCCL needs under cgroups.
    if gpus is None and str(extra.get("gpus_per_task")).isdigit():
        gpus = tasks * int(extra.pop("gpus_per_task"))
    elif gpus is None and not any(key.startswith(("gres", "gpus")) for key in extra):
        has_gpus = bool(usable) and all(partition.has_gpus for partition in usable)
        gpus = tasks * (has_gpus and job.settings.trainer.device != "cpu")
    # A lone task starts a rank for each of its GPUs, so then the count is not known yet.
    if dist.nproc or gpus in (0, 1):
        check_ranks(job.settings, tasks * (dist.nnodes or 1))
    cpus = dist.cpus
    if not cpus and not extra.keys() & {"cpus_per_gpu", "exclusive"}:
        cpus = _cpus_per_task(job, 1 if dist.nproc else gpus or 1, usable)
    if (dist.sbatch or {}).get("requeue") is False:
        extra["no_requeue"] = True
    if "export" in extra:
        extra["export"] = _export_option(job, extra["export"])
    # sbatch takes a backslash as an escape, even inside quotes.
    extra = {k: v if v is True else str(v).replace("\\", "\\\\") for k, v in extra.items()}
    request = {
        "job_name": job.title,
        "nodes": dist.nnodes or 1,
        "ntasks_per_node": tasks,
        "gpus_per_node": gpus or None,
        "cpus_per_task": cpus,
        "mem": dist.memory,
        "partition": dist.partition,
        "account": dist.account,
        "time": math.ceil((slurm.parse_duration(dist.time) or 0) / 60),
        "setup": [
            for_shell(MARK.sub(lambda mark: f"<secret ${_variable_of(mark)}>", line))
            for line in dist.setup
        ],
        "stderr_to_stdout": True,
        # The run watches the clock itself; SLURM's warning can come a minute early.
        "signal_delay_s": 0,
        "srun_args": [*_STEP_OPTIONS, *([f"--cpus-per-task={cpus}"] if cpus else [])],
        "additional_parameters": ({} if "no_requeue" in extra else {"requeue": True}) | extra,
    }
    # submitit's own wckey is refused by a site that enforces keys.
    return {key: value for key, value in request.items() if value is not None} | {"wckey": None}


def _further_options(job: Job) -> Node:
    """dist.sbatch, by submitit's names. An option that is null or false is left out."""
    given = (job.settings.dist.sbatch or {}).items()
    extra = {str(key).lstrip("-").replace("-", "_"): value for key, value in given}
    for key in extra:
        if key in _SET_BY_ANYRANK:
            raise UserError(
                f"dist.sbatch sets {key}, which anyrank sets.\nUse {_SET_BY_ANYRANK[key]}."
            )
        if not re.fullmatch(r"\w+", key, re.ASCII):
            raise UserError(
                f"dist.sbatch has the key {key!r}, which is no name of an option.\n"
                "Write it as in dist.sbatch={qos:high}."
            )
    return {key: value for key, value in extra.items() if value is not None and value is not False}


def _check_text(job: Job, extra: Node) -> None:
    """Quoting keeps a value from the shell, but sbatch ends an option where its line ends."""
    dist = job.settings.dist
    values = {f"dist.sbatch.{key}": value for key, value in extra.items()}
    values |= {f"dist.{key}": getattr(dist, key) for key in ("partition", "account", "memory")}
    for key, value in (values | {"run_dir": job.folder}).items():
        if _CONTROL_CHARACTER.search(str(value)):
            raise UserError(
                f"{key}={str(value)!r} has a line break or another control character, which a "
                "batch script cannot hold.\nRemove it."
            )
    if found := _FILE_PATTERN.search(str(job.folder)):
        raise UserError(
            f"the run folder {job.folder} has {found[0]} in its path, which SLURM would rewrite "
            "in the name of the job's log.\nChoose another run_dir."
        )


def _usable_partitions(asked: str | None, cluster: str | None) -> list[slurm.Partition]:
    partitions = slurm.list_partitions(cluster) or {}
    if asked is None:
        return [partition for name, partition in partitions.items() if name.endswith("*")]
    by_name = {name.rstrip("*"): partition for name, partition in partitions.items()}
    for name in asked.split(","):
        if by_name and name not in by_name:
            raise UserError(f"the cluster has no partition {name}.\n{suggestion(name, by_name)}")
    return [by_name[name] for name in asked.split(",") if by_name]


def _cpus_per_task(job: Job, ranks_per_task: int, usable: list[slurm.Partition]) -> int:
    """A CPU for each thread and loader worker that fits the node. SLURM's default is one."""
    settings = job.settings
    threads = settings.trainer.threads or _DEFAULT_THREADS
    wanted = ranks_per_task * (threads + settings.data.num_workers)
    if largest := max((partition.cpus for partition in usable), default=0):
        wanted = min(wanted, largest // (settings.dist.nproc or 1))
    return max(wanted, 1)


def step_options(dist: DistSettings) -> list[str]:
    """For srun: all of the allocation's tasks, unless the config asks for a part of it."""
    options, env = [*_STEP_OPTIONS, "--unbuffered"], os.environ
    if dist.nnodes or dist.nproc:
        allocated_nodes = int(env.get("SLURM_JOB_NUM_NODES", "1"))
        per_node = max(int(env.get("SLURM_NTASKS") or 0) // allocated_nodes, 1)
        # Where the allocation has too few tasks, one task per node starts the ranks itself.
        if dist.nproc:
            per_node = dist.nproc if dist.nproc <= per_node else 1
        nodes = dist.nnodes or allocated_nodes
        options += [f"--nodes={nodes}", f"--ntasks={nodes * per_node}"]
        options.append(f"--ntasks-per-node={per_node}")
    if cpus := env.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")  # SLURM 22.05 and 23.02 do not pass it on.
    if "SLURM_PTY_PORT" in env:
        options.append("--overlap")  # The shell's own step holds the resources.
    return options


def describe(request: Node) -> str:
    gpus = request.get("gpus_per_node", 0)
    words = [f"{request['nodes']} node(s)", f"{request['ntasks_per_node']} task(s) per node"]
    words += [f"{gpus} GPU(s) per node", f"{request['time']} minutes"]
    named = {"cpus_per_task": "CPUs per task", "mem": "memory", "partition": "partition"}
    words += [f"{label} {request[key]}" for key, label in named.items() if key in request]
    options = {"account": request.get("account"), **request["additional_parameters"]}
    words += [f"{key} {value}" for key, value in options.items() if value and key != "requeue"]
    return ", ".join(words)


def sbatch_environment(job: Job) -> dict[str, str]:
    """A job gets its secrets through sbatch's environment, which SLURM keeps for requeues."""
    variables = _secret_variables(job)
    if asked := os.environ.get("SBATCH_EXPORT"):  # Some sites set it, and it wins over the script.
        variables["SBATCH_EXPORT"] = _export_option(job, asked)
    return variables


def _check_secrets(job: Job) -> None:
    """A missing one is better refused now than after a wait in the queue."""
    for key, variable in marks_in(job.config):
        is_needed = job.kind == "train" and not is_within(key, *_MAY_GO_UNUSED)
        if is_needed or is_within(key, "model", "dist"):
            revealed(f"<secret ${variable}>", key, job.variables)


def _secret_variables(job: Job) -> dict[str, str]:
    dist, variables = job.settings.dist, job.variables
    marks = [(_variable_of(mark), mark[0]) for line in dist.setup for mark in MARK.finditer(line)]
    marks += [(found[1], found[2]) for found in _EXPORTED.finditer(str(dist.sbatch))]
    return variables | {name: revealed(mark, "dist", variables) or "" for name, mark in marks}


def _export_option(job: Job, asked: object) -> str:
    """sbatch's --export, with the secrets' variables let through, and without their values."""
    names = _EXPORTED.sub(r"\1", str(asked)).split(",")
    if not job.variables or "ALL" in map(str.upper, names):
        return ",".join(names)
    kept = [name for name in names if name.upper() not in ("NONE", "NIL")]
    return ",".join(dict.fromkeys([*kept, *_secret_variables(job)]))


def _variable_of(mark: re.Match[str]) -> str:
    """A shell cannot pick the password out of a URL, so that gets a variable of its own."""
    name = mark["variable"]
    return f"ANYRANK_SECRET_{mark['part']}_OF_{name}" if mark["part"] else name
