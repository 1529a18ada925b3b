"""Pre-copy, as in the live migration of a virtual machine: a newcomer fetches the state that does
not change while the others train, so that they pause only for the rest.

The leader reads its tensors with no lock. In the pause it compares checksums of all their values,
and sends again whatever differs.
"""

import contextlib
import logging

import xxhash
from torch import Tensor

from shoal.common.control.connection import Connection
from shoal.common.control.messages import Assignment
from shoal.distributed.abortable import AbortableWork
from shoal.distributed.group import PeerListener
from shoal.errors import ShoalError
from shoal.training.replica.link import Link
from shoal.training.state.frozen import Digests, weight_digest
from shoal.training.state.snapshot import Snapshot
from shoal.training.state.steady import SteadyTensors
from shoal.training.state.tensors import TensorSpec, raw_bytes
from shoal.training.state.tracked import TrackedState

_LONGEST_BETWEEN_SURVEYS = 256
"""In steps."""
_REQUEST_LIMIT = 1 << 26

_Request = tuple[Digests, list[str]]
"""The newcomer's own frozen weights, and the names of the copies that it has."""

logger = logging.getLogger(__name__)


class PrecopySource:
    """The leader's side. It answers from another thread, wherever the script is."""

    def __init__(self, state: TrackedState, listener: PeerListener) -> None:
        self._state, self._steady, self._boundaries = state, SteadyTensors(), 0
        listener.on_out_of_band = lambda peer: AbortableWork(
            lambda: self._serve(peer), state.device
        )

    def begin_call(self) -> None:
        self._boundaries = 0

    def at_boundary(self) -> None:
        self._boundaries += 1
        if self._boundaries.bit_count() == 1 or self._boundaries % _LONGEST_BETWEEN_SURVEYS == 0:
            with contextlib.suppress(ShoalError):  # Whoever needs the state will say why.
                self._steady.survey(self._state.snapshot(with_attributes=False))

    def _serve(self, newcomer: Connection) -> None:
        with contextlib.closing(newcomer), contextlib.suppress(OSError):
            frozen, names = newcomer.receive(_Request, _REQUEST_LIMIT)
            copied = set(names)
            for name, tensor in self._steady.live():
                if name in copied or (name in frozen and frozen[name] == weight_digest(tensor)):
                    continue
                newcomer.send((name, TensorSpec.of(tensor)))
                newcomer.write(raw_bytes(tensor))
            newcomer.send(None)


class Copies:
    """A newcomer's side. They lie apart from its own state, which it may yet have to start from."""

    def __init__(self) -> None:
        self.digests: Digests = {}
        self.tensors: dict[str, Tensor] = {}

    def fetch(self, listener: PeerListener, link: Link, frozen: Digests) -> None:
        """What does not come now comes in the pause, so a failure is of no account."""
        if not (first := link.assignment) or first.rank is not None or first.dismissed:
            return

        def is_moot(latest: Assignment) -> bool:
            return latest.leader != first.leader or latest.dismissed or latest.rank is not None

        try:
            leader = listener.dial_out_of_band(first, link.wait_unless(is_moot))
            with contextlib.closing(leader), link.expecting_progress("the pre-copy"):
                leader.send((frozen, list(self.digests)))
                while offer := leader.receive(tuple[str, TensorSpec] | None):
                    self._take(leader, *offer)
        except OSError as error:
            logger.debug("the pre-copy broke off: %s", error)

    def _take(self, leader: Connection, name: str, spec: TensorSpec) -> None:
        values = spec.allocate()
        leader.read_into(raw_bytes(values))
        self.tensors[name], self.digests[name] = values, _digest(spec, values)


def find_copied(snapshot: Snapshot, digests: Digests) -> list[int]:
    """The numbers of the snapshot's tensors of which those are the checksums of true copies."""
    # Keys with dots can give two tensors one name, and those must not come to share a copy.
    numbers = {name: number for number, name in enumerate(snapshot.outline.tensor_names())}
    return [
        number
        for name, number in numbers.items()
        if name in digests
        and digests[name] == _digest(snapshot.outline.specs[number], snapshot.tensors[number])
    ]


def _digest(spec: TensorSpec, values: Tensor) -> int:
    checksum = xxhash.xxh3_64(repr((spec.dtype, spec.shape)).encode())
    checksum.update(raw_bytes(values))
    return checksum.intdigest()
