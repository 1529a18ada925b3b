"""Carries out the coordinator's orders for one worker, and reports what became of them."""

import asyncio
import contextlib
import functools
import os
import secrets
import signal
import socket
import traceback
from pathlib import Path

from shoal.common.control.messages import (
    HEARTBEAT,
    LEFT_ON_A_SIGNAL,
    FromReplica,
    GetStacks,
    Hello,
    Note,
    Orders,
    Output,
    ReplicaOrder,
    ReplicaReport,
    Shutdown,
    Stacks,
    Welcome,
    WorkerReport,
)
from shoal.common.control.stream import Stream
from shoal.common.control.waiting import wait_for_event
from shoal.common.job import log, output, processes, saved
from shoal.common.spawn.client import Spawner
from shoal.common.spawn.protocol import Ready
from shoal.controlplane.agent.discovery import Discovery
from shoal.controlplane.agent.environment import ReplicaEnvironment
from shoal.controlplane.agent.launch_style import LaunchStyle
from shoal.controlplane.agent.probes import Prober
from shoal.controlplane.agent.process import ReplicaProcess
from shoal.controlplane.agent.replica import Replica
from shoal.controlplane.agent.uplink import Uplink
from shoal.controlplane.agent.watchdog import Watchdog
from shoal.errors import EXIT_DEPARTED

ORPHANED_AFTER = 3
"""Liveness timeouts without a coordinator, which is longer than a successor takes."""

_LOOK_EVERY = 1.0


