"""What the end of a process means, and when it is the end of the job."""

from shoal.common.control.messages import LoopAtExit, Phase, ProgressReport
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import State
from shoal.controlplane.membership.actions import Finish
from shoal.controlplane.membership.event_log import EventLog
from shoal.controlplane.membership.failures import Death, Failures
from shoal.controlplane.membership.roster import Replica, Roster, Worker, back_off, count_workers
from shoal.controlplane.membership.timer import Timer
from shoal.errors import EXIT_DEPARTED

HEALTHY_STRETCH = 5.0
"""A replica that trained this long clears its worker's record of crashes."""
TIME_TO_WRITE = 300.0
"""For the checkpoint that is under way when the job fails. Its disk may hang."""


class ExitPolicy:
    def __init__(self, spec: JobSpec, workers: Roster, event_log: EventLog) -> None:
        self._spec, self._workers, self._event_log = spec, workers, event_log
        self.failures = Failures()
        self.progress = ProgressReport()
        """Where the job stands, which after a return to a checkpoint is behind `_furthest`."""
        self._generation = self._furthest = self._saved_in = 0
        self.outcome: Finish | None = None
        self.suspending = False
        self.may_train_on = True
        """Nothing but a request has it suspend, so it need not if it cannot save."""
        self.refused_suspensions = 0
        self.may_get_workers = False
        """The backend has yet to say whether those that are leaving will be replaced."""
        self.uses_shoal = self.has_trained = False
        self.has_checkpoints = True
        self.cannot_save = ""
        self.needed = spec.min_workers
        """The workers without which the job gets no further."""
        self.has_concluded = False
        """A leader has run the script's ending and exited 0."""
        self._first_to_finish: Replica | None = None
        """The replica that finished the script after the fewest rounds."""
        self._is_aborted = False
        self._writing = Timer()

    @property
    def is_winding_up(self) -> bool:
        """The job is suspending or has finished its script, so nothing more is started."""
        return self.suspending or self.has_concluded

    def fail(self, message: str, traceback: str = "") -> None:
        self.outcome = self.outcome or Finish(State.FAILED, 1, message, traceback)

    def abort(self, reason: str) -> None:
        self.fail(reason)
        self._is_aborted = True

    def find_last_writer(self, now: float) -> Worker | None:
        """The worker whose checkpoint a failed job lets finish, since it will be resumed from."""
        if self._is_aborted or not (self.outcome and self.outcome.state is State.FAILED):
            return None
        if self._writing.has_lasted(TIME_TO_WRITE, now):
            return None
        writers = (r for r in self._workers.replicas if r.status.is_writing_checkpoint)
        alive = (r.worker for r in writers if r.is_running and r.worker.is_connected)
        return next((w for w in alive if now - w.heard_at < self._spec.liveness_timeout), None)

    def on_progress(self, replica: Replica) -> bool:
        """Returns whether the job has got further than ever; steps that are redone do not count."""
        self.has_trained = True
        progress, status = replica.progress, replica.status
        self._saved_in = max(self._saved_in, status.saved_in)
        is_new = progress.step > self._furthest
        if is_new:
            self._furthest = progress.step
            self.failures.forget()
        if progress.step < status.step:  # It has joined, and its loop has yet to begin.
            progress = ProgressReport(status.step)
        if (status.generation, progress.step) >= (self._generation, self.progress.step):
            self._generation = status.generation
            if progress.samples or progress.step != self.progress.step or not self.progress.samples:
                self.progress = progress  # A newcomer knows the step, but not its loss.
        return is_new

    def on_exit(self, replica: Replica, now: float, *, unwanted: bool) -> None:
        replica.ended = True
        worker, status, end = replica.worker, replica.status, replica.report.exit
        assert end is not None
        failure = status.failure
        if failure and failure.fatal:
            if (replica.has_trained and not failure.is_local) or not self._state_survives():
                self.fail(failure.message, failure.traceback)
            else:
                worker.refuse_for_good(failure.message)
                if replica.has_trained:
                    self._event_log.on_eviction(worker, failure.message)
        elif status.obsolete or (status.phase is Phase.GONE and not failure):
            pass  # A planned exit. Another process is started if one is wanted.
        elif fault := _misjudged_loop(status.loop_at_exit, end.code):
            self.fail(fault)
        elif end.code == 0 and replica.has_trained and not failure:
            replica.finished = True
            self.has_concluded |= status.rank == 0
            first = self._first_to_finish
            if first is None or replica.progress.rounds < first.progress.rounds:
                self._first_to_finish = replica
        elif unwanted and not replica.has_trained:
            pass  # It was told to stop, or lost its gang.
        elif end.code == 0 and not self.has_trained:
            replica.finished = True
        else:
            is_one_of_a_gang = worker.slots > 1 and not self.uses_shoal
            name = worker.name + f" (rank {replica.placement.rank})" * is_one_of_a_gang
            death = Death(name, end, failure, replica.progress.micro_batch)
            self.on_death(worker, [replica], death, now)

    def on_death(self, worker: Worker, victims: list[Replica], death: Death, now: float) -> None:
        if any(r.joined_at is not None and now - r.joined_at > HEALTHY_STRETCH for r in victims):
            worker.crashes = 0
        worker.crashes, worker.last_death = worker.crashes + 1, death.cause
        is_queued = bool(self._spec.slurm) and not worker.is_connected
        delay = back_off(worker.crashes, self._spec.conventions.cool_down, is_queued=is_queued)
        worker.start_after = now + delay
        if not self.has_concluded and self._is_a_setback(worker, victims):
            after = max((r.recoveries for r in victims), default=self.failures.recoveries)
            self.failures.record(death, after)
            is_horovodrun = self._spec.conventions.tool == "horovodrun"
            self.outcome = self.outcome or self.failures.verdict(
                self._spec.restarts_allowed(uses_shoal=self.uses_shoal),
                "--reset-limit" if is_horovodrun else "--max-restarts",
                state_survives=any(r.has_trained and not r.ended for r in self._workers.replicas),
            )
        replaced = not (self.outcome or worker.leaving or self.is_winding_up)
        self._event_log.on_death(death, delay if replaced else None)

    def check_for_the_end(self, *, gang_has_finished: bool) -> None:
        replicas = self._workers.replicas
        self._check_agreement(replicas)
        if self.outcome or self._state_survives():
            return
        self._first_to_finish = None
        finished = [replica for replica in replicas if replica.finished]
        all_finished = 0 < len(finished) == len(replicas) and (self.uses_shoal or gang_has_finished)
        if self.has_concluded or (all_finished and not self.has_trained):
            # One that was removed a moment ago may still be running its `finally` blocks.
            if not any(
                r.is_running and r.worker.is_connected and r.status.phase is Phase.GONE
                for r in replicas
            ):
                self.outcome = Finish(State.SUCCEEDED, 0)
        elif self._is_stopping() and not any(replica.is_running for replica in replicas):
            if self._is_only_in_memory():
                cause = self.cannot_save or "its leader ended before it had written the last commit"
                self.fail(f"it was stopped, and its state is lost: {cause}")
            else:
                self.outcome = Finish(State.SUSPENDED, EXIT_DEPARTED, self._spec.how_to_continue)
        elif self._is_only_in_memory():
            # Its newcomers have skipped the start of the script, and would train from nothing.
            if not self._is_stopping() and not any(
                r.has_trained and r.is_running for r in replicas
            ):
                self.outcome = self.failures.finish("no process that held the state is left")
        elif self.has_trained:
            for replica in finished:  # No leader got through the ending, so it is run again.
                replica.finished = False

    def _is_only_in_memory(self) -> bool:
        return self.has_trained and not self.has_checkpoints and self._saved_in < self._generation

    def _is_stopping(self) -> bool:
        # Workers that enrol themselves are not there yet when the job begins.
        is_deserted = not self._workers.staying and self._workers.has_had_any
        return self.suspending or (is_deserted and not self.may_get_workers)

    def _check_agreement(self, replicas: list[Replica]) -> None:
        if (done := self._first_to_finish) is None:
            return
        rounds = done.progress.rounds
        for other in (r for r in replicas if r.has_trained and (r.holds_state or r.finished)):
            if other.status.round >= rounds or other.progress.rounds > rounds:
                self.fail(
                    f"the replicas disagree: {done.worker.name} finished the script while "
                    f"{other.worker.name} went on training or evaluating. Every replica "
                    "must reach the same `break` and the same `run.evaluate`"
                )

    def _state_survives(self) -> bool:
        return any(worker.holds_state for worker in self._workers.values())

    def _is_a_setback(self, worker: Worker, victims: list[Replica]) -> bool:
        """A newcomer that cannot start is no reason to give up on a job that can train."""
        if any(victim.has_trained for victim in victims):
            return True
        if self._state_survives():
            return False
        others = [w for w in self._workers.staying if w is not worker and not w.crashes]
        if not victims:
            return not self._spec.rendezvous and len(others) < self.needed
        sound = [r for w in others for r in w.replicas.values() if r.report.status and not r.ended]
        return count_workers(sound) < self._spec.min_workers


def _misjudged_loop(loop: LoopAtExit | None, code: int) -> str | None:
    """The fault, if the exit status contradicts what the replica made of its loop's end."""
    is_fault = code == 0 if loop is LoopAtExit.OPEN else code > 0
    return loop.value if loop and is_fault else None
