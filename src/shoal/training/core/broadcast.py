"""`run.broadcast`: the leader's value, on every replica."""

import contextlib
from typing import Any

from shoal.distributed.topic import Broadcasting
from shoal.training.replica.manager import RedoError, ReplicaManager
from shoal.training.state.encoded import Encoded

_Offer = tuple[bool, Encoded | None]
"""Whether the replica led when its script made the value, and the value if it may be needed."""


def broadcast(manager: ReplicaManager, value: Any, *, was_leader: bool) -> Encoded:
    def decide(offers: list[_Offer]) -> Encoded | None:
        chosen = next((encoded for has_led, encoded in offers if has_led), None)
        # A script may give None wherever it does not lead, and that must not pass for the value.
        return chosen or (None if value is None else offers[0][1])

    while True:
        is_needed = was_leader or manager.leads
        offer = was_leader, Encoded.of(value, "run.broadcast's value") if is_needed else None
        with contextlib.suppress(RedoError):
            topic, kinds = Broadcasting(manager.job.progress.step), (_Offer, Encoded | None)
            if result := manager.run_round(topic, offer, decide, kinds):
                return result
            break
    if manager.leads:
        manager.link.note(
            "the leader was lost with the value for run.broadcast, and its successor has None, so "
            "the job goes back to its checkpoint; give every replica a value, and it will not"
        )
    return manager.depart(obsolete=True)
