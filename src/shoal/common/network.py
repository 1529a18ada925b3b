"""This host's addresses and interfaces. Where both IPv4 and IPv6 would do, IPv4 is taken."""

import contextlib
import errno
import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import psutil

Address = tuple[str, int]

LOOPBACK = "127.0.0.1"
EVERY_INTERFACE = "0.0.0.0"
"""To `bind` and `listen`, that includes the IPv6 addresses."""

_DOCUMENTATION_ADDRESSES = ("192.0.2.1", "2001:db8::1")
_ACCEPT_AGAIN_AFTER = 0.05


def is_ipv6(host: str) -> bool:
    return ":" in host


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def is_literal(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False


def parse_ipv6(text: str) -> str | None:
    """The one spelling of an address that may stand in brackets. None for anything else."""
    with contextlib.suppress(ValueError):
        bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        address = ipaddress.IPv6Address(bare)
        if not address.scope_id and not address.is_link_local:  # Those hold on one link only.
            return str(address.ipv4_mapped or address)
    return None


def host_of(name: Any) -> str:
    """Of a socket's `getsockname` or `getpeername`, without the marks of a dual-stack one."""
    host = str(name[0]).removeprefix("::ffff:")
    return EVERY_INTERFACE if host == "::" else host


def crosses_hosts(own: Any, peer: Any) -> bool:
    """By the names of a connection's two ends. A Unix socket's are no tuples."""
    if not isinstance(own, tuple):
        return False
    return not is_loopback(host_of(own)) and (not peer or host_of(peer) != host_of(own))


def interfaces() -> dict[str, list[str]]:
    """Those that are up, with their addresses, but for IPv6's link-local ones."""
    up = {name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")}
    found = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        + [e.address for e in entries if e.family == socket.AF_INET6 and parse_ipv6(e.address)]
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
    hosts = [host for host in _own_addresses() if not is_loopback(host)]
    default = next(filter(None, map(_source_for, _DOCUMENTATION_ADDRESSES)), None)
    return sorted(hosts, key=lambda host: (host != default, is_ipv6(host)))


def resolve(name: str) -> list[str]:
    """Empty for a name that is not known."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted((host_of(entry[4]) for entry in found), key=is_ipv6)


def family_of(host: str) -> socket.AddressFamily:
    """By which to call it. For a name, that is a look-up."""
    if not is_literal(host):
        host = next(filter(_source_for, resolve(host)), "")
    return socket.AF_INET6 if is_ipv6(host) else socket.AF_INET


def own_address(name: str) -> str | None:
    """What `name` resolves to, if that is an address of this host."""
    return next(filter(interface_of, resolve(name)), None)


def is_this_host(name: str) -> bool:
    own = socket.gethostname().lower()
    return name.lower() in (own, own.partition(".")[0]) or own_address(name) is not None


def bind(host: str, port: int) -> socket.socket:
    is_dual = host == EVERY_INTERFACE and any(map(is_ipv6, _own_addresses()))
    sock = socket.socket(socket.AF_INET6 if is_dual or is_ipv6(host) else socket.AF_INET)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_dual:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(("::" if is_dual else host, port))
    except BaseException:
        sock.close()
        raise
    return sock


def listen(host: str, port: int) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(bind(host, port))
        sock.listen(socket.SOMAXCONN)
        on_failure.pop_all()
    return sock


def callers(listener: socket.socket) -> Iterator[socket.socket]:
    """Until it is shut down. A lack of descriptors or memory passes, and only delays a caller."""
    while True:
        try:
            caller = listener.accept()[0]
        except OSError as error:
            if error.errno in (errno.EBADF, errno.EINVAL):
                return
            time.sleep(_ACCEPT_AGAIN_AFTER)
        else:
            yield caller


def format_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if is_ipv6(host) else f"{host}:{port}"


def explain(error: OSError) -> str:
    """Why a connection failed, without the address that asyncio adds."""
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or "no answer"


def _own_addresses() -> list[str]:
    return [host for found in interfaces().values() for host in found]


def _source_for(host: str) -> str | None:
    """None if there is no route. Connecting a datagram socket looks that up, and sends nothing."""
    with contextlib.suppress(OSError), socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return host_of(probe.getsockname())
    return None
