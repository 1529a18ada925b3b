"""The objects given to `run.track`."""

from collections import OrderedDict, deque
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.errors import UsageError
from shoal.state import codec
from shoal.state.snapshot import ModuleFlags, Outline, Snapshot
from shoal.state.tensors import TensorSpec, dtype_name

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_LONG_LIST = 64


class TrackedState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.objects: dict[str, Any] = {}
        self.parameters: dict[str, Tensor] = {}
        """Of the modules and optimizers, each once, as of the last `survey`."""
        self._reserve: dict[TensorSpec, list[Tensor]] = {}

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {name: obj for name, obj in self.objects.items() if isinstance(obj, nn.Module)}

    def holds(self, candidate: object) -> bool:
        return any(candidate is obj for obj in self.objects.values())

    def add(self, objects: Mapping[str, Any]) -> None:
        checked = {name: _trackable(name, obj) for name, obj in objects.items()}
        Snapshot.of({name: _state_of(obj) for name, obj in checked.items()}, {})
        self.objects.update(checked)

    def survey(self) -> None:
        """Find the parameters. Called whenever a loop begins, since a script may swap layers."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, module in self.modules.items():
            for key, parameter in module.named_parameters():
                found.setdefault(id(parameter), (f"{name}.{key}", parameter))
        for name, obj in self.objects.items():
            if isinstance(obj, Optimizer):
                for index, tensor in enumerate(_optimized(obj)):
                    if id(tensor) not in found:
                        found[id(tensor)] = (self._place_of(tensor, name, index), tensor)
            elif isinstance(obj, torch.amp.GradScaler):
                # It wakes on its first loss, and a replica may have to step without having had one.
                obj.scale(torch.zeros((), device=self._device))
        self.parameters = dict(found.values())

    def describe(self) -> dict[str, str]:
        """What must be alike for one replica's state to fit another."""
        kinds = {f"tracked {name}": f"a {type(obj).__name__}" for name, obj in self.objects.items()}
        return kinds | {
            f"parameter {name}": f"{dtype_name(parameter.dtype)}{list(parameter.shape)}"
            for name, parameter in self.parameters.items()
        }

    def snapshot(self, names: Collection[str] | None = None) -> Snapshot:
        chosen = [name for name in self.objects if names is None or name in names]
        states = {name: _state_of(self.objects[name]) for name in chosen}
        flags = {
            name: ModuleFlags(
                [part.training for part in module.modules()],
                [parameter.requires_grad for parameter in module.parameters()],
                dict(getattr(states[name], "_metadata", {})),
            )
            for name, module in self.modules.items()
            if name in states
        }
        return Snapshot.of(states, flags)

    def reserve_room(self) -> None:
        """Fault in memory for two moments per optimized parameter, while nobody is waiting.
        What the job's optimizers turn out not to need is freed when the state arrives."""
        self._reserve = {}
        optimizers = [obj for obj in self.objects.values() if isinstance(obj, Optimizer)]
        for tensor in [t for o in optimizers for t in _optimized(o) if t.requires_grad]:
            spec = TensorSpec.of(tensor)
            self._reserve.setdefault(spec, []).extend(spec.allocate().zero_() for _ in range(2))

    def make_room(self, outline: Outline, *, in_place: bool) -> list[Tensor]:
        """Tensors to receive a snapshot in. `in_place` uses the modules' own, which saves a copy
        and leaves them garbled if the transfer breaks off."""
        room: dict[int, Tensor] = {}
        if in_place:
            own = self.snapshot(self.modules)
            places = {(entry.owner, entry.key): entry.tensor for entry in own.outline.entries}
            for entry in outline.entries:
                number = places.get((entry.owner, entry.key))
                if number is not None and own.outline.specs[number] == outline.specs[entry.tensor]:
                    tensor = own.tensors[number]
                    if tensor.is_cpu and tensor.is_contiguous():
                        room[entry.tensor] = tensor
        reserve, self._reserve = self._reserve, {}
        for number, spec in enumerate(outline.specs):
            if number not in room:
                room[number] = reserve[spec].pop() if reserve.get(spec) else spec.allocate()
        return [room[number] for number in range(len(room))]

    def load(self, snapshot: Snapshot) -> None:
        self._reserve = {}
        outline = snapshot.outline
        # Modules copy into tensors of their own, so theirs need not be moved first.
        adopted = {entry.tensor for entry in outline.entries if entry.owner not in outline.modules}
        tensors = [
            outline.specs[number].place(tensor, self._device) if number in adopted else tensor
            for number, tensor in enumerate(snapshot.tensors)
        ]
        for name, form in outline.values.items():
            obj, state = self.objects[name], codec.decode(form, tensors)
            try:
                if isinstance(obj, nn.Module):
                    _load_module(obj, state, outline.modules[name])
                elif isinstance(obj, Optimizer):
                    _load_optimizer(obj, state)
                elif hasattr(obj, "load_state_dict"):
                    obj.load_state_dict(state)
                else:
                    _load_dict(obj, state)
            except (RuntimeError, ValueError, KeyError) as error:
                reason = " ".join(str(error).split())[:400]
                raise UsageError(f"the job's {name} does not fit this one: {reason}") from error

    def fingerprint(self) -> dict[str, object]:
        """Cheap, and changes with the state, buffers aside. Meaningful in this process only."""
        marks: dict[str, object] = {name: p._version for name, p in self.parameters.items()}
        for name, obj in self.objects.items():
            if isinstance(obj, Optimizer):
                settings = [{k: v for k, v in g.items() if k != "params"} for g in obj.param_groups]
                marks[name] = _mark(settings)
            elif not isinstance(obj, nn.Module):
                marks[name] = _mark(_state_of(obj))
        return marks

    def _place_of(self, tensor: Tensor, optimizer: str, index: int) -> str:
        """An optimizer's state_dict lacks the parameters' values, so they need another holder."""
        for name, obj in self.objects.items():
            if isinstance(obj, dict):
                for key, value in obj.items():
                    if value is tensor:
                        return f"{name}.{key}"
        raise UsageError(
            f"{optimizer} updates a parameter (number {index}, of shape {list(tensor.shape)}) that "
            "is not tracked; pass its module to run.track, or a dict that holds it"
        )


