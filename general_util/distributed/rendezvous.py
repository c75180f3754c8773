"""How the processes of a job find each other: each connects to rank 0 and keeps the connection.

Rank 0 greets with a token of the job, so where no port is fixed it can take any free one of a few
derived from the job, and the others can tell it from a stranger. Imports no torch.
"""

import itertools
import json
import os
import random
import resource
import socket
import time
from contextlib import suppress
from typing import Any

from .. import RunError, UserError, json_sha256
from .topology import Topology

# Below the range from which Linux numbers outgoing connections.
_DERIVED_PORTS = range(20_000, 29_000)
_CANDIDATES = 8
_GREETING_S = 5.0
# Rank 0 has a socket to each peer for the lifeline and the store, and every rank one for each of
# its gloo groups. NCCL and libraries add more.
_DESCRIPTORS_PER_PEER, _OTHER_DESCRIPTORS = 16, 512
_MAX_MESSAGE_BYTES = 16 * 2**20
# A node that vanishes is noticed after 20 s, whether the connection is idle or has data under way.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 20_000}
Meeting = tuple[dict[int, "Channel"], list[str]]
"""A rank's channels by peer, and each rank's host name."""


class Channel:
    """JSON messages over a socket. The kernel notices a dead peer, even a busy or silent one."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        # A forked loader worker must not keep a dead rank's connection open.
        os.register_at_fork(after_in_child=connection.close)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                if hasattr(socket, option):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, message: dict[str, Any]) -> None:
        """A lost peer is no error here: `receive` reports it."""
        body = json.dumps(message).encode()
        with suppress(OSError):
            self.socket.sendall(len(body).to_bytes(4) + body)

    def receive(self) -> dict[str, Any] | None:
        """The next message, or None if the peer is gone or is not one of ours."""
        try:
            size = int.from_bytes(self._read(4))
            message = json.loads(self._read(size)) if size <= _MAX_MESSAGE_BYTES else None
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) else None

    def _read(self, size: int) -> bytes:
        received = b""
        while len(received) < size:
            if not (more := self.socket.recv(size - len(received))):
                raise ConnectionError
            received += more
        return received

    def close(self) -> None:
        self.socket.close()


def candidate_ports(topology: Topology) -> list[int]:
    if topology.master_port is not None:
        return [topology.master_port]
    return random.Random(topology.job_key).sample(_DERIVED_PORTS, _CANDIDATES)


def listen(topology: Topology, port: int) -> socket.socket:
    """A listening socket, on loopback alone if that is where the job lives."""
    host = topology.master_addr if topology.is_loopback else ""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
    )


def meet(topology: Topology, timeout_s: float) -> Meeting:
    """Wait for all ranks."""
    if topology.world_size == 1:
        return {}, [socket.gethostname()]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # The first is usually 1,024.
    wanted = _OTHER_DESCRIPTORS + _DESCRIPTORS_PER_PEER * topology.world_size
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))
    token = json_sha256(topology.job_key)
    return (_accept_peers if topology.rank == 0 else _connect_to_rank_0)(topology, token, timeout_s)


def _listen_on_first_free(topology: Topology) -> socket.socket:
    for port in candidate_ports(topology):
        try:
            return listen(topology, port)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
    raise UserError(
        f"rank 0 cannot listen at {topology.master_addr}:{port}: {reason}.\n"
        "Choose another port, in MASTER_PORT or dist.init_method."
    )


def _accept_peers(topology: Topology, token: str, timeout_s: float) -> Meeting:
    deadline = time.monotonic() + timeout_s
    channels: dict[int, Channel] = {}
    hosts = {0: socket.gethostname()}
    problem = None
    with _listen_on_first_free(topology) as server:
        while len(hosts) < topology.world_size and not problem:
            server.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                channel = Channel(server.accept()[0])
            except TimeoutError:
                absent = [rank for rank in range(topology.world_size) if rank not in hosts]
                problem = (
                    f"rank {', '.join(map(str, absent[:20]))} of {topology.world_size} did not "
                    f"arrive at {topology.master_addr}:{server.getsockname()[1]} within "
                    f"dist.timeout_s={timeout_s:g}.\nCheck that every rank was started, and that "
                    "it can reach that address (MASTER_ADDR)."
                )
                break
            channel.socket.settimeout(_GREETING_S)
            channel.send({"token": token})
            hello = channel.receive()
            if not hello or hello.get("token") != token:
                channel.close()
                continue
            if hello["rank"] in hosts or hello["world_size"] != topology.world_size:
                problem = (
                    f"{hello['host']} arrived as rank {hello['rank']} of {hello['world_size']}, "
                    f"which does not fit this job of {topology.world_size}.\n"
                    "Give every node its own rank, and the same counts of nodes and processes."
                )
            channel.socket.settimeout(None)
            channels[hello["rank"]], hosts[hello["rank"]] = channel, hello["host"]
    names = [hosts[rank] for rank in sorted(hosts)]
    for channel in channels.values():
        channel.send({"problem": problem, "hosts": names})
    if problem:
        raise RunError(problem)
    return channels, names


def _connect_to_rank_0(topology: Topology, token: str, timeout_s: float) -> Meeting:
    deadline = time.monotonic() + timeout_s
    ports = candidate_ports(topology)
    reason = "nobody answered"
    for port in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(ports)):
        try:
            channel = Channel(socket.create_connection((topology.master_addr, port), _GREETING_S))
            if channel.receive() == {"token": token}:
                break
            channel.close()
            reason = "something else listens there"
        except OSError as error:
            reason = error.strerror or str(error)
        time.sleep(0.1 / len(ports))
    else:
        raise RunError(
            f"rank {topology.rank} did not find rank 0 at {topology.master_addr}:{ports[0]} within "
            f"dist.timeout_s={timeout_s:g} ({reason}).\nCheck that rank 0 was started, and set "
            "MASTER_ADDR to a name of its node that this one can reach."
        )
    place = {"rank": topology.rank, "world_size": topology.world_size}
    channel.send({"token": token, "host": socket.gethostname(), **place})
    channel.socket.settimeout(timeout_s + _GREETING_S)
    if (answer := channel.receive()) is None:
        raise RunError(f"rank 0 at {topology.master_addr}:{port} left before all had arrived.")
    if answer["problem"]:
        raise RunError(answer["problem"]) if topology.shows_errors else SystemExit(1)
    channel.socket.settimeout(None)
    return {0: channel}, answer["hosts"]
