"""State transfer: the holders send their state to newcomers, between two steps."""

from collections.abc import Callable, Collection

from msgspec import Struct
from torch import Tensor

from shoal.common.control.progress_page import Activity
from shoal.distributed.group import Group, PeerListener
from shoal.training.replica import relay
from shoal.training.replica.checkpoint_manager import CheckpointManager
from shoal.training.replica.job_state import JobState
from shoal.training.replica.link import Link
from shoal.training.replica.precopy import Copies, find_copied
from shoal.training.replica.quorum import Quorum
from shoal.training.replica.relay import Relay, TensorEntry
from shoal.training.state.frozen import Digests, find_held
from shoal.training.state.progress import Settings
from shoal.training.state.snapshot import Outline, Snapshot
from shoal.training.state.tensors import raw_bytes

_WORK = "the state transfer"

_OpenRelay = Callable[[list[TensorEntry]], Relay]
_Meeting = tuple[PeerListener | None, int]
"""This replica's listener, and the generation."""


class _Header(Struct):
    outline: Outline
    exact: bool
    settings: list[Settings]
    checkpoint_age: float
    held: list[int]
    """The tensors that are not sent, since every receiver has them."""
    copied: list[int]
    """Nor are these, of which every receiver has fetched a copy."""
    relayed: list[TensorEntry]
    """The rest, unless the leader itself sends them to each receiver."""