def _trackable(name: str, obj: Any) -> Any:
    if not name.isidentifier():
        raise UsageError(f"run.track: {name!r} is not a Python name")
    if isinstance(obj, nn.Module):
        obj = getattr(obj, "_orig_mod", obj)  # So that torch.compile leaves no mark on the keys.
        if any(isinstance(part, _WRAPPERS) for part in obj.modules()):
            raise UsageError(
                f"{name} is wrapped in DistributedDataParallel or DataParallel; use the plain "
                "model, since Shoal adds the gradients up itself"
            )
        if any(map(nn.parameter.is_lazy, obj.parameters())):
            raise UsageError(f"{name} has lazy parameters; run one batch through it first")
    elif not isinstance(obj, dict) and not hasattr(obj, "load_state_dict"):
        raise UsageError(
            f"cannot track {name}, of type {type(obj).__name__}: it has no state_dict and "
            "load_state_dict. Keep plain values in a dict, and track that"
        )
    return obj


def _state_of(obj: Any) -> Any:
    return obj.state_dict() if hasattr(obj, "load_state_dict") else dict(obj)


def _optimized(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _load_module(module: nn.Module, state: dict[str, Any], flags: ModuleFlags) -> None:
    state = OrderedDict(state)
    setattr(state, "_metadata", flags.versions)  # noqa: B010 (where torch looks for them)
    module.load_state_dict(state)
    for part, training in zip(module.modules(), flags.training, strict=True):
        part.training = training
    for parameter, trainable in zip(module.parameters(), flags.trainable, strict=True):
        parameter.requires_grad_(trainable)


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # torch casts state to its parameter's type, which the original need not have had.
    for index, parameter in enumerate(_optimized(optimizer)):
        for key, value in state.get("state", {}).get(index, {}).items():
            if isinstance(value, Tensor):
                cast = optimizer.state[parameter][key]
                optimizer.state[parameter][key] = value.to(cast.device)


def _load_dict(target: dict[Any, Any], state: dict[Any, Any]) -> None:
    for key, value in state.items():
        old = target.get(key)
        if isinstance(old, Tensor) and old.requires_grad:  # An optimizer knows it by identity.
            state[key] = old
            old.detach().copy_(value)
    target.clear()
    target.update(state)


def _mark(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr(), value._version
    if isinstance(value, dict):
        return [(key, _mark(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return len(value), [_mark(item) for item in value[-_LONG_LIST:]]
    if isinstance(value, float):
        return value.hex()  # NaN would not equal itself.
    if value is None or isinstance(value, int | str):
        return value
    return len(value) if isinstance(value, set | deque) else None
