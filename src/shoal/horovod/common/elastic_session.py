"""An elastic program's membership of its job, from its first `elastic.run` to its exit."""

import atexit
import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch

from shoal.common.control.messages import Assignment, Mode, Phase
from shoal.common.control.progress_page import Activity
from shoal.common.linux import STOP_SIGNALS
from shoal.errors import EXIT_DEPARTED, ShoalError
from shoal.horovod.collectives.engine import GroupEngine
from shoal.horovod.common import basics, calls
from shoal.horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from shoal.horovod.common.process_sets import global_process_set
from shoal.horovod.common.suspension import Commit, CommitFile, why_unsavable
from shoal.horovod.common.world import World
from shoal.training.exit_hooks import describe_failure
from shoal.training.replica.link import AgentLink

RESET_LIMIT_VARIABLE = "HOROVOD_RESET_LIMIT"
_RETRY = 1.0

T = TypeVar("T")


class Recoverable(Protocol):
    def save(self) -> None: ...
    def restore(self) -> None: ...
    def sync(self) -> None: ...
    def on_reset(self) -> None: ...
    def _export(self) -> dict[str, Any]: ...
    def _import(self, commit: dict[str, Any]) -> None: ...


class _Claim(NamedTuple):
    """What each member brings to a new group."""

    is_in_step: bool
    """It stopped at the same commit as the rest of its last group."""
    generation: int
    commits: int
    resets: int


