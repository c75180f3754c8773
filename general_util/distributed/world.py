"""Joining a job's ranks into process groups, and leaving the process as it was found."""

import gc
import io
import ipaddress
import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from .. import RunError, UserError, patched
from ..accelerator import Accelerator, accelerator_of, find_device
from ..compat import default_group_timeout, serve_store
from ..files import reporting_progress
from ..logger import logging_as
from .failure import FAILED, Failure
from .lifeline import Lifeline, Reporter, collective_timeout
from .processes import environment, exit_now
from .rendezvous import Channel, listen, meet
from .topology import Mesh, Topology

T = TypeVar("T")
Config = Mapping[Any, Any] | None
_TEARDOWN_S = 10.0
_MEETING_INTERVAL_S = 0.5
# gloo and NCCL raise plain RuntimeErrors when a peer has gone or is late.
_FROM_BACKEND = re.compile("gloo|nccl", re.IGNORECASE)
_TIMED_OUT = re.compile("Timed out waiting|Application timeout|wait timeout after")
# An earlier run's group may lie in the garbage, and freeing it without its threads crashes a
# forked process, such as a loader's worker.
os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True)
class World:
    """What the setup functions yield. docs/reference/python.md lists the part that is public."""

    topology: Topology
    mesh: Mesh
    accelerator: Accelerator
    hosts: list[str]
    control: dist.ProcessGroup | None = None
    """All ranks on gloo, for messages that must not wait for a GPU."""

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @property
    def rank(self) -> int:
        return self.topology.rank

    @property
    def size(self) -> int:
        return self.topology.world_size

    @property
    def data_group(self) -> dist.ProcessGroup | None:
        """The ranks that hold the same part of the model. None stands for all ranks."""
        groups = fairscale_groups()
        return groups.get_data_parallel_group() if groups else None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def from_rank_0(self, action: Callable[[], T]) -> T:
        """The result of an action that only rank 0 runs, and that may hash files for long.

        While it gets on with them, the ranks keep meeting, so only a stalled disk times out.
        """
        lock, met_at = threading.Lock(), time.monotonic()

        def meet_if_due() -> None:
            nonlocal met_at
            with lock:
                if time.monotonic() - met_at > _MEETING_INTERVAL_S:
                    self.gather(False)
                    met_at = time.monotonic()

        with reporting_progress(meet_if_due):
            result = None if self.rank else action()
        while not all(self.gather(True)):
            pass
        return cast(T, self.broadcast(result))

    def broadcast_items(self, parts: Iterable[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
        """The items of rank 0's dicts, one dict at a time, so that nodes need not share a disk."""
        remaining = iter(parts)
        while (part := self.broadcast(next(remaining, None))) is not None:
            yield from part.items()

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.control)


def fairscale_groups() -> Any:
    """fairscale's module of groups if they are set up, else None. Never imports fairscale."""
    module = sys.modules.get("fairscale.nn.model_parallel.initialize")
    return module if module and module.model_parallel_is_initialized() else None


def setting(cfg: Config, key: str, default: Any = None) -> Any:
    """The value of a key such as dist.backend, which a user's own config need not have."""
    group, name = key.split(".")
    value = ((cfg or {}).get(group) or {}).get(name)
    return default if value is None else value


@contextmanager
def joined(
    cfg: Config,
    topology: Topology,
    backend: str | None = None,
    *,
    deepspeed: bool = False,
    on_failure: Reporter | None = None,
) -> Iterator[World]:
    """What anyrank's runs and all the setup functions of dist_utils come down to."""
    if dist.is_initialized():
        raise RunError("a process group exists already.\nCall one setup function at a time.")
    tensor, stages = (setting(cfg, f"dist.{kind}_parallel", 1) for kind in ("tensor", "pipeline"))
    mesh = Mesh.of(topology.rank, topology.world_size, tensor=tensor, pipeline=stages)
    backend = backend or setting(cfg, "dist.backend")
    timeout_s = setting(cfg, "dist.timeout_s", 600)
    channels, hosts = meet(topology, timeout_s)
    timeout = timedelta(seconds=collective_timeout(timeout_s))
    grouped = topology.world_size > 1 or deepspeed or setting(cfg, "engine.name") == "fsdp"
    with logging_as(topology.rank), default_group_timeout(timeout), ExitStack() as stack:
        store = stack.enter_context(_store(topology, channels, timeout)) if grouped else None
        lifeline = Lifeline(topology.rank, (channels, hosts), timeout_s, on_failure)
        stack.callback(lifeline.close)
        try:
            device = find_device(setting(cfg, "trainer.device", "auto"), topology, backend)
            if device.type == "mps" and grouped:
                raise UserError("FSDP and DeepSpeed do not run on mps.\nUse engine=ddp or the CPU.")
            if backend == "nccl" and device.type != "cuda":
                raise UserError(f"dist.backend=nccl needs CUDA, not {device}.\nUse gloo.")
            backend = backend or ("nccl" if device.type == "cuda" else "gloo")
            accelerator = accelerator_of(device)
            stack.enter_context(accelerator.as_current())
            control = _create_groups(store, mesh, device, backend, timeout) if store else None
            with _deepspeed_ready(device) if deepspeed else nullcontext():
                yield World(topology, mesh, accelerator, hosts, control)
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                lifeline.leave()
            else:
                failure = Failure.of(error, topology.rank, topology.world_size)
                lost = isinstance(error, dist.DistError) or bool(_FROM_BACKEND.search(str(error)))
                timed_out = lost and bool(_TIMED_OUT.search(str(error)))
                lifeline.fail(failure, may_follow_from_peer=lost, timed_out=timed_out)
            raise
        else:
            lifeline.leave()
        finally:
            _destroy_groups(lifeline.first_failure)


@contextmanager
def _store(
    topology: Topology, channels: dict[int, Channel], timeout: timedelta
) -> Iterator[dist.Store]:
    """A store of this job's own, on a free port: a reused one holds an earlier group's keys."""
    address = topology.master_addr
    outward = outward_address(channel.socket for channel in channels.values())
    if topology.rank == 0:
        store = serve_store(address, listen(topology, 0), timeout)
        port = store.port
        for channel in channels.values():
            channel.send({"port": port, "address": outward})
    else:
        channels[0].socket.settimeout(timeout.total_seconds())
        if (message := channels[0].receive()) is None:
            raise RunError("rank 0 left or froze before the job began.")
        # A rank that reached rank 0 over loopback shares its node, and so its address.
        port, outward = message["port"], outward or message["address"]
        store = dist.TCPStore(address, port, timeout=timeout)
    # Libraries such as DeepSpeed read these.
    variables = {**topology.standard_variables(), "MASTER_PORT": str(port)}
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        if interface := loopback if topology.is_loopback else gloo_interface(outward):
            variables["GLOO_SOCKET_IFNAME"] = interface
    with environment(variables):
        yield store


def _create_groups(
    store: dist.Store, mesh: Mesh, device: torch.device, backend: str, timeout: timedelta
) -> dist.ProcessGroup:
    excepthook, size = sys.excepthook, mesh.data * mesh.pipeline * mesh.tensor
    # NCCL then connects at once, and its barriers need not guess the GPU. With stages or tensor
    # shards it is left out, since it makes each pair's sends and receives share one communicator.
    bound = device if backend == "nccl" and mesh.data == size else None
    dist.init_process_group(
        backend, store=store, rank=mesh.rank, world_size=size, timeout=timeout, device_id=bound
    )
    sys.excepthook = excepthook  # torch wraps it anew for every group.
    if mesh.tensor > 1 or mesh.pipeline > 1:
        from fairscale.nn.model_parallel import initialize_model_parallel

        with redirect_stdout(io.StringIO()):
            initialize_model_parallel(mesh.tensor, mesh.pipeline)
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


@contextmanager
def _deepspeed_ready(device: torch.device) -> Iterator[None]:
    # DeepSpeed takes LOCAL_RANK for the GPU's number, which under SLURM it need not be.
    names = {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"} & os.environ.keys()
    local_ranks = dict.fromkeys(names, str(device.index)) if device.type == "cuda" else {}
    with environment({"DS_ACCELERATOR": device.type, **local_ranks}):
        # Its import warns of every optional op that this machine could not build.
        logging.disable(logging.WARNING)
        try:
            import deepspeed
        finally:
            logging.disable(logging.NOTSET)
        # Its first start on a CPU would compile an op, which takes half a minute.
        ops = deepspeed.ops.__compatible_ops__ | {"deepspeed_shm_comm": False}
        with patched("deepspeed.ops.__compatible_ops__", ops):
            deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        try:
            yield
        finally:
            # DeepSpeed has no teardown, and would hand the next job this one's groups.
            deepspeed.comm.comm.cdb = None
            deepspeed.utils.groups._WORLD_GROUP = deepspeed.utils.groups.mpu = None


def _destroy_groups(failure: Failure | None) -> None:
    if groups := fairscale_groups():
        groups.destroy_model_parallel()
    if dist.is_initialized():
        # NCCL can wait for ever on a peer that has failed.
        escape = threading.Timer(_TEARDOWN_S, exit_now, [failure.status if failure else FAILED])
        if failure:
            escape.start()
        try:
            dist.destroy_process_group()
        finally:
            escape.cancel()
        _wait_for_gloos_threads()


def _wait_for_gloos_threads() -> None:
    """A group that is still held, as by a DDP model, keeps its threads.

    They free a collective's Python objects only after they have reported it done. One that asks
    for the GIL to do so while Python exits aborts the process.
    """

    def is_busy(thread: Path) -> bool:
        with suppress(OSError):
            return b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes()
        return False

    deadline = time.monotonic() + _TEARDOWN_S
    while any(map(is_busy, Path("/proc/self/task").glob("*"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def outward_address(connections: Iterable[socket.socket]) -> str | None:
    """This node's address on the first connection that leaves it."""
    addresses = (_plain(connection.getsockname()[0]) for connection in connections)
    return next((str(address) for address in addresses if not address.is_loopback), None)


def gloo_interface(outward: str | None) -> str | None:
    """The network interface that has this address, unless gloo finds a good one by itself.

    gloo offers the address of the node's name. Ubuntu maps that name to 127.0.1.1, which no
    other node can reach.
    """
    with suppress(OSError):
        if not _plain(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])).is_loopback:
            return None
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == outward for each in addresses):
            return name
    return None


def _plain(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Without a scope, and as IPv4 where a dual-stack socket wraps that in IPv6."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
