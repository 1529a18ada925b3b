"""Where a worker can be reached, and the probes that prove it."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from shoal.common import network
from shoal.common.control import wire
from shoal.common.control.messages import AgentConfig, Endpoint, Fault, Findings, Obstacle, Probe
from shoal.common.control.stream import Stream
from shoal.common.network import Address

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")

_PATIENCE = 4.0
"""A probe keeps trying this long, by when the coordinator knows of a target that has died."""
_RETRY = 0.5
_AT_ONCE = 64


class Prober:
    def __init__(self, config: AgentConfig, on_findings: Callable[[], None]) -> None:
        self._token, self._on_findings = config.token, on_findings
        is_alone = not config.spec.spans_hosts
        self._chosen, self._flaw = ("", "") if is_alone else _choose(config.host, os.environ)
        # Bound and not listening, they keep their ports from all but a server that asks for one.
        self._master = network.bind(config.spec.listen_host, 0)
        self._port = None if is_alone else network.bind(config.spec.listen_host, 0)
        self._listening_at = ""
        self._probing: tuple[int, asyncio.Task[None]] | None = None
        self._server: asyncio.Server | None = None
        self.endpoint = Endpoint()
        self.findings: Findings | None = None

    async def open(self, host: str) -> None:
        """Only at the address that the worker's peers are given."""
        if self._port and host and host != self._listening_at:
            if self._server:
                self._server.close()
            self._listening_at = host
            with contextlib.suppress(OSError):  # The probes will say that nothing answers there.
                self._server = await asyncio.start_server(
                    self._answer, host, self.endpoint.probe_port, backlog=socket.SOMAXCONN
                )

    def keep(self, host: str) -> None:
        """A replica listens there, so the worker keeps that address under any coordinator."""
        self._chosen, self.endpoint = host, replace(self.endpoint, host=host)

    def close(self) -> None:
        for held in (self._master, self._port, self._server):
            if held:
                held.close()

    def on_welcome(self, stream: Stream) -> None:
        host = self._chosen or (stream.local_host if stream.crosses_hosts else "")
        probe_port = self._port.getsockname()[1] if self._port else 0
        self.endpoint = Endpoint(host, probe_port, self._master.getsockname()[1], self._flaw)
        self.carry_out(None)  # Another coordinator numbers its probes anew.

    def carry_out(self, probe: Probe | None) -> None:
        if self._probing and (probe is None or probe.number != self._probing[0]):
            self._probing[1].cancel()
            self._probing = self.findings = None
        if probe and not self._probing:
            self._probing = probe.number, asyncio.create_task(self._probe(probe))

    async def _probe(self, probe: Probe) -> None:
        turns = asyncio.Semaphore(_AT_ONCE)

        async def in_turn(index: int, address: Address) -> Fault | None:
            async with turns:
                return await self._probe_one(index, address, (probe.host, self.endpoint.probe_port))

        faults = await asyncio.gather(*(in_turn(*target) for target in probe.targets.items()))
        self.findings = Findings(probe.number, tuple(filter(None, faults)))
        self._on_findings()

    async def _probe_one(self, index: int, address: Address, own: Address) -> Fault | None:
        stream = await self._connect(address)
        if isinstance(stream, Obstacle):
            return Fault(index, stream)
        if network.is_ipv6(address[0]) != network.is_ipv6(own[0]):
            stream.close()
            return Fault(index, Obstacle.OTHER_FAMILY)
        try:
            with contextlib.closing(stream):
                stream.send(own)
                async with asyncio.timeout(_PATIENCE + wire.HANDSHAKE_TIMEOUT):
                    obstacle = await stream.receive(Obstacle | None)
        except OSError:
            return Fault(index, Obstacle.SILENCE)
        return obstacle and Fault(index, obstacle, inbound=True)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ignored = contextlib.suppress(OSError, asyncio.CancelledError)
        with contextlib.closing(Stream(reader, writer)) as stream, ignored:
            await stream.admit(self._token)
            async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
                caller = await stream.receive(Address)
            back = await self._connect(caller)
            stream.send(back if isinstance(back, Obstacle) else None)
            if isinstance(back, Stream):
                back.close()

    async def _connect(self, address: Address) -> Stream | Obstacle:
        obstacle = Obstacle.SILENCE
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                while True:
                    try:
                        return await Stream.dial(address, self._token)
                    except OSError as error:
                        obstacle = _classify(error)
                    await asyncio.sleep(_RETRY)
        return obstacle


def _classify(error: OSError) -> Obstacle:
    if isinstance(error, TimeoutError):
        return Obstacle.SILENCE
    if error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return Obstacle.NO_ROUTE
    is_rejected = error.errno in (errno.ECONNREFUSED, errno.EACCES, errno.EPERM)
    return Obstacle.REFUSED if is_rejected else Obstacle.STRANGER


def _choose(address: str, env: Mapping[str, str]) -> tuple[str, str]:
    """The address that the user chose for this worker, if any, and what is wrong with it."""
    interfaces = network.interfaces()
    gloo, nccl = (env.get(name, "") for name in INTERFACE_VARIABLES)
    wrong = ""
    if gloo and not set(gloo.split(",")) <= set(interfaces):
        wrong = f"GLOO_SOCKET_IFNAME={gloo}"
    elif nccl and not nccl.startswith("^"):
        prefixes = tuple(nccl.removeprefix("=").split(","))
        if not any(name.startswith(prefixes) for name in interfaces):
            wrong = f"NCCL_SOCKET_IFNAME={nccl}"
    if address and not network.own_address(address):
        wrong = f"--local-addr {address}"
    if wrong:
        return "", f"{wrong} matches no interface; it has {network.describe_interfaces()}"
    if address:
        return network.own_address(address) or "", ""
    return (interfaces[gloo.partition(",")[0]][0] if gloo else ""), ""
