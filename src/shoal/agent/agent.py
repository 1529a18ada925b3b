"""Carries out the coordinator's orders for one worker, and reports what became of them."""

import asyncio
import contextlib
import secrets
import signal
import socket

from shoal.agent.environment import replica_environment
from shoal.agent.process import ReplicaProcess
from shoal.agent.uplink import Uplink
from shoal.agent.watchdog import Watchdog
from shoal.control.messages import (
    HEARTBEAT,
    AgentConfig,
    Orders,
    ReplicaOrder,
    ReplicaReport,
    WorkerReport,
)
from shoal.control.stream import Stream
from shoal.spawn.client import Spawner


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._spawner = Spawner(config.spec.command, config.spec.working_dir)
        self._uplink = Uplink(config)
        self._address = f"shoal-agent-{secrets.token_hex(16)}"
        # Bound and not listening, it keeps the port from all but a server that asks for it.
        self._master = socket.socket()
        self._master.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._replicas: dict[int, ReplicaProcess] = {}
        self._changed = asyncio.Event()
        self._wants_to_leave = False
        self._reports = 0
        self._orders = -1

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            asyncio.get_running_loop().add_signal_handler(number, self._leave)
        await asyncio.start_unix_server(self._serve_replica, f"\0{self._address}")
        duties = [asyncio.create_task(self._obey()), asyncio.create_task(self._watch_spawner())]
        try:
            done, _ = await asyncio.wait(duties, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self._spawner.close()

    def _leave(self) -> None:
        self._wants_to_leave = True
        self._changed.set()

    async def _obey(self) -> None:
        while stream := await self._uplink.connect():
            if self._master.getsockname()[1] == 0:
                self._master.bind((stream.local_host, 0))
            stream.send(self._report())
            self._uplink.open(stream)
            heartbeat = asyncio.create_task(self._keep_reporting(stream))
            with contextlib.suppress(OSError):
                while not (orders := await stream.receive(Orders)).quit:
                    self._carry_out(orders)
                return
            heartbeat.cancel()
            await stream.close()

    async def _keep_reporting(self, stream: Stream) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), HEARTBEAT)
            self._changed.clear()
            for process in self._replicas.values():
                process.check_progress()
            # A worker with a frozen replica is as good as frozen, and should be treated so.
            if self._wants_to_leave or not any(p.is_frozen() for p in self._replicas.values()):
                stream.send(self._report())
                await stream.drain()

    def _report(self) -> WorkerReport:
        self._reports += 1
        config = self._config
        replicas = tuple(
            self._replicas[slot].report() if slot in self._replicas else ReplicaReport()
            for slot in range(config.spec.replicas_per_worker)
        )
        return WorkerReport(
            config.index,
            config.attempt,
            self._reports,
            replicas,
            self._wants_to_leave,
            self._master.getsockname(),
        )

    def _carry_out(self, orders: Orders) -> None:
        if orders.serial <= self._orders:
            return
        self._orders = orders.serial
        for slot, order in enumerate(orders.replicas):
            running = self._replicas.get(slot)
            if order.launch > (running.launch if running else 0) and not order.stop:
                if running:
                    running.kill()
                running = self._start(slot, order)
            if running and running.launch == order.launch:
                running.assign(order.assignment)
                if order.stop:
                    running.stop()

    def _start(self, slot: int, order: ReplicaOrder) -> ReplicaProcess:
        process = self._replicas[slot] = ReplicaProcess(
            order.launch,
            self._spawner,
            Watchdog(self._config.spec.step_timeout),
            self._changed.set,
            self._uplink.forward,
        )
        host, beacon = self._master.getsockname()[0], process.beacon.name
        process.start(replica_environment(self._config, slot, order, self._address, host, beacon))
        self._changed.set()
        return process

    async def _watch_spawner(self) -> None:
        """Returns if the spawner dies, which takes the replicas with it."""
        readable = asyncio.Event()
        loop = asyncio.get_running_loop()
        while True:
            loop.add_reader(self._spawner.fileno(), readable.set)
            await readable.wait()
            loop.remove_reader(self._spawner.fileno())
            readable.clear()
            try:
                ended = self._spawner.receive()
            except OSError:
                return
            for process in list(self._replicas.values()):
                if process.launch == ended.key:
                    await process.on_ended(ended.code)

    async def _serve_replica(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        link = Stream(reader, writer)
        with contextlib.suppress(OSError, asyncio.CancelledError):
            await link.admit(self._config.token)
            slot, launch = await link.receive(tuple[int, int])
            if (process := self._replicas.get(slot)) and process.launch == launch:
                await process.serve(link)
        writer.close()