class ElasticSession:
    def __init__(self, world: World) -> None:
        assert world.config is not None and world.peer_listener is not None
        self._world, self._link = world, AgentLink(world.config)
        self._file = CommitFile(world.config.output_dir, world.config.token)
        self._generation = self._commits = self._resets = 0
        self._holds_state = self._is_in_step = self._is_member = False
        self._function = ""
        """The one under `elastic.run`."""
        self._forecast = world.ranks
        self._has_committed_as_leader = False
        self._pid, self._excepthook = os.getpid(), sys.excepthook
        self._link.on_assignment = self._check
        # Ranks may finish after different numbers of commits, so all show the same count of rounds.
        self._link.progress_page.show_rounds(1)
        self._link.publish(
            pid=self._pid,
            port=world.peer_listener.port,
            has_checkpoints=False,
            is_on_a_gpu=world.config.needs_a_gpu and torch.accelerator.is_available(),
        )
        sys.excepthook = self._on_exception
        atexit.register(self._on_exit)
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_signal)

    @classmethod
    def begin(cls, world: World) -> "ElasticSession":
        """The ranks that were started together part, to meet again as the coordinator says."""
        with contextlib.suppress(HorovodInternalError):
            calls.allgather_object(None, "elastic.run")
        world.engine.close()
        return cls(world)

    def run(self, state: Recoverable, function: str, work: Callable[[], T]) -> T:
        began_at, self._function = time.monotonic(), function
        self._link.publish(cannot_save=why_unsavable(state))
        while True:
            try:
                if self._is_member:
                    state.sync()
                else:
                    self._regroup(state, began_at)
                result = work()
            except HostsUpdatedInterrupt:
                began_at, self._is_member, self._is_in_step = time.monotonic(), False, True
                state.save()
                self._world.engine.close()
            except Exception as error:
                # TensorFlow wraps what is raised inside a graph.
                if not (
                    isinstance(error, HorovodInternalError) or self._world.engine.has_lost_a_call
                ):
                    raise
                began_at = time.monotonic()
                self._give_up(str(error))
                if self._holds_state:
                    state.restore()
            else:
                if self._world.ranks.rank == 0:  # Another run on this output starts afresh.
                    self._file.remove()
                return result

    def on_commit(self) -> None:
        self._commits += 1
        self._link.progress_page.show_step(self._commits)
        if self._world.ranks.rank == 0 and not self._has_committed_as_leader:
            self._has_committed_as_leader = self._file.mark_as_passed()

    def check_for_a_change(self) -> None:
        """Collective, so that all stop at the same commit."""
        latest = self._link.assignment
        has_heard = latest is not None and self._is_newer(latest)
        if any(calls.share(b"!" * has_heard, "commit", global_process_set)):
            raise HostsUpdatedInterrupt

    def _regroup(self, state: Recoverable, began_at: float) -> None:
        while True:
            size_before = self._forecast.size
            assignment, earlier = self._form(state)
            if assignment.rank == 0 and not self._holds_state:
                size_before = self._resume(state) or size_before
            own = _Claim(self._is_in_step, earlier, self._commits, self._resets)
            claims = calls.allgather_object(own, "elastic.regroup")
            has_moved = (self._forecast.rank, size_before) != (assignment.rank, assignment.size)
            if self._holds_state or has_moved:
                state.on_reset()
            # The sync comes last, so that newcomers get what the callbacks have set.
            if not own.is_in_step or len(set(claims)) > 1:
                state.sync()
            else:
                state.save()
            self._holds_state = self._is_in_step = True
            self._commits = claims[0].commits
            self._resets = claims[0].resets + bool(claims[0].generation)
            self._link.publish(
                phase=Phase.TRAINING,
                generation=self._generation,
                rank=assignment.rank,
                step=self._commits,
                pause=time.monotonic() - began_at,
            )
            self._check_reset_limit()
            if assignment.mode is Mode.TRAIN:
                self._is_member = True
                return
            self._world.engine.close()
            self._link.wait_for(self._is_newer)

    def _resume(self, state: Recoverable) -> int:
        """Returns the size that the job had when it stopped, or 0 if it never did."""
        if why_unsavable(state) or (commit := self._file.load()) is None:
            return 0
        if commit.function != self._function:
            raise ShoalError(
                f"the job stopped in {commit.function}, and the script now begins with "
                f"{self._function}; have it skip the elastic functions that it had finished"
            )
        state._import(commit.state)
        self._commits = commit.number
        self._link.note(f"resuming from commit {commit.number}")
        return commit.size

    def _save(self, state: Recoverable) -> None:
        """This is the last copy, so it is held for as long as it cannot be written."""
        complaint = ""
        while True:
            try:
                with self._link.progress_page.doing(Activity.UNTIMED):
                    size = self._world.ranks.size
                    self._file.save(Commit(self._commits, size, state._export(), self._function))
            except OSError as error:
                if str(error) != complaint:
                    complaint = str(error)
                    self._link.note(
                        f"the job cannot stop until its last commit is written: {error}; mend "
                        "that, or give the state up with `shoal delete`"
                    )
                time.sleep(_RETRY)
            else:
                return

    def _form(self, state: Recoverable) -> tuple[Assignment, int]:
        """Returns the new assignment, and the generation in which this rank last had the state."""
        link = self._link
        earlier = link.replica_status.generation if self._holds_state else 0
        if not self._holds_state:
            link.publish(phase=Phase.READY)
        while True:
            assignment = link.wait_for(
                lambda new: new.dismissed or (self._is_newer(new) and new.rank is not None)
            )
            is_last = assignment.mode is Mode.STOP and assignment.rank == 0
            if is_last and self._holds_state and not why_unsavable(state):
                self._save(state)
                link.publish(saved_in=assignment.generation)
            if assignment.dismissed or assignment.mode is Mode.STOP:
                self._depart(0 if assignment.dismissed else EXIT_DEPARTED)
            self._generation = assignment.generation
            try:
                self._world.form(assignment, link.wait_unless(self._is_newer))
            except OSError as error:
                self._give_up(str(error))
                continue
            if isinstance(engine := self._world.engine, GroupEngine):
                engine.on_blame = self._exit_as_stuck
                engine.while_blocked = functools.partial(link.progress_page.doing, Activity.WAITING)
            self._check(link.assignment or assignment)
            return assignment, earlier

    def _is_newer(self, assignment: Assignment) -> bool:
        return assignment.generation > self._generation

    def _check(self, assignment: Assignment) -> None:
        if self._generation in assignment.void:
            self._world.engine.abandon("another rank was lost")

    def _give_up(self, trouble: str) -> None:
        self._is_member = self._is_in_step = False
        self._world.engine.abandon(trouble)
        self._world.engine.has_lost_a_call = False
        phase = Phase.STALLED if self._holds_state else Phase.READY
        self._link.publish(phase=phase, generation=self._generation, trouble=trouble[:500])

    def _check_reset_limit(self) -> None:
        limit = os.environ.get(RESET_LIMIT_VARIABLE, "")
        if limit.isdecimal() and self._resets > int(limit):
            raise ShoalError(f"the workers have changed more than --reset-limit {limit} times")

    def _exit_as_stuck(self, reason: str) -> None:
        """This rank is stuck, and the others can only go on once it is replaced."""
        faulthandler.dump_traceback()
        print(f"shoal: {reason}", file=sys.stderr, flush=True)
        os._exit(1)

    def _depart(self, status: int) -> NoReturn:
        self._link.publish(phase=Phase.GONE)
        raise SystemExit(status)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A child that the script forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._link.ask_to_leave()
        if not self._holds_state:
            self._world.engine.abandon("this rank is leaving")
            raise SystemExit(0)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        self._link.publish(phase=Phase.GONE, failure=describe_failure(error, frames))
        self._excepthook(kind, error, frames)

    def _on_exit(self) -> None:
        if os.getpid() == self._pid:
            if not self._holds_state:
                self._link.publish(phase=Phase.GONE)
            basics.shutdown()
            self._link.close()
