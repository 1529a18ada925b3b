"""Module buffers, such as BatchNorm's statistics, which a forward pass changes.

Every micro-batch starts from the step's opening buffers, and those that micro-batch 0 leaves are
kept. So they too are independent of who computes what.
"""

from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor

from shoal.training.state.encoded import Encoded
from shoal.training.state.tensors import Packed, dtype_name, dtype_named
from shoal.training.state.tracked import TrackedState

_Shape = tuple[torch.dtype, torch.Size] | None
_ALIGNMENT = 16


class NewBuffers(Struct, array_like=True):
    values: Packed | None = None
    shapes: list[tuple[str, tuple[int, ...]] | None] | None = None
    """Given only if some buffer changed its shape or type."""
    attributes: Encoded | None = None


class _Bundle:
    """Copies of all buffers in one block, so that they compare and travel as one."""

    def __init__(self, shapes: list[_Shape], device: torch.device) -> None:
        self.shapes = shapes
        sizes = [shape[0].itemsize * shape[1].numel() if shape else 0 for shape in shapes]
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        self.block = torch.zeros(sum(padded), dtype=torch.uint8, device=device)
        self.views = [
            part[:size].view(shape[0]).view(shape[1]) if shape else None
            for part, size, shape in zip(self.block.split(padded), sizes, shapes, strict=True)
        ]


class Buffers:
    def __init__(self, state: TrackedState, device: torch.device) -> None:
        self._slots = [
            (part._buffers, name)
            for part in state.parts
            for name, buffer in part._buffers.items()
            if name not in part._non_persistent_buffers_set and _is_writable(buffer)
        ]
        self._attributes = state.attributes
        self._device = device
        self._originals: list[Tensor | None] = []
        self._opening: _Bundle | None = None
        self._latest: _Bundle | None = None

    def remember(self) -> None:
        self._attributes.remember()
        if self._slots:
            self._originals = self.current()
            self._opening = self._gather(self._opening)

    def restore(self) -> None:
        if self._opening:
            self._scatter(self._opening)
        self._attributes.restore()

    def take_changes(self) -> Callable[[], NewBuffers]:
        """Restores. Finding out what that has undone waits for a GPU, so it is left for later."""
        opening = latest = self._opening
        if opening:
            latest = self._latest = self._gather(self._latest)
            self._scatter(opening)
        replaced = self._attributes.restore()
        attributes = Encoded.of(replaced, "a module's attribute") if replaced else None

        def changes() -> NewBuffers:
            new = NewBuffers(attributes=attributes)
            if not (opening and latest):
                return new
            if latest.shapes != opening.shapes:
                new.shapes = [(dtype_name(s[0]), tuple(s[1])) if s else None for s in latest.shapes]
            if new.shapes or not torch.equal(latest.block, opening.block):
                new.values = Packed.of(latest.block)
            return new

        return changes

    def adopt(self, new: NewBuffers) -> None:
        if new.values:
            assert self._opening is not None
            if new.shapes is not None:
                shapes = [(dtype_named(s[0]), torch.Size(s[1])) if s else None for s in new.shapes]
                self._opening = _Bundle(shapes, self._device)
            self._opening.block.copy_(new.values.unpack())
            self._scatter(self._opening)
        if new.attributes:
            self._attributes.adopt(new.attributes.decode(self._device))

    def current(self) -> list[Tensor | None]:
        return [owner[name] for owner, name in self._slots]

    def _gather(self, bundle: _Bundle | None) -> _Bundle:
        current = self.current()
        shapes = list(map(_shape_of, current))
        if bundle is None or bundle.shapes != shapes:
            bundle = _Bundle(shapes, self._device)
        _copy(bundle.views, current)
        return bundle

    def _scatter(self, bundle: _Bundle) -> None:
        for (owner, name), original, view in zip(
            self._slots, self._originals, bundle.views, strict=True
        ):
            if _shape_of(original) == _shape_of(view):
                owner[name] = original
            else:
                owner[name] = None if view is None else torch.empty_like(view)
        _copy(self.current(), bundle.views)


def _shape_of(tensor: Tensor | None) -> _Shape:
    return None if tensor is None else (tensor.dtype, tensor.shape)


def _is_writable(buffer: Tensor | None) -> bool:
    if buffer is None:
        return True
    if buffer.layout is not torch.strided:
        return False
    return not any(
        size > 1 and step == 0 for size, step in zip(buffer.shape, buffer.stride(), strict=True)
    )


def _copy(targets: list[Tensor | None], sources: list[Tensor | None]) -> None:
    by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target is not None and source is not None:
            to, of = by_type.setdefault(target.dtype, ([], []))
            to.append(target)
            of.append(source)
    with torch.no_grad():
        for to, of in by_type.values():  # One kernel per type on a GPU.
            torch._foreach_copy_(to, of)
