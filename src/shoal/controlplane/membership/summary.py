"""The core's state as a user would describe it."""

from shoal.common.control.messages import Mode, Phase
from shoal.common.job.status import State
from shoal.controlplane.membership.core import Membership
from shoal.controlplane.membership.roster import Contact, Replica, Worker, count_workers, name_some

PLAIN_AFTER = 5.0
"""A program that has run this long without calling `shoal.join` is shown as running."""

SLOW = 1.5


def is_at_work(core: Membership, worker: Worker, now: float) -> bool:
    replicas = worker.replicas.values()
    return bool(replicas) and all(_is_at_work(core, replica, now) for replica in replicas)


def world_size(core: Membership, now: float) -> int:
    return sum(_is_at_work(core, replica, now) for replica in core.workers.replicas)


def job_state(core: Membership, now: float) -> tuple[State, str]:
    group = core.generations.formed
    working = count_workers([r for r in core.workers.replicas if _is_at_work(core, r, now)])
    missing = [worker for worker in core.workers.staying if not is_at_work(core, worker, now)]
    stall, unsaved, kept = core.stall.message, core.unsaved.message, core.gangs.kept_size
    if core.exit_policy.suspending:
        return State.RUNNING, _joined("suspending after this step", unsaved, stall)
    if not working and any(map(_is_failing_the_job, core.workers.replicas)):
        return State.RUNNING, "stopping on an error"
    absent = [worker for worker in core.workers.staying if not worker.is_present]
    present = len(core.workers.staying) - len(absent)
    if not working and present < kept:
        shortage = f"has {present}, and the program keeps its size of {kept}"
        return State.PENDING, _waiting_for_workers(core, shortage, absent)
    if not working or (group and group.mode is Mode.HOLD):
        shortage = f"has {working}, needs {core.gangs.quorum}"
        return State.PENDING, _waiting_for_workers(core, shortage, missing)
    awaited = f"waiting for {name_some(missing)}" if missing else ""
    return State.RUNNING, _joined(unsaved, stall or awaited)


def _is_failing_the_job(replica: Replica) -> bool:
    failure = replica.status.failure
    return replica.is_running and replica.has_trained and bool(failure and failure.fatal)


def _waiting_for_workers(core: Membership, shortage: str, expected: list[Worker]) -> str:
    if expected:
        cure = f"expecting {name_some(expected)}"
    elif core.spec.rendezvous:
        cure = "add more by the same command"
    else:
        cure = f"add more with `shoal scaleout --name {core.spec.name}`"
    return f"waiting for workers: {shortage}; {cure}"


def _joined(*messages: str) -> str:
    return "; ".join(filter(None, messages))


def worker_states(core: Membership, now: float) -> dict[Worker, tuple[str, str]]:
    """Each worker's status, and a note."""
    paces = [r.progress.pace for r in core.workers.replicas if r.holds_state and r.progress.pace]
    fastest = min(paces, default=0.0)
    return {worker: _worker_state(core, worker, fastest, now) for worker in core.workers.values()}


def _worker_state(core: Membership, worker: Worker, fastest: float, now: float) -> tuple[str, str]:
    if worker.leaving:
        return "LEAVING", ""
    if worker.contact is Contact.SILENT:
        return "SILENT", f"not heard from for {now - worker.heard_at:.0f} s"
    if worker.refusal:
        return "REFUSED", worker.refusal
    if now < worker.start_after:
        return (
            "BACKOFF",
            f"died {worker.crashes} times; next try in {worker.start_after - now:.0f} s",
        )
    if not is_at_work(core, worker, now):
        return "STARTING", ""
    replicas = worker.replicas.values()
    if all(replica.finished for replica in replicas):
        return "SUCCEEDED", ""
    notes = ["leader"] if any(replica.status.rank == 0 for replica in replicas) else []
    slowest = max(replica.progress.pace for replica in replicas)
    if doing := core.stall.awaited.get(worker):
        notes.append(f"waited for: {doing}")
    elif fastest and slowest > SLOW * fastest and not core.stall.is_overdue:
        notes.append(f"slow: {slowest / fastest:.1f} x the fastest's time per micro-batch")
    return "RUNNING", ", ".join(notes)


def _is_at_work(core: Membership, replica: Replica, now: float) -> bool:
    if replica.finished:
        return True
    if not core.exit_policy.uses_shoal:
        known_for = now - replica.launched_at
        return replica.is_running and (core.gangs.started > 1 or known_for > PLAIN_AFTER)
    group = core.generations.formed
    is_member = group is not None and replica in group.ranks
    return is_member and not replica.ended and replica.status.phase is not Phase.GONE


def is_settled(core: Membership, worker: Worker, now: float) -> bool:
    """Whether adding or removing this worker is in effect."""
    if not worker.leaving:
        return is_at_work(core, worker, now)
    groups = core.generations
    regrouped = groups.current is None or groups.current is groups.formed
    return core.workers.get(worker.index) is not worker and regrouped