class StateTransfer:
    def __init__(self, job: JobState, checkpoints: CheckpointManager, link: Link) -> None:
        self.is_overwritten = False
        """Some of the job's state has been received."""
        self.frozen: Digests = {}
        """Of this replica's own frozen weights, while it waits to join."""
        self.copies = Copies()
        self._job, self._checkpoints, self._link = job, checkpoints, link

    def prepare_to_receive(self, listener: PeerListener | None) -> None:
        """For a newcomer, while nobody waits for it."""
        self.frozen = self._job.frozen.digests()
        if listener:
            with self._link.progress_page.doing(Activity.UNTIMED):
                self.copies.fetch(listener, self._link, self.frozen)

    def run(self, group: Group, quorum: Quorum, meeting: _Meeting, *, holds_state: bool) -> None:
        """Collective. A newcomer that this breaks off on still counts as having no state."""
        assert quorum.progress is not None
        if not holds_state:
            self._job.progress = quorum.progress
            if group.rank == 0:
                self._checkpoints.start_the_job()
                self.copy_among_shards(list(self._job.state.objects))
            else:
                self._job.check_entry(self._job.progress)
        donors = quorum.route.donors if quorum.route else []

        def open_relay(entries: list[TensorEntry]) -> Relay:
            assert quorum.route and meeting[0]
            return Relay(meeting[0], meeting[1], quorum.route, entries, group.wait)

        if group.rank == 0 and quorum.newcomers:
            self._lead(group, quorum, open_relay)
        elif group.rank in donors:
            self._donate(group, open_relay)
        elif group.rank in quorum.newcomers:
            self._receive(group, open_relay)
        self.copies = Copies()
        group.barrier()
        if quorum.mixed_platforms:
            self._job.end_exactness(quorum.mixed_platforms if group.rank == 0 else "")

    def copy_among_shards(self, names: list[str]) -> None:
        """From a replica's first process to its others, those of the objects that are whole."""
        shards, state = self._job.shards, self._job.state
        if shards.size > 1:
            whole = [name for name in names if not state.snapshot([name]).outline.sharded_names()]
            whole = shards.first("sharing the leader's state", whole, list[str])
            self.copy_from_leader(shards, whole)

    def copy_from_leader(self, group: Group, names: Collection[str]) -> None:
        """Collective. The others take the leader's values of those tracked objects."""
        if group.rank:
            self._receive(group, None)
        if group.rank or group.size == 1:
            return
        with self._link.progress_page.doing(Activity.COPYING_STATE):
            snapshot = self._job.state.snapshot(names)
        with self._link.expecting_progress(_WORK):
            header, blocks = self._header(snapshot, [], [], []), map(self._read, snapshot.tensors)
            group.hand_out(list(range(1, group.size)), header, blocks)

    def _lead(self, group: Group, quorum: Quorum, open_relay: _OpenRelay) -> None:
        with self._link.progress_page.doing(Activity.COPYING_STATE):
            snapshot = self._job.state.snapshot()
            held, copied = find_held(snapshot, quorum.frozen), find_copied(snapshot, quorum.copied)
        outline, tensors, skipped = snapshot.outline, snapshot.tensors, {*held, *copied}
        tracked = set(outline.names())
        entries = [
            TensorEntry(number, tensors[number].nbytes, name.partition(".")[0] not in tracked)
            for number, name in enumerate(outline.tensor_names())
            if number not in skipped
        ]
        is_relayed = quorum.route and sum(tensor.size for tensor in entries) >= relay.WORTH_RELAYING
        header = self._header(snapshot, held, copied, entries if is_relayed else [])
        with self._link.expecting_progress(_WORK):
            if quorum.route and (helpers := quorum.route.donors[1:]):
                group.hand_out(helpers, header, ())
            blocks = (self._read(tensors[tensor.number]) for tensor in entries if not is_relayed)
            group.hand_out(quorum.newcomers, header, blocks)
            if is_relayed:
                open_relay(entries).donate(0, lambda number: self._read(tensors[number]))

    def _donate(self, group: Group, open_relay: _OpenRelay) -> None:
        header: _Header = group.take_header(_Header)
        if not header.relayed:
            return
        with self._link.progress_page.doing(Activity.COPYING_STATE):
            own = self._job.state.snapshot(with_attributes=False)
        tensors = dict(zip(own.outline.tensor_names(), own.tensors, strict=True))
        names, sizes = header.outline.tensor_names(), {c.number: c.size for c in header.relayed}

        def read(number: int) -> memoryview:
            tensor = tensors.get(names[number])
            if tensor is None or tensor.nbytes != sizes[number]:  # The leader will send its own.
                return memoryview(bytes(sizes[number]))
            return self._read(tensor)

        with self._link.expecting_progress(_WORK):
            open_relay(header.relayed).donate(group.rank, read)

    def _receive(self, group: Group, open_relay: _OpenRelay | None) -> None:
        """With `open_relay`, as a newcomer, whose own values are of no account."""
        header: _Header = group.take_header(_Header)
        progress, state = self._job.progress, self._job.state
        progress.exact, progress.settings = header.exact, header.settings
        self._checkpoints.saver.age = header.checkpoint_age
        self.is_overwritten, self.frozen = True, {}
        tensors = state.make_room(header.outline, in_place=bool(open_relay), held=set(header.held))
        tensor_names = header.outline.tensor_names()
        for number in header.copied:
            tensors[number] = self.copies.tensors[tensor_names[number]]
        with self._link.expecting_progress(_WORK):
            if open_relay and header.relayed:
                open_relay(header.relayed).receive(group.rank, lambda n: raw_bytes(tensors[n]))
            else:
                for tensor in _without(header.held + header.copied, tensors):
                    group.take_block(raw_bytes(tensor))
        with self._link.progress_page.doing(Activity.COPYING_STATE):
            state.load(Snapshot(header.outline, tensors))

    def _header(
        self, snapshot: Snapshot, held: list[int], copied: list[int], relayed: list[TensorEntry]
    ) -> _Header:
        progress, age = self._job.progress, self._checkpoints.saver.age
        return _Header(
            snapshot.outline, progress.exact, progress.settings, age, held, copied, relayed
        )

    def _read(self, tensor: Tensor) -> memoryview:
        with self._link.progress_page.doing(Activity.COPYING_STATE):
            return raw_bytes(tensor)


def _without(numbers: list[int], tensors: list[Tensor]) -> list[Tensor]:
    skipped = set(numbers)
    return [tensor for number, tensor in enumerate(tensors) if number not in skipped]
