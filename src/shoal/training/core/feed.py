"""The micro-batches of one loop: which samples they hold, and loading them ahead of their turn."""

import dataclasses
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from shoal.common.control.progress_page import Activity
from shoal.errors import UsageError
from shoal.training.checks.data_check import Reload
from shoal.training.core.calls import Calls
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.data import batches, seeding
from shoal.training.data.loader import Fetcher, Loader, LoadRequest
from shoal.training.data.parts import GlobalBatch, Part, Source
from shoal.training.data.samplers import SamplerSource, other_order, tracked_layers
from shoal.training.data.streams import OpenStreams, Streams
from shoal.training.state.encoded import Encoded
from shoal.training.state.progress import (
    DATA_DIGEST,
    DATASET_LENGTH,
    OBJECTS_DIGEST,
    ORDER_DIGEST,
    Progress,
    Signature,
    StreamPosition,
)

_Step = tuple[int, Callable[[int], Part]]
"""The number of a step's micro-batches, and a way to get each."""

_COMMON = -1
"""The `repeat` of the loads that every replica makes, which come first."""


class Feed(ABC):
    steps_per_epoch: int | None = None
    is_slow_to_seek = False
    """A newcomer should catch up before it joins."""
    can_rebalance = True

    # Of the current step.
    micro_batches: int
    samples: int
    """Their number, or what stands in for it until they have all been read."""
    ends_epoch: bool | None = None
    order = ""
    first_index = 0
    """The micro-batch whose changes to buffers are kept."""

    def __init__(self, calls: Calls, spec: LoopSpec) -> None:
        self._calls, self._manager, self._spec = calls, calls.manager, spec
        data, note = spec.data, calls.manager.link.note
        self._loader = Loader(Fetcher(data), data.num_workers, calls.device, note)
        self.loads_per_step = 1
        """How often the last step went through its micro-batches."""

    @staticmethod
    def open(calls: Calls, spec: LoopSpec) -> "Feed":
        if isinstance(spec.data.dataset, Streams):
            return _StreamsFeed(calls, spec)
        has_sampler = spec.data.loader is not None and not spec.data.is_a_stream
        return (_SamplerFeed if has_sampler else _SourceFeed)(calls, spec)

    @abstractmethod
    def describe(self) -> Signature: ...

    @abstractmethod
    def seek(self) -> None:
        """To the job's current step."""

    def positions_after(self, share: list[int]) -> dict[int, StreamPosition]:
        return {}

    def order_so_far(self) -> str:
        """The digest of a sampler's order up to the job's current step."""
        return ""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises if the script has changed the data's order in a way that a newcomer would miss."""

    def request(self, index: int, repeat: int) -> LoadRequest:
        """Its part is empty if a stream has ended."""
        return self._request(self._progress.step, index, self._part(index), repeat)

    def load(self, request: LoadRequest, index: int) -> Any:
        batch = self._loader.get(request, self._forecast(request.repeat, index))
        if index == 0 and self._calls.data_check.is_due:
            self._calls.data_check.original = batches.digest(batch).value
        return self._spec.data.place(batch, self._calls.device)

    def load_common(self) -> list[Any]:
        indices = [index for index in self._spec.common if index < self.micro_batches]
        with seeding.preserved():
            return [self.load(self.request(index, _COMMON), index) for index in indices]

    def sizes(self) -> list[int]:
        """Of the step's micro-batches."""
        return [len(self._part(index)) for index in range(self.micro_batches)]

    def request_to_check(self, repeat: int) -> LoadRequest | None:
        return self.request(0, repeat) if self._manager.leads or self._progress.exact else None

    def reload(self, request: LoadRequest) -> Reload:
        return self._calls.data_check.reload(self._loader, request)

    def close(self) -> None:
        self._loader.close()

    @property
    def _progress(self) -> Progress:
        return self._manager.job.progress

    @abstractmethod
    def _part(self, index: int) -> Part:
        """Of the current step."""

    @abstractmethod
    def _steps(self) -> Iterator[_Step]:
        """The current one, and those after it that are known."""

    def _request(self, step: int, index: int, part: Part, repeat: int) -> LoadRequest:
        return LoadRequest((self._calls.seed, "load", step, index), part, repeat)

    def _forecast(self, repeat: int, index: int) -> Iterator[LoadRequest]:
        """What this replica will load after micro-batch `index`, if nothing changes."""
        manager, after = self._manager, (repeat, index)
        for step, (count, part_of) in enumerate(self._steps(), self._progress.step):
            if not (share := manager.plan(count, can_move=self.can_rebalance).shares[manager.rank]):
                return
            if after[0] != _COMMON and index not in share:  # Another's comes after all its own.
                after = repeat, count
            common = ((_COMMON, index) for index in self._spec.common if index < count)
            turns = [t if t in share else t - manager.shards.rank for t in manager.turns(share)]
            own = itertools.product(range(max(self.loads_per_step, repeat + 1)), turns)
            for place in itertools.chain(common, own):
                if place > after and (part := part_of(place[1])):
                    yield self._request(step, place[1], part, place[0])
            after = _COMMON, -1


