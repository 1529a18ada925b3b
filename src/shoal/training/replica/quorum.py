"""What the members of a new generation settle before they train: a pure decision.

A round is committed only after every member has voted that it holds the result. So after a
failure, either nobody has committed the round in progress and it is done again, or somebody has,
and everyone else holds its result, untouched, and commits too.
"""

from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from shoal.common.network import Address
from shoal.errors import ShoalError
from shoal.training.replica.relay import Route
from shoal.training.state.progress import DIGESTS, Progress, Signature, first_difference

_MOST_DONORS = 16


class QuorumRequest(Struct):
    holds_state: bool
    round: int
    """The first that it has not committed."""
    prepared: bool
    """It holds that round's result."""
    between_steps: bool
    call: int
    needs_progress: bool
    """It has never heard where the job stands."""
    streams: bool
    signature: Signature
    platform: str
    progress: Progress | None
    """Rank 0's; or, if that holds no state, the progress of the checkpoint that it has found."""
    is_overwritten: bool = False
    """A transfer broke off, and left it with neither the job's state nor the script's start."""
    frozen: dict[str, int] = {}
    """A newcomer's checksums of the weights that its script has frozen."""
    copied: dict[str, int] = {}
    """A newcomer's checksums of what it has fetched from the leader ahead."""
    address: Address | None = None
    """Where any other replica can reach it, if there is such a place."""


class Outcome(Enum):
    TRAIN = "train"
    CATCH_UP = "catch up"
    """Those behind run on to the live call, and then all meet again."""
    DISBAND = "disband"


class Quorum(Struct):
    outcome: Outcome
    round: int = 0
    between_steps: bool = False
    progress: Progress | None = None
    newcomers: list[int] = []
    obsolete: list[int] = []
    refusals: dict[int, str] = {}
    mixed_platforms: str = ""
    frozen: dict[str, int] = {}
    copied: dict[str, int] = {}
    """The checksums on which all the newcomers agree."""
    route: Route | None = None
    """For a large state, if more than the leader and one newcomer can take part."""


def decide_quorum(requests: list[QuorumRequest]) -> Quorum:
    lead = requests[0]
    holders = [request for request in requests if request.holds_state]
    newcomers = {rank: request for rank, request in enumerate(requests) if not request.holds_state}
    latest = max((request.round for request in holders), default=0)
    stale = [
        rank for rank, r in enumerate(requests) if r.holds_state and r.round + r.prepared < latest
    ]
    between_steps = all(request.between_steps for request in holders)
    if stale or (holders and newcomers and not (lead.holds_state and between_steps)):
        return Quorum(Outcome.DISBAND, obsolete=stale)
    if not holders and (spoilt := [rank for rank, r in newcomers.items() if r.is_overwritten]):
        return Quorum(Outcome.DISBAND, obsolete=spoilt)
    if not newcomers:
        return Quorum(Outcome.TRAIN, latest, between_steps)

    progress = lead.progress
    assert progress is not None
    if ahead := [rank for rank, request in newcomers.items() if request.call > progress.call]:
        return Quorum(Outcome.DISBAND, obsolete=ahead)  # A script cannot run backwards.
    # Catching up can take long, so a newcomer does most of it on its own time. The second time
    # the others wait, or a job of short calls would never let it in.
    lagging = [r for r in newcomers.values() if r.call < progress.call or r.streams]
    if holders and any(request.needs_progress for request in lagging):
        return Quorum(Outcome.DISBAND, progress=progress)
    if any(request.call < progress.call for request in lagging):
        return Quorum(Outcome.CATCH_UP, progress=progress)

    refusals = {
        rank: difference
        for rank, request in newcomers.items()
        if (difference := _difference(request, lead, f"on rank {rank}" if not holders else "here"))
    }
    if refusals and not holders:  # Nobody can say which of them is right.
        raise ShoalError(next(iter(refusals.values())))
    if refusals:
        return Quorum(Outcome.DISBAND, refusals=refusals)
    others = sorted({request.platform for request in newcomers.values()} - {lead.platform})
    mixed = f"a newcomer runs {others[0]}, and the job {lead.platform}" if others else ""
    receivers = [rank for rank in newcomers if rank]
    frozen = _common([newcomers[rank].frozen for rank in receivers])
    copied = _common([newcomers[rank].copied for rank in receivers])
    return Quorum(
        Outcome.TRAIN,
        latest,
        True,
        progress,
        receivers,
        mixed_platforms=mixed,
        frozen=frozen,
        copied=copied,
        route=_find_route(requests, receivers),
    )


def decide_sharded_quorum(requests: list[QuorumRequest], shards: int) -> list[Quorum]:
    """One for each shard, from the requests of all processes. They differ only in what the
    newcomers need not be sent, and in where those listen."""
    replicas = [requests[start : start + shards] for start in range(0, len(requests), shards)]
    quorum = decide_quorum(
        [replace(own[0], is_overwritten=any(r.is_overwritten for r in own)) for own in replicas]
    )

    def for_shard(own: list[QuorumRequest]) -> Quorum:
        frozen = _common([own[rank].frozen for rank in quorum.newcomers])
        return replace(quorum, frozen=frozen, route=_find_route(own, quorum.newcomers))

    return [quorum, *(for_shard(requests[shard::shards]) for shard in range(1, shards))]


def _find_route(requests: list[QuorumRequest], receivers: list[int]) -> Route | None:
    addresses = {rank: address for rank in receivers if (address := requests[rank].address)}
    holders = [rank for rank, request in enumerate(requests) if request.holds_state] or [0]
    donors = holders[:: -(-len(holders) // _MOST_DONORS)]  # Far apart, so on many hosts.
    if not receivers or len(addresses) < len(receivers) or len(donors) + len(receivers) == 2:
        return None
    return Route(donors, addresses)


def _common(digests: list[dict[str, int]]) -> dict[str, int]:
    return dict(set.intersection(*(set(own.items()) for own in digests))) if digests else {}


def _difference(request: QuorumRequest, lead: QuorumRequest, where: str) -> str | None:
    # On another platform, the same transforms may round differently.
    ignoring = () if request.platform == lead.platform else DIGESTS
    return first_difference(request.signature, lead.signature, (where, "on the leader"), ignoring)
