"""Hosts on one machine: network namespaces on a bridge, each behind a link of limited rate.

Making them takes root and iproute2. The bridge has no route out.
"""

import json
import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from benchmarks import processes

INTERFACE = "eth0"
_MTU = "9000"


def are_possible() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "tc", "unshare")))


class Hosts:
    def __init__(self, count: int, bytes_per_second: float | Sequence[float]) -> None:
        """The rate is that of each host's link, in each direction."""
        self.count = count
        rates = (
            bytes_per_second
            if isinstance(bytes_per_second, Sequence)
            else [bytes_per_second] * count
        )
        self._rates = [f"{int(8 * rate)}bit" for rate in rates]
        self._switch = f"shoal-bench-{secrets.token_hex(3)}"

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            for namespace in (self._switch, *map(self._namespace, range(self.count))):
                processes.run(["ip", "netns", "add", namespace])
                cleanup.callback(processes.run, ["ip", "netns", "delete", namespace])
            _ip(self._switch, f"link add name bridge0 up mtu {_MTU} type bridge")
            for host in range(self.count):
                self._plug_in(host)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, host: int) -> str:
        return f"192.168.78.{10 + host}"

    def on(self, host: int, command: Sequence[str]) -> list[str]:
        """The command gets process ids of its own too, or hosts could map each other's memory."""
        apart = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        named = ["sh", "-c", f'hostname host{host} && "$@"', "sh"]
        return ["ip", "netns", "exec", self._namespace(host), *apart, *named, *command]

    def within(self, host: int) -> list[str]:
        """A prefix for a command whose children may outlive it, on any host."""
        named = ["unshare", "--uts", "sh", "-c", f'hostname host{host} && exec "$@"', "sh"]
        return ["nsenter", f"--net=/run/netns/{self._namespace(host)}", *named]

    def bytes_sent(self) -> int:
        """By all hosts so far, headers included."""
        ports = json.loads(_ip(self._switch, "-json -statistics link show type veth"))
        return sum(port["stats64"]["rx"]["bytes"] for port in ports)

    def _namespace(self, host: int) -> str:
        return f"{self._switch}-{host}"

    def _plug_in(self, host: int) -> None:
        inside, port, rate = self._namespace(host), f"port{host}", self._rates[host]
        peer = f"peer name {INTERFACE} mtu {_MTU} netns {inside}"
        _ip(self._switch, f"link add name {port} up mtu {_MTU} master bridge0 type veth {peer}")
        _ip(inside, f"address add {self.address(host)}/24 dev {INTERFACE}")
        for device in ("lo", INTERFACE):
            _ip(inside, f"link set {device} up")
        for namespace, device in ((inside, INTERFACE), (self._switch, port)):
            limit = f"qdisc add dev {device} root tbf rate {rate} burst 128kb latency 100ms"
            processes.run(["tc", "-n", namespace, *limit.split()])


def _ip(namespace: str, words: str) -> str:
    return processes.run(["ip", "-n", namespace, *words.split()])
