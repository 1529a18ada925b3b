"""Tracked state in the form in which it is sent, saved and compared."""

from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash
from msgspec import Struct
from torch import Tensor

from shoal.training.state import codec
from shoal.training.state.shards import local
from shoal.training.state.tensors import TensorSpec, raw_bytes


class Entry(Struct, frozen=True, array_like=True):
    """One place where a tensor stands. Tied weights are one tensor in several places."""

    owner: str
    key: str
    tensor: int


class ModuleFlags(Struct, frozen=True):
    """What a state_dict leaves out, and a loop may change: `eval()` and `requires_grad_()`."""

    training: list[bool]
    trainable: list[bool]
    versions: dict[str, dict[str, Any]]


class Outline(Struct):
    """All but the tensors' values."""

    values: dict[str, Any] = {}
    modules: dict[str, ModuleFlags] = {}
    entries: list[Entry] = []
    specs: list[TensorSpec] = []
    groups: dict[str, list[list[str]]] = {}
    """The names of each optimizer's parameters, which its state knows by position."""

    def names(self) -> list[str]:
        """Of the tracked objects. The other owners' names are not identifiers."""
        return [name for name in self.values if name.isidentifier()]

    def sharded_names(self) -> set[str]:
        """The owner, a dot and the key of each place where a shard stands."""
        return {f"{e.owner}.{e.key}" for e in self.entries if self.specs[e.tensor].rows is not None}

    def tensor_names(self) -> list[str]:
        """By number, the owner, a dot and the key of the first place where a tensor stands."""
        names = {entry.tensor: f"{entry.owner}.{entry.key}" for entry in reversed(self.entries)}
        return [names[number] for number in range(len(self.specs))]


@dataclass
class Snapshot:
    outline: Outline
    tensors: list[Tensor]

    @classmethod
    def of(cls, states: dict[str, Any], modules: dict[str, ModuleFlags]) -> "Snapshot":
        """The tensors are the live ones, not copies."""
        self = cls(Outline(modules=modules), [])
        numbers: dict[object, int] = {}

        def keep(path: codec.Path, tensor: Tensor) -> int:
            own = local(tensor)
            # Shards with no rows have no address, and every process must count alike.
            address = own.data_ptr() if own is tensor else own.untyped_storage()._cdata
            identity = address, own.device, own.dtype, tensor.shape, own.stride()
            if identity not in numbers:
                numbers[identity] = len(self.tensors)
                self.tensors.append(own.detach())
                self.outline.specs.append(TensorSpec.of(tensor))
            entry = Entry(str(path[0]), codec.label(path[1:]), numbers[identity])
            self.outline.entries.append(entry)
            return entry.tensor

        for name, state in states.items():
            self.outline.values[name] = codec.encode(state, (name,), keep)
        return self

    def copy(self, reusing: "Snapshot | None" = None) -> "Snapshot":
        """A copy on the CPU, in the memory of an earlier one if that fits."""
        if reusing and reusing.outline.specs == self.outline.specs:
            targets = reusing.tensors
        else:
            targets = [spec.allocate() for spec in self.outline.specs]
        for target, tensor in zip(targets, self.tensors, strict=True):
            target.copy_(tensor)
        return Snapshot(self.outline, targets)

    def tensor_digests(self) -> list[int]:
        return [xxhash.xxh3_64_intdigest(raw_bytes(tensor)) for tensor in self.tensors]

    def digests(self) -> dict[str, int]:
        """A checksum for each tensor, and for each top-level key of the other values."""
        hashes = self.tensor_digests()
        found = {f"{e.owner}.{e.key}": hashes[e.tensor] for e in self.outline.entries}
        for name, form in self.outline.values.items():
            is_mapping = isinstance(form, list) and form[0] in ("dict", "ordered")
            for key, value in form[1] if is_mapping else [("", form)]:
                digest = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(value))
                found.setdefault(f"{name}.{key}", digest)
        for name, groups in self.outline.groups.items():
            found[f"{name}.params"] = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(groups))
        return found
