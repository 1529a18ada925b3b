"""`shoal.Streams`: one stream for each micro-batch of a step, so a replica reads only its own."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shoal.errors import UsageError
from shoal.training.data import batches, seeding
from shoal.training.data.generators import Generators
from shoal.training.data.parts import Part
from shoal.training.state.encoded import Encoded
from shoal.training.state.progress import StreamPosition


class Streams:
    """In place of a dataset. `open_stream(index, count)` returns the samples for micro-batch
    `index` of every step, where `count` is the number of micro-batches in a step."""

    def __init__(self, open_stream: Callable[[int, int], Iterable[Any]]) -> None:
        try:
            with contextlib.suppress(ValueError):  # A built-in may have no signature.
                inspect.signature(open_stream).bind(0, 1)
        except TypeError as error:
            raise UsageError(
                f"shoal.Streams takes a function open_stream(index, count): {error}"
            ) from None
        self._open_stream = open_stream


@dataclass(frozen=True)
class _Block:
    samples: list[Any]
    state: Encoded | None
    generators: int
    """The stream's state, and a digest of its own generators, once these had been read."""

    @property
    def digest(self) -> str:
        return batches.digest(self.samples).value


@dataclass
class _Cursor:
    """An open stream. It is read one block ahead, so as to see its end coming."""

    blocks: Iterator[_Block]
    offset: int
    current: _Block
    next: _Block

    def advance(self) -> None:
        self.offset, self.current, self.next = self.offset + 1, self.next, next(self.blocks)


class OpenStreams:
    """Those of one epoch that this replica has needed so far."""

    def __init__(
        self,
        streams: Streams,
        key: tuple[int, int],
        shape: tuple[int, int],
        on_block: Callable[[], None],
        note: Callable[[str], None],
        *,
        drop_last: bool,
    ) -> None:
        """`key` is the seed and the epoch; `shape` the streams' number and a block's size."""
        self._open_stream, self._on_block, self._note = streams._open_stream, on_block, note
        self.epoch, self._key = key[1], (key[0], "streams", key[1])
        (self._count, self._size), self._drop_last = shape, drop_last
        self._cursors: dict[int, _Cursor] = {}
        self._can_seek = True
        """False once a stream's `state_dict` has proved to leave something out."""
        self._generators = Generators()
        """Those that outlast a stream, and so may be shared by several."""
        self._generators.search({"data": self._open_stream})

    def part(self, index: int, offset: int, position: StreamPosition, ahead: int = 0) -> Part:
        """Of the step at `offset`, before which the stream stood at `position`, or of the next."""
        if position.has_ended:
            return Part((), [])
        cursor = self._cursor(index, offset, position)
        samples = (cursor.next if ahead else cursor.current).samples
        start = (offset + ahead) * self._size
        return Part(range(start, start + len(samples)), samples)

    def position_after(self, index: int, offset: int, position: StreamPosition) -> StreamPosition:
        if position.has_ended:
            return position
        cursor = self._cursor(index, offset, position)
        samples = position.samples + len(cursor.current.samples)
        if not cursor.next.samples:
            return StreamPosition(samples, has_ended=True)
        return StreamPosition(
            samples, cursor.current.state, cursor.next.digest, cursor.next.generators
        )

    def _cursor(self, index: int, offset: int, position: StreamPosition) -> _Cursor:
        while True:  # Whichever read first shows that a shared generator advances is done again.
            known = len(self._generators.advancing)
            cursor = self._cursors.get(index)
            if cursor and cursor.offset == offset - 1:
                cursor.advance()
            elif cursor is None or cursor.offset != offset:
                cursor = self._cursors[index] = self._seek(index, offset, position)
            if len(self._generators.advancing) == known:
                return cursor
            self._cursors = {}

    def _seek(self, index: int, offset: int, position: StreamPosition) -> _Cursor:
        known = len(self._generators.advancing)
        if position.state and self._can_seek:
            cursor = self._open(index, offset, position.state)
            found = cursor.current.digest, cursor.current.generators
            is_whole = found == (position.upcoming, position.generators)
            if is_whole or len(self._generators.advancing) > known:
                return cursor
            self._can_seek = False
            self._note(
                f"stream {index} goes on otherwise from its state_dict, which leaves out a shuffle "
                "buffer or a generator, so it is read again from the epoch's start"
            )
        cursor = self._cursors.get(index) or self._open(index, 0, None)
        while cursor.offset < offset:
            cursor.advance()
        # The first is opened twice, so that even a job that is never disturbed is told.
        is_probed = (index, offset) == (0, 0)
        expected = next(self._blocks(0, 0, None)).digest if is_probed else position.upcoming
        is_keyed = len(self._generators.advancing) == known
        if expected and is_keyed and cursor.current.digest != expected:
            raise UsageError(
                f"stream {index} is not repeatable: it gave other samples when it was opened "
                "again. Give its shuffle a seed, list its files in order, and let open_stream make "
                "a new object each time"
            )
        return cursor

    def _open(self, index: int, offset: int, state: Encoded | None) -> _Cursor:
        blocks = self._blocks(index, offset, state)
        return _Cursor(blocks, offset, next(blocks), next(blocks))

    def _blocks(self, index: int, first: int, state: Encoded | None) -> Iterator[_Block]:
        generators = self._generators
        with generators.preserved():
            self._reseed()  # Alike for all streams, which may each take a part of one shuffle.
            stream: Any = self._open_stream(index, self._count)
            if not isinstance(stream, Iterable) and not hasattr(stream, "__getitem__"):
                raise UsageError(
                    f"open_stream must return an iterable of samples, not a {type(stream).__name__}"
                )
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(self.epoch)
            if state:
                stream.load_state_dict(state.decode())
            samples = iter(stream)
        has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        own = Generators()
        own.search({"stream": stream} if has_state else {}, leaving=generators.found())
        for number in itertools.count(first):
            self._on_block()
            with generators.preserved():
                self._reseed(index, number)
                block = list(itertools.islice(samples, self._size))
            if self._drop_last and len(block) < self._size:
                block = []
            saved = Encoded.of(stream.state_dict(), "a stream's state") if has_state else None
            yield _Block(block, saved, seeding.digest(repr(own.digests()).encode()))

    def _reseed(self, *place: int) -> None:
        seeding.reseed(*self._key, *place)
        self._generators.reseed(*self._key, *place, only=self._generators.advancing)