class _SourceFeed(Feed):
    """Every replica knows the whole global batch."""

    def __init__(self, calls: Calls, spec: LoopSpec) -> None:
        super().__init__(calls, spec)
        self._source = spec.open(calls.seed)
        self.steps_per_epoch = self._source.steps_per_epoch
        if (limit := spec.batches_per_epoch) is not None:
            self.steps_per_epoch = -(-limit // spec.micro_batches)
        self.is_slow_to_seek = spec.data.is_a_stream

    def describe(self) -> Signature:
        return self._describe(self._source)

    def _describe(self, source: Source) -> Signature:
        """Equal weights do not prove equal data, so this loads one micro-batch to compare."""
        data, signature, first = self._spec.data, self._spec.describe(), source.batch_at(0, 0)
        digest = self._loader.digest(LoadRequest((self._calls.seed, "probe"), first.parts[0]))
        if not data.is_a_stream:
            signature[DATASET_LENGTH] = str(len(data.dataset))
        return signature | {DATA_DIGEST if digest.is_plain else OBJECTS_DIGEST: digest.value}

    def seek(self) -> None:
        progress = self._progress
        batch = self._source.batch_at(progress.epoch, progress.offset)
        batch = self._batch = self._within_the_limit(batch, progress.offset)
        if batch.order_before != progress.order:
            raise other_order()
        self.micro_batches, self.samples = len(batch.parts), sum(map(len, batch.parts))
        self.ends_epoch, self.order = batch.ends_epoch, batch.order

    def order_so_far(self) -> str:
        return self._source.batch_at(self._progress.epoch, self._progress.offset).order_before

    def _within_the_limit(self, batch: GlobalBatch, offset: int) -> GlobalBatch:
        limit, size = self._spec.batches_per_epoch, self._spec.micro_batches
        if limit is None or limit > (offset + 1) * size:
            return batch
        return dataclasses.replace(
            batch, parts=batch.parts[: limit - offset * size], ends_epoch=True
        )

    def _part(self, index: int) -> Part:
        return self._batch.parts[index]

    def _steps(self) -> Iterator[_Step]:
        batch: GlobalBatch | None = self._batch
        progress = replace(self._progress)
        while batch and not self._spec.is_done(progress):
            yield len(batch.parts), batch.parts.__getitem__
            progress.finish_step(ends_epoch=batch.ends_epoch)
            batch = self._source.peek(progress.epoch, progress.offset)
            batch = batch and self._within_the_limit(batch, progress.offset)


class _SamplerFeed(_SourceFeed):
    """A sampler either stays as it is, or is tracked."""

    _source: SamplerSource

    def __init__(self, calls: Calls, spec: LoopSpec) -> None:
        super().__init__(calls, spec)
        assert spec.data.loader is not None
        self._tracked = tracked_layers(spec.data.loader, calls.manager.job.state.holds)
        self._probe = ""
        self._datasets_epoch = -1

    def describe(self) -> Signature:
        self._set_epoch(0)  # An earlier loop has set it, except in a newcomer.
        if self._tracked:  # A newcomer's has yet to get the job's state.
            return self._spec.describe() | {DATASET_LENGTH: str(len(self._spec.data.dataset))}
        self._probe = self._source.probe()
        if self._source.probe() != self._probe:
            raise UsageError(
                "the sampler is not repeatable: it gave another order when it was drawn again. "
                "Let it draw from a global generator, or from one that it keeps as an attribute"
            )
        # With a source of its own, since the real first epoch may come later.
        return {ORDER_DIGEST: self._probe} | self._describe(self._spec.open(self._calls.seed))

    def seek(self) -> None:
        progress = self._progress
        self._set_epoch(progress.epoch)
        if self._tracked and progress.offset == 0:
            states = {depth: layer.state_dict() for depth, layer in self._tracked.items()}
            progress.sampler = Encoded.of(states, "the sampler's state")
        if progress.sampler and (progress.offset == 0 or not self._source.states):
            self._source.states = progress.sampler.decode(self._calls.device)
        super().seek()

    def check_unchanged(self) -> None:
        if self._probe and self._source.probe() != self._probe:
            raise UsageError(
                "the sampler was changed during the loop, and a newcomer's would not be; give it "
                "state_dict and load_state_dict, and add the sampler itself to run.track(...)"
            )

    def _set_epoch(self, epoch: int) -> None:
        """It may build on its last call, or draw, so every process makes the same calls."""
        set_epoch = getattr(self._spec.data.dataset, "set_epoch", None)
        while set_epoch and self._spec.sets_the_datasets_epoch and self._datasets_epoch < epoch:
            self._datasets_epoch += 1
            with seeding.preserved():
                seeding.reseed(self._calls.seed, "set_epoch", self._datasets_epoch)
                set_epoch(self._datasets_epoch)
            self._loader.close()  # Its processes have the dataset as it was.


class _StreamsFeed(Feed):
    """A replica knows only its own share, and learns the rest from each commit."""

    can_rebalance = False
    """A stream that moves is opened again, which may take far longer than a slow replica loses."""

    def __init__(self, calls: Calls, spec: LoopSpec) -> None:
        super().__init__(calls, spec)
        self.micro_batches, self.samples = spec.micro_batches, spec.global_batch_size
        self._streams = self._open()
        calls.verification.refuse("shoal.Streams, of which a replica reads only its own")

    def describe(self) -> Signature:
        return self._spec.describe() | {"the data": "shoal.Streams"}

    def seek(self) -> None:
        if self._streams.epoch != self._progress.epoch:
            self._streams = self._open()
        positions = self._progress.streams or [StreamPosition()] * self.micro_batches
        self._positions = positions
        self.first_index = next(i for i, p in enumerate(positions) if not p.has_ended)

    def positions_after(self, share: list[int]) -> dict[int, StreamPosition]:
        offset = self._progress.offset
        return {i: self._streams.position_after(i, offset, self._positions[i]) for i in share}

    def request_to_check(self, repeat: int) -> LoadRequest | None:
        """Only the leader has that stream."""
        request = self.request(0, repeat) if self._manager.leads else None
        return request if request and request.part else None

    def _open(self) -> OpenStreams:
        spec, link = self._spec, self._manager.link
        return OpenStreams(
            spec.data.dataset,
            (self._calls.seed, self._progress.epoch),
            (spec.micro_batches, spec.data.batch_size),
            functools.partial(link.progress_page.show_activity, Activity.LOADING_DATA),
            link.note,
            drop_last=spec.drop_last,
        )

    def _steps(self) -> Iterator[_Step]:
        for ahead in (0, 1):
            yield self.micro_batches, functools.partial(self._part, ahead=ahead)

    def _part(self, index: int, ahead: int = 0) -> Part:
        return self._streams.part(index, self._progress.offset, self._positions[index], ahead)


def count_samples(before: list[StreamPosition], after: list[StreamPosition]) -> int:
    """Of a step over Streams."""
    if not (count := sum(p.samples for p in after) - sum(p.samples for p in before)):
        raise UsageError("every stream is empty; check what open_stream returns")
    return count
