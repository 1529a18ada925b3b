"""Whether there is room for a worker that enrols itself, as under `shoal torchrun`."""

import itertools
from dataclasses import dataclass

from shoal.controlplane.membership.roster import Contact, Roster, Worker


@dataclass(frozen=True)
class Opening:
    index: int
    taken_from: Worker | None = None
    """One that has fallen silent, most likely the newcomer's own host before it went down."""


def find_opening(workers: Roster, wish: int, max_workers: int) -> Opening | str:
    """`wish` is an index, or -1 for any. Without an opening, returns what to wait for."""
    if holder := workers.get(wish):
        if _can_be_spared(holder):
            return Opening(wish, holder)
        return f"node rank {wish} is taken, by {holder.node or holder.name}"
    if len(workers.staying) < max_workers:
        free = next(index for index in itertools.count() if index not in workers)
        return Opening(free if wish < 0 else wish)
    if spare := next(filter(_can_be_spared, workers.staying), None):
        return Opening(spare.index, spare)
    return f"the job has its maximum of {max_workers}"


def _can_be_spared(worker: Worker) -> bool:
    return worker.contact is Contact.SILENT and not worker.holds_state
