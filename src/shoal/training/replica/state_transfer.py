"""State transfer: the leader sends its state to newcomers, between two steps."""

from collections.abc import Collection, Iterator

from msgspec import Struct
from torch import Tensor

from shoal.common.control.progress_page import Activity
from shoal.distributed.group import Group, PeerListener
from shoal.training.replica.checkpoint_manager import CheckpointManager
from shoal.training.replica.job_state import JobState
from shoal.training.replica.link import Link
from shoal.training.replica.precopy import Copies, find_copied
from shoal.training.replica.quorum import Quorum
from shoal.training.state.frozen import Digests, find_held
from shoal.training.state.progress import Settings
from shoal.training.state.snapshot import Outline, Snapshot
from shoal.training.state.tensors import raw_bytes


class _Header(Struct):
    outline: Outline
    exact: bool
    settings: list[Settings]
    checkpoint_age: float
    held: list[int]
    """The tensors that are not sent, since every receiver has them."""
    copied: list[int]
    """Nor are these, of which every receiver has fetched a copy."""


class StateTransfer:
    def __init__(self, job: JobState, checkpoints: CheckpointManager, link: Link) -> None:
        self.is_overwritten = False
        """Some of the job's state has been received."""
        self.frozen: Digests = {}
        """Of this replica's own frozen weights, while it waits to join."""
        self.copies = Copies()
        self._job, self._checkpoints, self._link = job, checkpoints, link

    def take_stock(self, listener: PeerListener | None) -> None:
        """For a newcomer, while nobody waits for it."""
        self.frozen = self._job.frozen.digests()
        if listener:
            with self._link.progress_page.doing(Activity.UNTIMED):
                self.copies.fetch(listener, self._link, self.frozen)

    def admit(self, group: Group, quorum: Quorum, *, holds_state: bool) -> None:
        """Collective. A newcomer that this breaks off on still counts as having no state."""
        assert quorum.progress is not None
        if not holds_state:
            self._job.progress = quorum.progress
            if group.rank == 0:
                self._checkpoints.start_the_job()
                self.copy_among_shards(list(self._job.state.objects))
            else:
                self._job.check_entry(self._job.progress)
        self.copy_from_leader(group, quorum.newcomers, None, quorum)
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
            self.copy_from_leader(shards, list(range(1, shards.size)), whole, None)

    def copy_from_leader(
        self, group: Group, ranks: list[int], names: Collection[str] | None, quorum: Quorum | None
    ) -> None:
        """`names` None is everything, for replicas whose own values are of no account."""
        progress, progress_page = self._job.progress, self._link.progress_page
        if group.rank == 0 and ranks:
            with progress_page.doing(Activity.COPYING_STATE):
                snapshot = self._job.state.snapshot(names)
                held = find_held(snapshot, quorum.frozen) if quorum else []
                copied = find_copied(snapshot, quorum.copied) if quorum else []
            age = self._checkpoints.saver.age
            header = _Header(snapshot.outline, progress.exact, progress.settings, age, held, copied)
            with self._link.expecting_progress("the state transfer"):
                group.hand_out(
                    ranks, header, self._blocks(_without(held + copied, snapshot.tensors))
                )
        elif group.rank in ranks:
            header = group.take_header(_Header)
            progress.exact, progress.settings = header.exact, header.settings
            self._checkpoints.saver.age = header.checkpoint_age
            self.is_overwritten, self.frozen = True, {}
            tensors = self._job.state.make_room(
                header.outline, in_place=names is None, held=set(header.held)
            )
            tensor_names = header.outline.tensor_names()
            for number in header.copied:
                tensors[number] = self.copies.tensors[tensor_names[number]]
            with self._link.expecting_progress("the state transfer"):
                for tensor in _without(header.held + header.copied, tensors):
                    group.take_block(raw_bytes(tensor))
            with progress_page.doing(Activity.COPYING_STATE):
                self._job.state.load(Snapshot(header.outline, tensors))

    def _blocks(self, tensors: list[Tensor]) -> Iterator[memoryview]:
        for tensor in tensors:
            with self._link.progress_page.doing(Activity.COPYING_STATE):
                block = raw_bytes(tensor)
            yield block


def _without(numbers: list[int], tensors: list[Tensor]) -> list[Tensor]:
    skipped = set(numbers)
    return [tensor for number, tensor in enumerate(tensors) if number not in skipped]
