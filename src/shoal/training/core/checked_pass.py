"""A pass under `verify_every`, in which replicas may check each other before it commits."""

import functools
import os
import socket
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import xxhash

from shoal.distributed.topic import Stopping, Verifying
from shoal.errors import ShoalError, UnfitError
from shoal.training.checks import cross_check
from shoal.training.checks.cross_check import Finding, Results, Votes
from shoal.training.core.attempt import Attempt
from shoal.training.core.commit_record import CommitRecord
from shoal.training.core.forecast import Forecast
from shoal.training.core.passes import MicroBatch, Pass
from shoal.training.core.tally import Tally
from shoal.training.replica.manager import RedoError
from shoal.training.state.tensors import raw_bytes

_Place = tuple[str, str]
"""A replica's worker, if it has one, and its device."""


class CheckedPass(Pass):
    """After its share, a replica computes a micro-batch of its neighbour's, which adds nothing to
    the step. The script takes those as it does any other."""

    _turns: Iterator[MicroBatch] | None = None
    _must_start_again = False

    def next_micro_batch(self) -> MicroBatch | None:
        self._turns = self._turns or self._take_turns()
        if (micro_batch := next(self._turns, None)) is None:
            self._turns = None
        return micro_batch

    def commit(self) -> tuple[CommitRecord, Tally] | None:
        if not self._must_start_again:
            return super().commit()
        self._must_start_again = False
        self._start_again()
        return None

    def _forecast(self) -> Forecast | None:
        """No gradient is sent before it has been checked."""
        return None if self._is_due() else super()._forecast()

    def _sets_aside(self) -> bool:
        """The next group may check that micro-batch, and takes its digest as it is computed."""
        return False

    def _is_due(self) -> bool:
        """It is asked in each attempt, since replicas may begin a pass in different groups."""
        return self._calls.verification.is_due(self._topic.step)

    def _take_turns(self) -> Iterator[MicroBatch]:
        manager, results = self._manager, Results()
        while micro_batch := super().next_micro_batch():
            yield micro_batch
            if self._is_due() and micro_batch.index == self._choose()[0]:
                results[micro_batch.index] = _digest(self.attempt)
        if not self._is_due():
            return
        began_at, other = time.monotonic(), self._choose()[1]
        try:
            manager.check_group(self.attempt.began_at)
            results |= yield from self._repeat([] if other is None else [other])
            if disputes := self._agree(results, cross_check.find_disputes, (Results, Votes)):
                yield from self._settle(disputes)
        except RedoError:
            self._must_start_again = True
        else:
            self._calls.verification.checked_group = manager.group
            self.attempt.began_at += time.monotonic() - began_at  # It is no part of a pace.

    def _choose(self) -> tuple[int | None, int | None]:
        turn = self._topic.step // (self._calls.verification.every or 1)
        return cross_check.choose(self.attempt.plan.shares, self._manager.rank, turn)

    def _repeat(self, indices: list[int]) -> Generator[MicroBatch, None, Results]:
        results, own = Results(), self.attempt
        for index in indices:
            self.attempt = self._new_attempt()  # It only collects, and is never added up.
            self.attempt.share = range(index, index + 1)
            micro_batch = self._take(index)
            assert micro_batch is not None
            yield micro_batch
            self.close()
            self.check_no_gradients()
            self.restore_buffers()
            results[index], self.attempt = _digest(self.attempt), own
        self._page.clear_micro_batch()
        return results

    def _agree(
        self, report: Any, decide: Callable[[list[Any]], Any], kinds: tuple[Any, Any]
    ) -> Any:
        """Raises RedoError on any change of the group, since the shares are then outdated."""
        manager, topic = self._manager, Verifying(self._topic.step)
        group, began_at = manager.group, self.attempt.began_at
        verdict = manager.run_round(topic, report, decide, kinds, None, began_at)
        if manager.group is not group:
            raise RedoError
        return verdict

    def _settle(self, disputes: Votes) -> Iterator[MicroBatch]:
        """If this returns, a faulty replica is on its way out, and so the pass cannot commit."""
        manager = self._manager
        results = yield from self._repeat(
            cross_check.to_decide(disputes, manager.rank, manager.size)
        )
        add = functools.partial(cross_check.add_votes, disputes)
        finding = cross_check.judge(self._agree(results, add, (Results, Votes)), manager.size)
        place = _name_the_worker(), f"{self.attempt.device} on {socket.gethostname()}"
        places: list[_Place] = self._agree(place, list, (_Place, list[_Place]))
        faulty = finding.ranks if finding.is_certain else []
        is_spokesman = manager.rank == min(set(range(manager.size)).difference(faulty))
        said = self._describe(finding, places)
        if not faulty:
            self._stop(said, saves=is_spokesman)
        if {places[rank][0] for rank in faulty} == {worker for worker, _ in places}:
            self._stop(f"{said} No other worker could go on", saves=is_spokesman)
        if manager.rank in faulty:
            raise UnfitError(f"it is evicted, since {place[1]} computes wrongly")
        if is_spokesman:
            manager.link.note(f"{said} The faulty worker is evicted, and the step is redone")

    def _stop(self, reason: str, *, saves: bool) -> NoReturn:
        if saves and self._job.is_savable():
            self._manager.checkpoints.save()
        self._manager.barrier(Stopping())
        raise ShoalError(reason)

    def _describe(self, finding: Finding, places: list[_Place]) -> str:
        step, names = self._topic.step, []
        for rank in finding.ranks:
            worker, device = places[rank]
            names.append(f"{worker or f'rank {rank}'} ({device})")
        who, what = " and ".join(names), f"micro-batch {finding.micro_batch} of step {step}"
        if finding.is_certain:
            verb = "computes" if len(names) == 1 else "compute"
            said = f"{who} {verb} wrongly: the bits of {what} were outvoted."
            if step and self._calls.verification.every != 1:
                said += " Steps since the last check may be wrong too; `shoal verify` can tell."
            return said
        if finding.is_repeatable:
            return (
                f"{who} each repeat their own result for {what}, but differ from each other. One "
                "computes wrongly, or the inner loop depends on the rank; resume with a third "
                "replica to decide"
            )
        return (
            f"the script is not deterministic, or several devices are faulty: {who} get different "
            f"bits each time for {what}. Look for draws by the time or from a generator that Shoal "
            "cannot see, and for custom kernels; or leave verify_every out"
        )


def _name_the_worker() -> str:
    return os.environ.get("SHOAL_WORKER", "")


def _digest(attempt: Attempt) -> str:
    """Of the micro-batch in hand. What `step.add` was given may hold times, and is left out."""
    tally = attempt.tally
    digest = xxhash.xxh3_128(f"{tally.weight} {float(tally.loss).hex()}".encode())
    tensors = {index: [gradient] for index, gradient in attempt.gradients.items()}
    for index, sparse in tally.sparse.items():
        tensors.setdefault(index, []).extend((sparse.indices(), sparse.values()))
    for index, parts in sorted(tensors.items()):
        digest.update(index.to_bytes(4))
        for part in parts:
            digest.update(raw_bytes(part))
    return digest.hexdigest()
