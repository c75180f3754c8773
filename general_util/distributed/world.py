"""Joining a job's ranks into process groups, and leaving the process as it was found."""

import gc
import io
import ipaddress
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from ..accelerator import Accelerator, accelerator_of
from ..compat import count_collectives, default_group_timeout, serve_store
from ..errors import RunError, UserError
from ..files import reporting_progress
from ..logger import logging_as
from .devices import choose_backend
from .failure import FAILED, Failure
from .gpus import find_device
from .lifeline import Lifeline, collective_timeout
from .processes import environment, exit_now
from .rendezvous import Channel, listen, meet
from .topology import Mesh, Topology

T = TypeVar("T")
_TEARDOWN_S = 10.0
_MEETING_INTERVAL_S = 0.5
_TIMED_OUT = re.compile("Timed out waiting|Application timeout|wait timeout after")
# An earlier run's group may lie in the garbage, and freeing it without its threads crashes a
# forked process, such as a loader's worker.
os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True)
class World:
    """What the setup functions yield. docs/own-loop.md lists the part that is public."""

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

    def wait_for(self, action: Callable[[], T]) -> T:
        """Run each rank's action, which may hash files for longer than dist.timeout_s.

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
            result = action()
        while not all(self.gather(True)):
            pass
        return result

    def from_rank_0(self, action: Callable[[], T]) -> T:
        """The result of an action that only rank 0 runs, and that may hash large files."""
        return cast(T, self.broadcast(self.wait_for(lambda: None if self.rank else action())))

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


@contextmanager
def joined(
    topology: Topology,
    mesh: Mesh,
    *,
    device: str,
    backend: str | None,
    timeout_s: float,
    always_group: bool,
) -> Iterator[World]:
    if dist.is_initialized():
        raise RunError("a process group exists already.\nCall one setup function at a time.")
    channels, hosts = meet(topology, timeout_s)
    timeout = timedelta(seconds=collective_timeout(timeout_s))
    with ExitStack() as stack:
        stack.enter_context(logging_as(topology.rank))
        grouped = topology.world_size > 1 or always_group
        store = stack.enter_context(_store(topology, channels, timeout)) if grouped else None
        stack.enter_context(default_group_timeout(timeout))
        lifeline = Lifeline(topology.rank, channels, hosts, timeout_s, count_collectives)
        stack.callback(lifeline.close)
        try:
            chosen = find_device(device, topology, backend)
            if chosen.type == "mps" and grouped:
                raise UserError(
                    "FSDP and DeepSpeed do not run on trainer.device=mps.\n"
                    "Use engine=ddp, or trainer.device=cpu."
                )
            backend = choose_backend(backend, chosen.type)
            accelerator = accelerator_of(chosen)
            stack.enter_context(accelerator.as_current())
            control = _create_groups(store, mesh, chosen, backend, timeout) if store else None
            yield World(topology, mesh, accelerator, hosts, control)
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                lifeline.leave()
            else:
                failure = Failure.of(error, topology.rank, topology.world_size)
                lost = _is_lost_connection(error)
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
        if interface := loopback if topology.is_loopback else _find_interface(outward):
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


def _is_lost_connection(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, dist.DistError) or "gloo" in text or "nccl" in text


def outward_address(connections: Iterable[socket.socket]) -> str | None:
    """This node's address on the first connection that leaves it."""
    addresses = (_plain(connection.getsockname()[0]) for connection in connections)
    return next((str(address) for address in addresses if not address.is_loopback), None)


def choose_interface(
    outward: str | None, by_name: str | None, interfaces: Mapping[str, list[str]]
) -> str | None:
    """The network interface that gloo should offer to the other ranks.

    None leaves it to offer `by_name`, the address of the node's name. Ubuntu maps that name
    to 127.0.1.1, which no other node can reach.
    """
    if outward is None or (by_name and not _plain(by_name).is_loopback):
        return None
    owners = (name for name, ips in interfaces.items() if _plain(outward) in map(_plain, ips))
    return next(owners, None)


def _find_interface(outward: str | None) -> str | None:
    try:
        by_name = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except OSError:
        by_name = None
    interfaces = {
        name: [a.address for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return choose_interface(outward, by_name, interfaces)


def _plain(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Without a scope, and as IPv4 where a dual-stack socket wraps that in IPv6."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
