"""A replica's place in its job: the group that it is in, and rounds that outlast a change of it."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from msgspec.structs import replace

from shoal.common.control.messages import Assignment, Mode, Phase
from shoal.common.control.progress_page import Activity
from shoal.distributed.communicator import Communicator
from shoal.distributed.group import Group, PeerListener
from shoal.distributed.plan import Plan, make_plan
from shoal.distributed.shared_memory import Mappings
from shoal.distributed.shares import Balancer
from shoal.distributed.topic import AnyTopic, Regrouping, Stopping
from shoal.distributed.transport import SetupError
from shoal.errors import EXIT_DEPARTED, ShoalError, UnfitError
from shoal.training.replica.checkpoint_manager import CheckpointManager
from shoal.training.replica.job_state import JobState
from shoal.training.replica.link import Link
from shoal.training.replica.precopy import PrecopySource
from shoal.training.replica.quorum import Outcome, Quorum, QuorumRequest, decide_sharded_quorum
from shoal.training.replica.state_transfer import StateTransfer
from shoal.training.state.progress import Progress

R = TypeVar("R")
V = TypeVar("V")

_SAVE_STAGGER = 0.25
_LONGEST_STAGGER = 5.0

logger = logging.getLogger(__name__)


class RedoError(Exception):
    """The group changed before the round was committed. Do its work again, in the new group."""


class ReplicaManager:
    def __init__(
        self,
        link: Link,
        job: JobState,
        checkpoints: CheckpointManager,
        peer_listener: PeerListener | None,
    ) -> None:
        self.link = link
        self.job, self.checkpoints, self.shards = job, checkpoints, job.shards
        self.transfer = StateTransfer(job, checkpoints, link)
        self.holds_state = False
        self.departed = False
        self.round = 0
        self.rank, self.size = 0, 1
        self.paces: tuple[float, ...] = (1.0,)
        self.balancer = Balancer(1)
        self.micro_batches = 0
        self._peer_listener = peer_listener
        # A newcomer is told only where the leader's first process listens.
        self._precopy_listener = peer_listener if self.shards.size == 1 else None
        self._precopy = (
            PrecopySource(job.state, self._precopy_listener) if self._precopy_listener else None
        )
        self._host = ""
        self._generation = 0
        self._mode = Mode.TRAIN
        self._group: Group | None = None
        self._communicator: Communicator | None = None
        self._mappings = Mappings()
        self._change_is_due = False
        self._is_aligned = False
        """Whether all members are known to be headed for the same boundary between steps."""
        self._knows_progress = False
        self._call = 0
        self._streams = False
        if self.shards.size == 1:  # One process cannot save a sharded state by itself.
            link.on_isolated = self._save_last_copy

    @property
    def leads(self) -> bool:
        """Whether this is the first process of rank 0."""
        return self.rank == self.shards.rank == 0

    @property
    def processes(self) -> int:
        return self.size * self.shards.size

    @property
    def group(self) -> Group:
        """Of this process, and the same shard of each other replica."""
        assert self._group is not None
        return self._group

    def communicator(self, device: torch.device) -> Communicator:
        """Collective, the first time in each generation."""
        if self._communicator is None or self._communicator.device != device:
            host = self._host or self.group.local_host
            self.close_communicator()
            try:
                self._communicator = Communicator(self.group, device, host, self._mappings)
            except SetupError as error:
                if error.rank == self.rank:
                    raise UnfitError(str(error)) from error
                raise
        return self._communicator

    def is_connected(self, device: torch.device) -> bool:
        """Whether gradients can be exchanged with no further set-up."""
        return self.size == 1 or bool(self._communicator and self._communicator.device == device)

    def plan(self, micro_batches: int, *, can_move: bool) -> Plan:
        """Shares that `can_move` cheaply are fitted to the hosts, once those are known."""
        order = self._communicator.order if self._communicator and can_move else ()
        return make_plan(micro_batches, self.paces, order)

    def turns(self, share: range) -> range:
        """This process's micro-batches. All of a replica's have equally many, so the last may lie
        beyond the share."""
        shard, shards = self.shards.rank, self.shards.size
        return range(share.start + shard, share.stop + shard, shards)

    def close_communicator(self) -> None:
        if self._communicator:
            self._communicator.close()
        self._communicator = None

    # Joining.

    def enter(self, call: int, get_ready: Callable[[], None] | None, *, streams: bool) -> bool:
        """Arrive at a top-level call. True once this replica holds the job's state there, False
        if the job has finished that call. `get_ready` runs only while nobody waits for it."""
        self._call, self._streams = call, streams
        self.transfer.frozen = {}  # The script has run on since.
        if self._precopy:
            self._precopy.begin_call()
        while not self.holds_state:
            if call < self.job.progress.call:
                return False
            if self._group is None:
                if get_ready:
                    get_ready()
                if self._peer_listener:
                    self.transfer.prepare_to_receive(self._precopy_listener)
                self.link.publish(phase=Phase.READY)
            with self.link.progress_page.doing(Activity.WAITING):
                self._try_for_quorum(time.monotonic(), prepared=False, between_steps=True)
        return True

    # Rounds.

    def run_round(
        self,
        topic: AnyTopic,
        report: R,
        decide: Callable[[list[R]], V],
        kinds: tuple[Any, Any],
        finish: Callable[[V], None] | None = None,
        began_at: float | None = None,
    ) -> V:
        """A two-phase commit: reports, the leader's verdict, whatever `finish` moves, and a vote.
        Either every surviving member returns the same verdict, or every one raises RedoError."""
        began_at = began_at or time.monotonic()

        def with_flag(reports: list[tuple[bool, R]]) -> tuple[bool, V]:
            return any(flag for flag, _ in reports), decide([body for _, body in reports])

        latest = self.link.assignment
        heard_of_change = latest is not None and latest.generation > self._generation
        flagged = tuple[bool, kinds[0]], tuple[bool, kinds[1]]  # type: ignore[valid-type]
        prepared, number = False, self.round
        try:
            with self.link.progress_page.doing(Activity.WAITING):
                ballot = heard_of_change, report
                change, verdict = self.shards.agree_with(
                    self.group, topic, ballot, with_flag, flagged
                )
                with self.link.expecting_progress("the exchange"):
                    if finish:
                        self.link.progress_page.show_activity(Activity.EXCHANGING)
                        self._together(lambda: finish(verdict))
                    prepared = True
                    self._together(self._vote)
        except ConnectionError as error:
            self._recover(error, began_at, prepared=prepared)
            if self.round == number:  # If the new quorum has moved it on, the round is committed.
                raise RedoError from None
        else:
            self.round += 1  # The commit: every member has voted that it holds the result.
            self._change_is_due |= change
            self._is_aligned = True
        logger.debug("committed round %d, %s", number, topic)
        self.link.progress_page.show_rounds(self.round)
        return verdict

    def barrier(self, topic: AnyTopic, leader_first: Callable[[], object] | None = None) -> None:
        """Returns when every member is here, and a leader has been through `leader_first`."""
        while True:
            if leader_first and self.rank == 0:
                leader_first()
            try:
                return self.run_round(topic, None, lambda _: None, (None, None))
            except RedoError:
                continue

    def has_lost_a_member(self) -> bool:
        """Once true, it stays so until this replica regroups."""
        is_void = (latest := self.link.assignment) is not None and self._generation in latest.void
        return self.shards.any("between micro-batches", is_void)

    def check_group(self, began_at: float) -> None:
        """Raises RedoError if the work in hand is for a group that has lost a member."""
        if self.has_lost_a_member():
            self._recover(ConnectionAbortedError("a member was lost"), began_at, prepared=False)
            raise RedoError

    def _vote(self) -> None:
        """A replica has one, which its first process casts once all of them hold the result."""
        if self.shards.rank == 0:
            self.group.barrier()

    def _together(self, work: Callable[[], V]) -> V:
        """If the group breaks for one of this replica's processes, it does for all."""
        return self.shards.all_or_none(work, on_failure=self.disconnect)

    # Planned changes.

    def follow_orders(self) -> None:
        """Called between steps, where the state is whole and all members stop alike."""
        if self._precopy and self.rank == 0:
            self._precopy.at_boundary()
        while True:
            if self._change_is_due or (self.size == 1 and self._has_newer_orders()):
                self._regroup(time.monotonic(), prepared=False, between_steps=True)
            elif self._mode is Mode.TRAIN or not self._is_aligned:
                return
            elif self._mode is Mode.STOP:
                if self._save_to_stop():
                    self.depart()
            else:
                if self.rank == 0:
                    self.checkpoints.save_in_background()
                self.link.wait_for(self._is_newer)
                self._change_is_due = True

    def _save_to_stop(self) -> bool:
        """False if that failed, and the job has been told to go on."""
        pause = functools.partial(self.link.pause, unless=self._is_newer)

        def take_note(is_saved: bool) -> None:
            if is_saved:  # Others may go before the commit comes, and leave this one to lead.
                self.checkpoints.count_as_saved()

        while True:
            is_saved = self.rank != 0 or self.checkpoints.save_or_fail(pause)
            with contextlib.suppress(RedoError):
                return self.run_round(Stopping(), is_saved, all, (bool, bool), take_note)
            if self._mode is not Mode.STOP:
                return False

    def depart(self, *, obsolete: bool = False) -> NoReturn:
        self.resign(obsolete=obsolete)
        self.checkpoints.saver.flush()
        raise SystemExit(EXIT_DEPARTED)

    def resign(self, **replica_status: Any) -> None:
        """Let the others carry on at once; this process may take a while to end."""
        self.departed = True
        self.link.publish(phase=Phase.GONE, **replica_status)
        self.disconnect()

    def disconnect(self) -> None:
        self.close_communicator()
        if self._group:
            self._group.close()
        self._group = None

    # Regrouping.

    def _is_newer(self, assignment: Assignment) -> bool:
        return assignment.generation > self._generation

    def _has_newer_orders(self) -> bool:
        has_them = self.link.assignment is not None and self._is_newer(self.link.assignment)
        return self.shards.any("between steps", has_them)

    def _recover(self, error: ConnectionError, began_at: float, *, prepared: bool) -> None:
        self.link.progress_page.clear_micro_batch()
        self._give_up(str(error))
        self._regroup(began_at, prepared=prepared, between_steps=False)

    def _give_up(self, trouble: str, phase: Phase = Phase.READY) -> None:
        logger.debug("giving up generation %d: %s", self._generation, trouble)
        self.disconnect()
        phase = Phase.STALLED if self.holds_state else phase
        self.link.publish(
            phase=phase, generation=self._generation, round=self.round, trouble=trouble[:500]
        )

    def _regroup(self, began_at: float, *, prepared: bool, between_steps: bool) -> None:
        self.disconnect()
        with self.link.progress_page.doing(Activity.WAITING):
            while not self._try_for_quorum(
                began_at, prepared=prepared, between_steps=between_steps
            ):
                pass

    def _try_for_quorum(self, began_at: float, *, prepared: bool, between_steps: bool) -> bool:
        try:
            group, listener = self._group or self._form(), self._peer_listener
            request = self._request_quorum(group, prepared=prepared, between_steps=between_steps)
            decide = functools.partial(decide_sharded_quorum, shards=self.shards.size)
            kinds = QuorumRequest, list[Quorum]
            quorums = self.shards.agree_with(group, Regrouping(), request, decide, kinds)
            quorum = quorums[self.shards.rank]
            logger.debug(
                "rank %d of %d has a quorum to %s", group.rank, group.size, quorum.outcome.value
            )
            if quorum.outcome is not Outcome.TRAIN:
                self._stand_by(quorum, group.rank)
                return False
            if quorum.progress:
                transfer = functools.partial(self.transfer.run, holds_state=self.holds_state)
                self._together(lambda: transfer(group, quorum, (listener, self._generation)))
        except ConnectionError as error:
            self._give_up(str(error))
            return False
        self._settle(group, quorum, time.monotonic() - began_at)
        return True

    def _request_quorum(
        self, group: Group, *, prepared: bool, between_steps: bool
    ) -> QuorumRequest:
        listener, holds_state = self._peer_listener, self.holds_state
        return QuorumRequest(
            holds_state=holds_state,
            round=self.round,
            prepared=prepared,
            between_steps=between_steps,
            call=self._call,
            needs_progress=not self._knows_progress,
            streams=self._streams,
            signature=self.job.signature if group.rank == 0 or not holds_state else {},
            platform=self.job.platform,
            progress=self._progress_to_offer(group),
            is_overwritten=self.transfer.is_overwritten,
            frozen={} if holds_state else self.transfer.frozen,
            copied=self.transfer.copies.digests,
            address=(self._host, listener.port) if self._host and listener else None,
        )

    def _progress_to_offer(self, group: Group) -> Progress | None:
        if group.rank:
            return None
        return self.job.progress if self.holds_state else self.checkpoints.find_start(group)

    def _form(self) -> Group:
        assignment = self._await_assignment()
        if assignment.dismissed:
            self.depart()
        self._generation, self._mode = assignment.generation, assignment.mode
        self._host = assignment.host
        if self.shards.size == 1:
            return self._connect(assignment)
        # The first processes meet where the coordinator says, and tell the others where to.
        assert self._peer_listener is not None
        ports = self.shards.gather("connecting", self._peer_listener.port, int)
        is_first = self.shards.rank == 0
        ports = self._together(
            lambda: self._connect(assignment).share(ports, list[int])[0] if is_first else []
        )
        port = self.shards.first("connecting", ports, list[int])[self.shards.rank]
        own = replace(assignment, leader=(assignment.leader[0], port))
        return self._together(lambda: self._group or self._connect(own))

    def _connect(self, assignment: Assignment) -> Group:
        wait = self.link.wait_unless(self._is_newer)
        self._group = Group.form(assignment, self._peer_listener, wait)
        return self._group

    def _await_assignment(self) -> Assignment:
        """The one that the replica's first process has. None tells the others to help it save."""
        tell = functools.partial(self.shards.first, "regrouping", kind=Assignment | None)

        def save_together() -> None:
            tell(None)
            self._save_last_copy()

        if self.shards.rank == 0:
            assignment = self.link.wait_for(
                lambda new: new.dismissed or (self._is_newer(new) and new.rank is not None),
                if_orphaned=save_together,
            )
            tell(assignment)
            return assignment
        while (told := tell(None)) is None:
            self._save_last_copy()
        return told

    def _save_last_copy(self) -> None:
        """With a peer missing and no coordinator, this may be the last copy of the state."""
        if not self.holds_state:
            return
        step = self.job.progress.step
        if not self.job.is_savable():
            self.link.note(f"waiting with no coordinator, half way through step {step}")
            return
        # One is enough, in a shared folder.
        time.sleep(min(self.rank * _SAVE_STAGGER, _LONGEST_STAGGER))
        self.checkpoints.save_unless_another_has()
        if self.checkpoints.saver.saved:
            self.link.note(f"waiting with no coordinator, and with a checkpoint of step {step}")

    def _stand_by(self, quorum: Quorum, rank: int) -> None:
        if rank in quorum.obsolete:
            self.depart(obsolete=True)
        if rank in quorum.refusals:
            raise ShoalError(quorum.refusals[rank])
        progress = quorum.progress if not self.holds_state else None
        if progress:
            self.job.progress, self._knows_progress = progress, True
        if quorum.outcome is Outcome.DISBAND:
            self._give_up("a member was not ready", Phase.STARTING if progress else Phase.READY)

    def _settle(self, group: Group, quorum: Quorum, pause: float) -> None:
        needed = self.round if self.holds_state else quorum.round
        self.holds_state, self.round = True, quorum.round
        self.rank, self.size = group.rank, group.size
        self.paces, self.balancer = (1.0,) * group.size, Balancer(group.size)
        self._change_is_due, self._is_aligned = False, quorum.between_steps
        group.wait_with(self.link.wait_unless(lambda latest: self._generation in latest.void))
        self.link.progress_page.show_rounds(self.round)
        if group.size == 1:
            self._mappings.keep_only(set())
        self.link.publish(
            phase=Phase.TRAINING,
            generation=self._generation,
            rank=group.rank,
            round=needed,
            step=self.job.progress.step,
            pause=pause,
            micro_batches=self.micro_batches,
        )
