"""Which replicas train together.

A generation is one numbered list of members. Safety does not rest on these choices: replicas
check each other's positions whenever they meet. What is decided here is that a job moves on, and
that it never lets go of the last copy of its state without a checkpoint.
"""

from dataclasses import dataclass
from functools import cached_property

from shoal.common.control.messages import Assignment, Mode, Phase
from shoal.controlplane.membership.roster import START_GRACE, Replica, count_workers
from shoal.controlplane.membership.timer import Timer

REPORT_GRACE = 0.25
"""Agents report apart, so what one says of a broken group may come before what explains it."""


@dataclass(frozen=True, eq=False)
class Generation:
    number: int
    members: tuple[Replica, ...]
    mode: Mode
    save_at: int | None

    @cached_property
    def ranks(self) -> dict[Replica, int]:
        return {member: rank for rank, member in enumerate(self.members)}

    def has_formed(self) -> bool:
        return all(self._says(member, Phase.TRAINING) for member in self.members)

    def was_given_up(self) -> bool:
        return any(self._says(member, Phase.STALLED, Phase.READY) for member in self.members)

    def has_lost_a_member(self) -> bool:
        return not all(
            (member.holds_state or member.is_ready) and member.worker.is_present
            for member in self.members
        )

    def may_have_unknown_holders(self) -> bool:
        """Some have met, so a newcomer that is yet to report may have got the state there."""
        return any(self._says(m, Phase.TRAINING, Phase.STALLED) for m in self.members) and any(
            m.is_ready and m.worker.is_present and m.status.generation < self.number
            for m in self.members
        )

    def _says(self, member: Replica, *phases: Phase) -> bool:
        return member.status.generation == self.number and member.status.phase in phases