class Agent:
    def __init__(self, discovery: Discovery, launch_style: LaunchStyle | None = None) -> None:
        self._discovery, self._launch_style = discovery, launch_style or LaunchStyle()
        config = self._config = discovery.config
        self._spawner = Spawner(config.spec.command, config.spec.working_dir)
        self._uplink = Uplink(discovery, self._hello)
        self._changed = asyncio.Event()
        self._prober = Prober(config, self._changed.set)
        self._address = f"shoal-agent-{secrets.token_hex(16)}"
        self._replicas: dict[int, Replica] = {}
        self._index = config.index
        self._signals: list[int] = []
        self._calls = self._reports = 0
        self._orders = -1
        self._is_warming = True
        self._saved: tuple[int, int] | None = None
        self._shares_output = True
        self._looking = asyncio.Lock()

    async def run(self) -> Shutdown:
        """Returns why the worker ended, once nothing of it is left."""
        for number in self._launch_style.stop_signals:
            asyncio.get_running_loop().add_signal_handler(number, self._leave, number)
        server = await asyncio.start_unix_server(self._serve_replica, f"\0{self._address}")
        duties = (
            self._follow_orders(),
            self._keep_watch(),
            self._watch_spawner(),
            self._watch_output(),
        )
        try:
            done, _ = await asyncio.wait(
                map(asyncio.create_task, duties), return_when=asyncio.FIRST_COMPLETED
            )
            return done.pop().result()
        except Exception as error:
            # Now, since the coordinator kills an agent that has hung up.
            self._uplink.send(Output("err", traceback.format_exc().rstrip()))
            name = self._config.spec.worker_name(self._index)
            self._uplink.send(Note(f"the agent of {name} crashed: {error!r}"))
            raise
        finally:
            self._spawner.close()
            self._prober.close()
            self._uplink.close()
            server.close()

    @property
    def _processes(self) -> list[ReplicaProcess]:
        return [process for replica in self._replicas.values() for process in replica.processes]

    def _leave(self, number: int) -> None:
        self._signals.append(number)
        self._changed.set()

    def _hello(self) -> Hello:
        self._calls += 1
        spec = self._discovery.config.spec
        return Hello(
            self._index,
            self._config.attempt,
            self._calls,
            socket.gethostname(),
            processes.identify(os.getpid()),
            spec.name if self._replicas else "",
            (spec.min_workers, spec.max_workers),
        )

    async def _follow_orders(self) -> Shutdown:
        while True:
            message = await self._uplink.receive()
            if isinstance(message, Orders):
                await self._prober.open(message.host)
                self._carry_out(message)
                continue
            if isinstance(message, GetStacks):
                running = self._processes
                texts = await asyncio.gather(*(process.read_stack() for process in running))
                self._uplink.send(
                    Stacks([(p.rank, t) for p, t in zip(running, texts, strict=True)])
                )
                continue
            self._discovery.on_message(message)
            if isinstance(message, Shutdown):
                return message
            if isinstance(message, Welcome) and self._uplink.stream:
                self._index, self._orders = message.index, -1
                self._prober.on_welcome(self._uplink.stream)
                self._uplink.send(self._report())

    async def _keep_watch(self) -> Shutdown:
        """Returns if the worker is told to stop, and has no coordinator to arrange that with."""
        orphaned_after = ORPHANED_AFTER * self._config.spec.liveness_timeout
        while True:
            await wait_for_event(self._changed, HEARTBEAT)
            self._changed.clear()
            absent_for = self._uplink.absent_for
            for process in self._processes:
                process.check_progress()
                process.tell_orphaned(absent_for > orphaned_after)
            if self._signals and not self._uplink.is_open:
                if not self._replicas or absent_for > orphaned_after + self._launch_style.grace:
                    return Shutdown(LEFT_ON_A_SIGNAL, EXIT_DEPARTED)
            elif self._signals or not any(p.is_frozen() for p in self._processes):
                # A worker with a frozen replica is as good as frozen, and should be treated so.
                self._uplink.send(self._report())
            if self._signals.count(signal.SIGINT) > 1:  # Only a person repeats this one.
                return Shutdown("was interrupted", 128 + signal.SIGINT)

    def _report(self) -> WorkerReport:
        self._reports += 1
        replicas = tuple(
            self._replicas[slot].report() if slot in self._replicas else ReplicaReport()
            for slot in range(self._config.spec.replicas_per_worker)
        )
        return WorkerReport(
            self._index,
            self._config.attempt,
            self._reports,
            replicas,
            bool(self._signals),
            self._prober.endpoint,
            self._prober.findings,
            self._is_warming,
            self._saved,
            self._shares_output,
        )

    def _carry_out(self, orders: Orders) -> None:
        if orders.serial <= self._orders:
            return
        self._orders = orders.serial
        self._prober.carry_out(orders.probe)
        for slot, order in enumerate(orders.replicas):
            running = self._replicas.get(slot)
            if order.launch > (running.launch if running else 0):
                if running:
                    running.kill()
                running = self._start(slot, order)
            if running and running.launch == order.launch:
                running.assign(order.assignment)
                if order.stop:
                    running.stop(self._launch_style.grace)

    def _start(self, slot: int, order: ReplicaOrder) -> Replica:
        config = self._discovery.config
        shards, placement = config.spec.shards, order.placement

        def on_change() -> None:
            replica.on_change()
            self._changed.set()

        processes = [
            ReplicaProcess(
                order.launch * shards + shard,
                placement.rank,
                self._spawner,
                Watchdog(config.spec.step_timeout),
                on_change,
                functools.partial(self._forward, slot),
            )
            for shard in range(shards)
        ]
        replica = self._replicas[slot] = Replica(order.launch, processes)
        self._changed.set()
        if order.stop:  # The order to start it was lost, and the coordinator awaits its end.
            for process in processes:
                process.end_unstarted()
            return replica
        if placement.is_host_final:
            self._prober.keep(placement.host)
        variables = ReplicaEnvironment(
            config, self._index, self._address, self._discovery.default_output
        )
        for own, process in enumerate(processes, start=slot * shards):
            pages = process.progress_page.name, process.traits_page.name
            env = variables.environment(own, process.launch, placement, *pages)
            process.start(self._launch_style.prepare(config.spec, own, placement, env), env)
        return replica

    async def _forward(self, slot: int, message: Output | FromReplica) -> None:
        first = self._replicas[slot].processes[0]
        rank = first.rank
        # Whoever has seen a program's output may ask for a resize that its traits forbid.
        if first.status is None and first.read_traits():
            self._uplink.send(self._report())
        if isinstance(message, Output):
            if style := self._config.spec.conventions.line_prefix:
                text = log.with_rank(message.text, rank, message.stream, is_timed=style != "rank")
                message = Output(message.stream, text)
            self._launch_style.show(slot, rank, message)
        if not self._uplink.is_open and isinstance(message, Note):
            self._launch_style.show(slot, rank, Output("err", f"shoal: {message.text}"))
        await self._uplink.forward(message)

    async def _watch_spawner(self) -> Shutdown:
        """Returns if the spawner dies, which takes the replicas with it."""
        readable = asyncio.Event()
        loop = asyncio.get_running_loop()
        while True:
            loop.add_reader(self._spawner.fileno(), readable.set)
            await readable.wait()
            loop.remove_reader(self._spawner.fileno())
            readable.clear()
            try:
                news = self._spawner.receive()
            except OSError:
                return Shutdown("lost the process that starts its replicas")
            if isinstance(news, Ready):
                self._is_warming = False
                self._changed.set()
                continue
            await self._look_at_output()  # Its last checkpoint is reported with its end.
            for process in self._processes:
                if process.launch == news.key:
                    await process.on_ended(news.code)

    async def _watch_output(self) -> Shutdown:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if any(process.may_save for process in self._processes):
                await self._look_at_output()

    async def _look_at_output(self) -> None:
        """Hosts that do not share the output folder have different checkpoints."""
        spec = self._discovery.config.spec
        if spec.spans_hosts and not output.is_url(spec.output_dir or ""):
            folder = Path(spec.output_dir or self._discovery.default_output)
            with contextlib.suppress(TimeoutError):  # A disk that hangs must not hold up reports.
                async with asyncio.timeout(spec.liveness_timeout / 2):
                    # Until the thread ends, or such a disk would use up the shared threads.
                    await self._looking.acquire()
                    look = asyncio.create_task(asyncio.to_thread(_look_at, folder, spec.lock_owner))
                    look.add_done_callback(lambda _: self._looking.release())
                    self._shares_output, self._saved = await asyncio.shield(look)

    async def _serve_replica(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        link = Stream(reader, writer)
        with contextlib.suppress(OSError, asyncio.CancelledError):
            await link.admit(self._config.token)
            launch = await link.receive(int)
            await self._look_at_output()
            if process := next((p for p in self._processes if p.launch == launch), None):
                await process.serve(link)
        link.close()


def _look_at(folder: Path, owner: str) -> tuple[bool, tuple[int, int] | None]:
    return output.is_shared(str(folder), owner), saved.furthest_in(folder)
