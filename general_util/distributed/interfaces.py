"""Which network interface gloo should offer to the other ranks."""

import ipaddress
import socket
from collections.abc import Iterable, Mapping

import psutil


def outward_address(connections: Iterable[socket.socket]) -> str | None:
    """This node's address on the first connection that leaves it."""
    addresses = (_plain(connection.getsockname()[0]) for connection in connections)
    return next((str(address) for address in addresses if not address.is_loopback), None)


def choose_interface(
    outward: str | None, by_name: str | None, interfaces: Mapping[str, list[str]]
) -> str | None:
    """None leaves gloo to offer `by_name`, the address of the node's name.

    Ubuntu maps that name to 127.0.1.1, which no other node can reach.
    """
    if outward is None or (by_name and not _plain(by_name).is_loopback):
        return None
    owners = (name for name, own in interfaces.items() if _plain(outward) in map(_plain, own))
    return next(owners, None)


def find_interface(outward: str | None) -> str | None:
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