class Generations:
    def __init__(self, min_workers: int, first_number: int) -> None:
        self._min_workers = min_workers
        self._first_number = self._number = first_number
        self.current: Generation | None = None
        self.formed: Generation | None = None
        """The newest that all its members joined."""
        self._occupied: list[Generation] = []
        """Those that a replica may still be waiting in."""
        self._void: tuple[int, ...] = ()
        self._has_unknown_past = False
        self._timer = Timer()
        self._first_ready_at: float | None = None
        """Of the newcomers that wait for others."""
        self._has_concluded = False
        self.stalls = 0
        """Generations in a row that broke though all their members were alive."""

    def follow_on_from(self, number: int) -> None:
        """A replica has been in that generation, under a coordinator that left no record."""
        if number > self._number:
            self._first_number = self._number = number
            self._has_unknown_past = True

    def conclude(self) -> None:
        """A leader has run the script's ending. A replica that missed the last commit must not
        regroup now: it would lead, and run the ending again."""
        self._has_concluded = True

    def notice_formation(self) -> bool:
        """Whether the current generation has formed since the last call."""
        if self.current is None or self.current is self.formed or not self.current.has_formed():
            return False
        self.formed = self.current
        self._occupied = [self.current]
        return True

    def advance(
        self,
        replicas: list[Replica],
        now: float,
        *,
        stopping: bool,
        save_at: int | None,
        all_known: bool,
        saved: tuple[int, int] | None = None,
    ) -> None:
        """Start a new generation if the current one is not the one that the job should have."""
        self._void = tuple(past.number for past in self._occupied if past.has_lost_a_member())
        if self.formed is None and (self._void or self._has_unknown_past or not all_known):
            # Who was in an earlier coordinator's groups is not known, so any loss voids them.
            numbers = {replica.status.generation for replica in replicas if replica.holds_state}
            self._void += tuple(sorted(n for n in numbers if n <= self._first_number))
        current = self.current
        lost = current is not None and current.number in self._void
        given_up = current is not None and current.was_given_up()
        if current and current is not self.formed:
            if not lost and not given_up:
                return  # One change at a time, or a stream of them would starve a state transfer.
            if current.may_have_unknown_holders() and not self._timer.has_lasted(REPORT_GRACE, now):
                return  # A holder that sat out the recovery would fall behind, and be restarted.

        reachable = [replica for replica in replicas if replica.worker.is_present]
        if any(replica.holds_state for replica in replicas):
            # Mid-step there is no state fit to hand over, so newcomers sit out a recovery.
            admit = not lost and not given_up and not self._expects_more(reachable, now)
            members, mode = self._carry_on(reachable, stopping, admit=admit)
        else:
            members = [] if stopping else self._start_afresh(replicas, now, saved)
            mode = Mode.TRAIN
        if not members:
            self.current = None
            return
        if current and (list(current.members), current.mode) == (members, mode):
            if given_up and not self._timer.has_lasted(REPORT_GRACE, now):
                return
            if not given_up and current.save_at == save_at:
                return
            self.stalls += given_up
        self._number += 1
        self.current = Generation(self._number, tuple(members), mode, save_at)
        self._occupied.append(self.current)
        self._timer.reset()

    def assignment(self, replica: Replica) -> Assignment | None:
        if self.current is None:
            return None
        rank = None if self._has_concluded else self.current.ranks.get(replica)
        leader = self.current.members[0]
        # Not before it has said where it stalled, which shows whether it went on too far.
        is_left_behind = self._has_concluded and replica.status.phase is Phase.STALLED
        return Assignment(
            generation=self.current.number,
            rank=rank,
            size=len(self.current.members),
            leader=(leader.worker.host, leader.status.port),
            mode=self.current.mode,
            dismissed=is_left_behind or (rank is None and replica.worker.leaving is not None),
            void=self._void,
            save_at=self.current.save_at,
            host=replica.worker.host,
        )

    def _expects_more(self, reachable: list[Replica], now: float) -> bool:
        """Every admission stops the job. So while that trains on undisturbed, a newcomer waits for
        others that are starting, at most as long again as it took to start itself."""
        staying = [r for r in reachable if not r.ended and not r.worker.leaving]
        ready = [r for r in staying if r.is_ready]
        if not ready:
            self._first_ready_at = None
            return False
        if self._first_ready_at is None:
            self._first_ready_at = now
        start_up = self._first_ready_at - min(r.launched_at for r in ready)
        return (
            now - self._first_ready_at < min(start_up, START_GRACE)
            and any(r.status.phase is Phase.STARTING for r in staying)
            and self.current is not None
            and self.current.mode is Mode.TRAIN
            and not any(member.worker.leaving for member in self.current.members)
        )

    def _carry_on(
        self, reachable: list[Replica], stopping: bool, *, admit: bool
    ) -> tuple[list[Replica], Mode]:
        holders = sorted((r for r in reachable if r.holds_state), key=self._seniority)
        stayers = [r for r in holders if not r.worker.leaving]
        ready = [r for r in reachable if r.is_ready and not r.worker.leaving]
        newcomers = ready if admit and holders else []
        if stopping or not (stayers or ready):
            return holders, Mode.STOP
        if not stayers:  # The last holders hand over before they go.
            return holders + newcomers, Mode.HOLD
        members = stayers + newcomers
        return members, Mode.TRAIN if count_workers(members) >= self._min_workers else Mode.HOLD

    def _start_afresh(
        self, replicas: list[Replica], now: float, saved: tuple[int, int] | None
    ) -> list[Replica]:
        """A group with no state, which starts afresh or from its leader's furthest checkpoint."""
        if any(not r.ended and r.status.phase is Phase.GONE for r in replicas):
            return []  # It may still be writing the checkpoint to start from.
        staying = [r for r in replicas if not r.worker.leaving]
        ready = [r for r in staying if r.is_ready and r.worker.is_present]
        if count_workers(ready) < self._min_workers:
            self._timer.reset()
            return []
        if len(ready) < len(staying) and not self._timer.has_lasted(START_GRACE, now):
            return []
        if saved is None:
            return ready
        ready.sort(key=lambda replica: replica.worker.saved < saved)
        return ready if ready[0].worker.saved >= saved else []

    def _seniority(self, holder: Replica) -> tuple[bool, int, int]:
        """Members keep their order, so the leader changes only when it goes."""
        if self.current and holder in self.current.ranks:
            return False, 0, self.current.ranks[holder]
        return True, -holder.status.generation, holder.status.rank or 0
