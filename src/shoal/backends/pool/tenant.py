"""One job's side of the pool: it states its claim, takes its share, and gives the rest up."""

from collections.abc import Collection

from msgspec.structs import replace

from shoal.backends.pool.ledger import Ledger
from shoal.backends.pool.policy import Claim, SlotGroup, divide
from shoal.common.units import plural


class Tenant:
    def __init__(self, ledger: Ledger, job: str) -> None:
        self._ledger, self._job = ledger, job
        self._settled_on: object = None
        self._others: list[Claim] = []
        self.share: list[SlotGroup] = []
        """What the job should come to hold."""
        self.held: list[SlotGroup] = []
        """The part of that which no other job holds any more."""
        self.is_known = False
        self.trouble = ""

    def update(
        self, claim: Claim, in_use: Collection[SlotGroup], *, avoid: Collection[SlotGroup] = ()
    ) -> None:
        """A slot group is held for as long as it is `in_use`, whoever should have it. One to
        `avoid` is exchanged if there is a better one."""
        try:
            if (situation := (self._ledger.read(), claim, list(in_use))) == self._settled_on:
                return
            with self._ledger.locked():
                claims = self._ledger.read()
                own = self._settle(claims, claim, in_use, avoid)
                if claims.get(self._job) != own:
                    self._ledger.write(claims | {self._job: own})
        except BlockingIOError:
            return
        except OSError as error:
            self.trouble = f"the pool cannot be used: {error}"
            return
        self.held = [group for group in self.share if group in own.groups]
        self._settled_on, self.is_known, self.trouble = situation, True, ""

    def why_it_waits(self, claim: Claim) -> str:
        room = set(claim.room)
        rivals = [other for other in self._others if not room.isdisjoint(other.room)]
        holders = ", ".join(
            f"{other.job} holds {len(other.groups) * other.width}"
            for other in rivals
            if other.groups
        )
        ahead = [
            o.job
            for o in rivals
            if not o.groups and (-o.priority, o.arrival) < (-claim.priority, claim.arrival)
        ]
        wanted = (
            f"waiting for {plural(claim.least * claim.width, 'slot')} of the pool's {len(room)}"
        )
        why = "; ".join(
            filter(None, (holders, *(f"{job} is ahead in the queue" for job in ahead[:1])))
        )
        return self.trouble or (f"{wanted}: {why}" if why else "")

    def _settle(
        self,
        claims: dict[str, Claim],
        claim: Claim,
        in_use: Collection[SlotGroup],
        avoid: Collection[SlotGroup],
    ) -> Claim:
        earlier = claims.get(self._job)
        if earlier is None or earlier.arrival != claim.arrival:  # Or a deleted job's of this name.
            earlier = replace(claim, assured=len(in_use))
        reserved = (group for group in earlier.groups if group not in avoid)
        is_fixed = claim.is_fixed
        own = replace(
            claim,
            groups=tuple(dict.fromkeys((*in_use, *reserved))),
            assured=earlier.assured if is_fixed else 0,
            micro_batches=claim.micro_batches or earlier.micro_batches,
        )
        self._others = [other for job, other in claims.items() if job != self._job]
        self.share = divide([*self._others, own])[self._job]
        busy = {slot for other in self._others for group in other.groups for slot in group}
        busy.update(*in_use)
        taken = (group for group in self.share if busy.isdisjoint(group))
        return replace(own, groups=(*in_use, *taken), assured=len(self.share) if is_fixed else 0)
