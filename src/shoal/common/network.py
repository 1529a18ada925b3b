"""This host's IPv4 addresses and interfaces."""

import contextlib
import os
import socket

import psutil

Address = tuple[str, int]

LOOPBACK = "127.0.0.1"
EVERY_INTERFACE = "0.0.0.0"

_DOCUMENTATION_ADDRESS = ("192.0.2.1", 9)


def is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def interfaces() -> dict[str, list[str]]:
    """Those that are up, with their addresses."""
    up = {name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")}
    found = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
        if name.partition(":")[0] in up
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def describe_interfaces() -> str:
    return ", ".join(f"{name} ({hosts[0]})" for name, hosts in interfaces().items())


def interface_of(host: str) -> str | None:
    found = (name for name, hosts in interfaces().items() if host in hosts)
    return next(found, "lo" if is_loopback(host) else None)


def outside_addresses() -> list[str]:
    """Those at which another host might reach this one, that of the default route first."""
    hosts = [host for found in interfaces().values() for host in found if not is_loopback(host)]
    # Connecting a datagram socket looks the route up, and sends nothing.
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(_DOCUMENTATION_ADDRESS)
        hosts.sort(key=probe.getsockname()[0].__ne__)
    return hosts


def own_address(name: str) -> str | None:
    """What `name` resolves to, if that is an address of this host."""
    try:
        host = socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return None
    return host if interface_of(host) else None


def is_this_host(name: str) -> bool:
    own = socket.gethostname().lower()
    return name.lower() in (own, own.partition(".")[0]) or own_address(name) is not None


def format_address(address: Address) -> str:
    return f"{address[0]}:{address[1]}"


def explain(error: OSError) -> str:
    """Why a connection failed, without the address that asyncio adds."""
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or "no answer"
