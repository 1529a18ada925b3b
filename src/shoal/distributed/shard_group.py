"""The processes of one replica, which shard its model and must never go apart.

They wait for each other inside FSDP's collectives, where no order can reach them. So whatever one
of them learns by itself, from a clock or a broken connection, all hear before any acts on it.
With one process, every method returns at once.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from shoal.common.control.connection import Connection, wait_at_most
from shoal.distributed.group import Group
from shoal.distributed.topic import AnyTopic, Sharding
from shoal.errors import ShardLostError

R = TypeVar("R")
V = TypeVar("V")


class ShardGroup(Group):
    """Its ranks are the shards. It lasts as long as its processes do."""

    def __init__(self, shard: int = 0, shards: int = 1, links: list[Connection] | None = None):
        super().__init__(shard, shards, links or [], wait_at_most(None))

    def agree(
        self, topic: AnyTopic, report: R, decide: Callable[[list[R]], V], kinds: tuple[Any, Any]
    ) -> V:
        try:
            return super().agree(topic, report, decide, kinds)
        except ConnectionError as error:
            raise ShardLostError(
                f"another process of this replica ended while this one was {topic}; all of them "
                "must make the same calls, on the model too"
            ) from error

    def meet(self, work: str) -> None:
        """Raises unless all are at that work. A collective would hang, or mix up their values."""
        self.gather(work, None, None)

    def gather(self, work: str, value: R, kind: Any) -> list[R]:
        if self.size == 1:
            return [value]
        return self.agree(Sharding(work), value, list, (kind, list[kind]))

    def first(self, work: str, value: R, kind: Any) -> R:
        return self.gather(work, value, kind)[0]

    def any(self, work: str, is_so: bool) -> bool:
        return any(self.gather(work, is_so, bool))

    def all_or_none(
        self,
        work: Callable[[], V],
        failure: type[Exception] = ConnectionError,
        on_failure: Callable[[], None] = lambda: None,
    ) -> V:
        """If `work` raises `failure` in one process, this does in all. `on_failure` must free
        whoever waits for this process elsewhere, since its own group may be waiting for them."""
        if self.size == 1:
            return work()
        try:
            value = work()
        except failure as error:
            on_failure()
            self.gather("ending a round", str(error) or repr(error), str)
            raise
        if trouble := max(self.gather("ending a round", "", str)):
            raise failure(trouble)
        return value

    def agree_with(
        self,
        replicas: Group,
        topic: AnyTopic,
        report: R,
        decide: Callable[[list[R]], V],
        kinds: tuple[Any, Any],
    ) -> V:
        """As `replicas.agree`, through each replica's first process. `decide` gets the reports of
        all processes, replica by replica."""
        if self.size == 1:
            return replicas.agree(topic, report, decide, kinds)

        def decide_for_all(reports: list[list[R]]) -> V:
            return decide(list(itertools.chain.from_iterable(reports)))

        def relay(reports: list[R]) -> tuple[str, list[V]]:
            try:
                return "", [replicas.agree(topic, reports, decide_for_all, (several, kinds[1]))]
            except ConnectionError as error:
                return str(error), []

        several, answer = list[kinds[0]], tuple[str, list[kinds[1]]]  # type: ignore[valid-type]
        trouble, verdicts = self.agree(topic, report, relay, (kinds[0], answer))
        if not verdicts:
            raise ConnectionAbortedError(trouble)
        return verdicts[0]

    def _disagreement(self, ours: AnyTopic, rank: int, theirs: AnyTopic) -> str:
        return (
            f"the processes of a replica disagree: shard 0 is {ours} while shard {rank} is "
            f"{theirs}. All must run the same sharded modules in the same order, so use the model "
            "in no leader-only code, and give a micro-batch weight=0 rather than skip it"
        )
