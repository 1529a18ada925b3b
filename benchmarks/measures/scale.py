"""One coordinator holding many simulated agents, over real connections on loopback."""

import asyncio
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import processes
from benchmarks.measures.interleave import interleave
from benchmarks.report import Row, at_most
from shoal.common.control import messages
from shoal.common.control.stream import Stream
from shoal.common.job.launch import first_term
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.store import FORMAT, JobFolder, JobRecord

FEW, MANY = 100, 1000
ABOUT_LINEAR = 1.5 * MANY / FEW
QUIET_SECONDS = 3
TOKEN = "benchmark"


@dataclass(frozen=True)
class Cost:
    cpu_percent: float
    memory_mib: float
    regroup_ms: float


def measure(repeats: int) -> Iterator[Row]:
    """The coordinator's CPU, memory and regrouping time with 100 and 1,000 agents."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    few, many = interleave(
        [lambda: asyncio.run(_hold(FEW)), lambda: asyncio.run(_hold(MANY))], repeats
    )
    for label, unit, field in (
        ("CPU", "% of a core", "cpu_percent"),
        ("memory for its agents", "MiB", "memory_mib"),
        ("regrouping after a death", "ms", "regroup_ms"),
    ):
        ours, theirs = ([getattr(cost, field) for cost in costs] for costs in (many, few))
        label = f"Coordinator with {MANY:,} agents, {label}"
        yield Row(label, unit, ours, f"{FEW} agents", theirs, at_most(ABOUT_LINEAR))


class SimulatedAgent:
    """Its replica is ready at once, and joins whatever group it is put in."""

    def __init__(self, index: int, attempt: int, stream: Stream) -> None:
        self.stream = stream
        self.group_size = 0
        self.joined_at = 0.0
        self._identity = index, attempt
        self._serial = self._launch = 0
        self._replica_status = messages.ReplicaStatus(messages.Phase.READY)
        stream.send(messages.Hello(index, attempt))

    async def obey(self) -> None:
        while True:
            message = await self.stream.receive(messages.ToAgent)
            if not isinstance(message, messages.Orders):
                continue
            order = message.replicas[0]
            self._launch = order.launch
            if (new := order.assignment) and new.rank is not None:
                self.group_size, self.joined_at = new.size, time.monotonic()
                self._replica_status = messages.ReplicaStatus(
                    messages.Phase.TRAINING, generation=new.generation, rank=new.rank
                )
            self._report()

    async def beat(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(messages.HEARTBEAT)

    def _report(self) -> None:
        self._serial += 1
        replica = messages.ReplicaReport(self._launch, self._replica_status)
        self.stream.send(messages.WorkerReport(*self._identity, self._serial, (replica,)))


async def _hold(size: int) -> Cost:
    with tempfile.TemporaryDirectory() as home:
        folder = JobFolder(Path(home, "scale"))
        spec = JobSpec(name="scale", command=("none",), working_dir=home, workers=size)
        status = JobStatus.first(spec, str(folder.output))
        folder.create(JobRecord(FORMAT, spec, TOKEN, {}), status, first_term(spec.name, 0, size))
        coordinator = await asyncio.create_subprocess_exec(
            *processes.program("coordinator", folder.path), stdout=asyncio.subprocess.PIPE
        )
        try:
            return await _observe(coordinator, folder, size)
        finally:
            coordinator.kill()
            await coordinator.wait()


async def _observe(coordinator: asyncio.subprocess.Process, folder: JobFolder, size: int) -> Cost:
    assert coordinator.stdout is not None
    wanted = [(await coordinator.stdout.readline()).split() for _ in range(size)]
    term, process = folder.read_term(), psutil.Process(coordinator.pid)
    assert term is not None
    memory = process.memory_info().rss
    agents, duties = [], []
    for index, attempt in wanted:
        agent = SimulatedAgent(
            int(index), int(attempt), await Stream.dial(term.addresses[0], TOKEN)
        )
        agents.append(agent)
        duties += [asyncio.create_task(agent.obey()), asyncio.create_task(agent.beat())]
    await _until(lambda: folder.read_status().world_size == size)

    process.cpu_percent()
    await asyncio.sleep(QUIET_SECONDS)
    cpu, memory = process.cpu_percent(), process.memory_info().rss - memory

    died = time.monotonic()
    agents.pop().stream.close()
    await _until(lambda: all(agent.group_size == size - 1 for agent in agents))
    regroup = max(agent.joined_at for agent in agents) - died
    for duty in duties:
        duty.cancel()
    await asyncio.gather(*duties, return_exceptions=True)
    for agent in agents:
        agent.stream.close()
    return Cost(cpu, memory / 2**20, regroup * 1000)


async def _until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(processes.TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)
