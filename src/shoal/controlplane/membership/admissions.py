"""No worker joins before it and the others have shown that they reach each other.

One set of candidates is tested at a time. Each probes one agent on every other host, in both
directions. The same test settles who must go when the members of a group lose each other.
"""

from collections import Counter
from dataclasses import dataclass

from shoal.common.control.messages import Fault, Obstacle, Probe
from shoal.common.network import format_address, is_loopback
from shoal.controlplane.membership.roster import Worker

FIRST_RETRY = 1.0
LONGEST_RETRY = 30.0

_CHOOSE = "or set GLOO_SOCKET_IFNAME on each host to an interface that they share"
_DIAGNOSES = {
    Obstacle.REFUSED: (
        "the connection is refused. A firewall probably rejects it; allow all TCP between the "
        f"hosts, {_CHOOSE}"
    ),
    Obstacle.SILENCE: (
        "nothing answers. A firewall probably drops the packets; allow all TCP between the "
        f"hosts, {_CHOOSE}"
    ),
    Obstacle.NO_ROUTE: (
        f"there is no route. The hosts are probably on different networks; add a route, {_CHOOSE}"
    ),
    Obstacle.STRANGER: (
        "something else answers. Two hosts probably have that address, as with a container "
        f"bridge; give each its own, {_CHOOSE}"
    ),
    Obstacle.OTHER_FAMILY: (
        "one of them uses IPv4 and the other IPv6, which gloo and NCCL cannot mix; let all reach "
        f"the coordinator by one kind, {_CHOOSE}"
    ),
}
_LOOPBACK = (
    "that is a loopback address, which no other host can use; unset GLOO_SOCKET_IFNAME and "
    "--local-addr, or point them at a real interface"
)


@dataclass(frozen=True)
class _Candidate:
    attempt: int
    probe: Probe
    targets: dict[int, tuple[Worker, int]]
    """Each with its attempt."""


@dataclass(frozen=True)
class _BrokenLink:
    prober: Worker
    target: Worker
    fault: Fault

    def explain(self) -> str:
        caller, callee = self.prober, self.target
        if self.fault.inbound:
            caller, callee = callee, caller
        is_private = is_loopback(callee.host) and not is_loopback(caller.host)
        return (
            f"{_whole_name(caller)} cannot reach {_whole_name(callee)} at "
            f"{format_address((callee.host, callee.endpoint.probe_port))}: "
            + (_LOOPBACK if is_private else _DIAGNOSES[self.fault.obstacle])
        )


class Admissions:
    def __init__(self) -> None:
        self._candidates: dict[Worker, _Candidate] = {}
        self._number = 0
        self._retries: dict[Worker, tuple[float, float]] = {}
        """When a refused worker is tried next, and after how long a wait."""

    def probe_for(self, worker: Worker) -> Probe | None:
        candidate = self._candidates.get(worker)
        return candidate.probe if candidate and candidate.attempt == worker.attempt else None

    def advance(
        self, workers: list[Worker], now: float, doubted: list[Worker] | None = None
    ) -> dict[Worker, str]:
        """Admit those that have passed, and return those that have failed, with the reason.

        `doubted` are members, most senior first, that seem to have lost each other.
        """
        refusals = self._conclude()
        if not self._candidates:
            waiting = [
                worker
                for worker in workers
                if worker.is_connected and not (worker.admitted or worker.leaving)
                if worker not in refusals and now >= self._retries.get(worker, (0, 0))[0]
            ]
            refusals |= {w: f"on {w.node}, {w.endpoint.flaw}" for w in waiting if w.endpoint.flaw}
            self._open(doubted or [w for w in waiting if w not in refusals], workers)
            refusals |= self._conclude()
        self._retries = {w: at for w, at in self._retries.items() if w.refusal and not w.leaving}
        for worker in refusals:
            wait = min(2 * self._retries.get(worker, (0, FIRST_RETRY / 2))[1], LONGEST_RETRY)
            self._retries[worker] = now + wait, wait
            worker.admitted = False
        return refusals

    @property
    def is_busy(self) -> bool:
        return bool(self._candidates)

    def _open(self, candidates: list[Worker], workers: list[Worker]) -> None:
        if not candidates:
            return
        self._number += 1
        examined = set(candidates)
        hosts = {w.host: w for w in workers if w.is_present and w not in examined}
        for worker in candidates:
            others = [other for host, other in hosts.items() if host != worker.host]
            addresses = {other.index: (other.host, other.endpoint.probe_port) for other in others}
            targets = {other.index: (other, other.attempt) for other in others}
            probe = Probe(self._number, worker.host, addresses)
            self._candidates[worker] = _Candidate(worker.attempt, probe, targets)
            hosts.setdefault(worker.host, worker)

    def _conclude(self) -> dict[Worker, str]:
        """Those that fell silent meanwhile prove nothing, about themselves or about others."""
        candidates = {w: e for w, e in self._candidates.items() if _is_still_there(w, e.attempt)}
        broken = []
        for worker, candidate in candidates.items():
            if not candidate.targets:
                continue
            if worker.findings is None or worker.findings.probe != candidate.probe.number:
                return {}
            for fault in worker.findings.faults:
                if (found := candidate.targets.get(fault.target)) and _is_still_there(*found):
                    broken.append(_BrokenLink(worker, found[0], fault))
        self._candidates = {}
        refusals: dict[Worker, str] = {}
        while broken:  # The fewest go, and among equals the latest to come.
            counts = Counter(w for b in broken for w in (b.prober, b.target))
            culprit = max(reversed(candidates), key=counts.__getitem__)
            reason = next(b for b in broken if culprit in (b.prober, b.target)).explain()
            refusals |= {worker: reason for worker in candidates if worker.host == culprit.host}
            broken = [b for b in broken if refusals.keys().isdisjoint((b.prober, b.target))]
        for worker in candidates.keys() - refusals.keys():
            worker.admitted, worker.refusal = True, ""
        return refusals


class Standstill:
    """Notices members that all wait for each other, which no death or silence explains."""

    def __init__(self, timeout: float) -> None:
        self._timeout = self._wait = timeout
        self._position: object = None
        self._since = 0.0

    def is_suspicious(self, position: object, *, all_wait: bool, now: float) -> bool:
        """True now and then, ever more rarely, for as long as nothing moves."""
        if position != self._position or not all_wait:
            self._position, self._since, self._wait = position, now, self._timeout
        if now - self._since < self._wait:
            return False
        self._since, self._wait = now, min(2 * self._wait, max(LONGEST_RETRY, self._timeout))
        return True


def _is_still_there(worker: Worker, attempt: int) -> bool:
    return worker.is_connected and worker.attempt == attempt


def _whole_name(worker: Worker) -> str:
    return f"{worker.name} on {worker.node}"
