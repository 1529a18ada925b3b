"""The objects given to `run.track`."""

import itertools
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from shoal.errors import UsageError
from shoal.training.state import codec, optimizers, reach, shards
from shoal.training.state.attributes import Attributes
from shoal.training.state.helpers import Helpers
from shoal.training.state.marks import Identities, is_dense, mark
from shoal.training.state.names import Names
from shoal.training.state.progress import PARAMETER_ORDER
from shoal.training.state.snapshot import ModuleFlags, Outline, Snapshot
from shoal.training.state.tensors import TensorSpec, dtype_name

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_ATTRIBUTES = "module attributes"
_HELPERS = "helper objects"
_FRAMEWORK = "framework state"
"""Their owners in a snapshot. No tracked object has a space in its name."""


class FrameworkState(Protocol):
    """An adapter's. It goes to newcomers and checkpoints, but replicas do not compare it, since
    it holds times and paths."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def fingerprint(self) -> object:
        """Cheap, and changes with whatever a step must not change twice."""

    def modules(self) -> dict[str, nn.Module]:
        """Those whose weights are part of it."""


class TrackedState:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.objects: dict[str, Any] = {}
        self.parameters: dict[str, Tensor] = {}
        """Of the modules and optimizers, each once, as of the last `survey`."""
        self.parts: list[nn.Module] = []
        """The modules with all their descendants."""
        self.attributes, self.helpers = Attributes(), Helpers()
        self.framework: FrameworkState | None = None
        self._names = Names()
        self._nearby: dict[str, nn.Module] = {}
        """The script's other modules, such as its loss, whose attributes are carried too."""
        self._shapes: dict[str, tuple[torch.dtype, torch.Size]] = {}
        self._structure = Identities([])
        self._sharded: list[FSDPModule] = []
        self._finite: list[str] = []
        self._reserve: dict[TensorSpec, list[Tensor]] = {}

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {name: obj for name, obj in self.objects.items() if isinstance(obj, nn.Module)}

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: obj for name, obj in self.objects.items() if isinstance(obj, Optimizer)}

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters.values() if parameter.requires_grad]

    def holds(self, candidate: object) -> bool:
        return any(candidate is obj for obj in self.objects.values())

    def add(self, objects: Mapping[str, Any]) -> None:
        checked = {name: _trackable(name, obj) for name, obj in objects.items()}
        Snapshot.of({name: _state_of(obj) for name, obj in checked.items()}, {})
        self.objects.update(checked)
        self.attributes.watch(self.modules, keep_others=True)

    def remove(self, names: Collection[str]) -> None:
        """Between calls. Nothing of those objects is held on to."""
        self.objects = {name: obj for name, obj in self.objects.items() if name not in names}
        self.parameters, self._shapes, self._finite, self._sharded = {}, {}, [], []
        self._note_structure()

    def survey(self, variables: Mapping[str, Any]) -> None:
        """Called whenever a call begins, since a script may swap layers."""
        self._sharded = shards.sharded_parts(self.modules.values())
        self.reshard()
        nearby = reach.find(variables, nn.Module, reach.NEARBY, avoiding=(Dataset, DataLoader))
        self._nearby = {f"${path}": module for path, module in self._names.assign(nearby).items()}
        self.parameters = self._find_parameters(must_be_held=True)
        self._shapes, self._finite = _shapes_of(self.parameters), []
        self._note_structure()
        self.helpers.search(variables, self.objects, self.parameters.values())
        for obj in self.objects.values():
            if isinstance(obj, torch.amp.GradScaler):
                # It wakes on its first loss, and a replica may have to step without having had one.
                obj.scale(torch.zeros((), device=self.device))

    def release(self) -> None:
        """Called when a call has ended."""
        self._nearby = {}
        self.attributes.remember()
        self.attributes.release(self.modules)
        self.helpers.release()

    def reshard(self) -> None:
        """A forward pass with no backward leaves some modules with gathered weights, which no
        optimizer would update."""
        for module in self._sharded:
            module.reshard()

    def check_parameters(self) -> None:
        """Raises if they are not those of the survey: a newcomer's script would build the old."""
        self.reshard()
        found, is_restructured = self.parameters, self._structure.have_changed()
        if is_restructured:
            found = self._find_parameters(must_be_held=False)
        shapes = _shapes_of(found)
        if is_restructured or shapes != self._shapes:
            for name in {**self.parameters, **found}:
                is_same = found.get(name) is self.parameters.get(name)
                if not is_same or shapes[name] != self._shapes[name]:
                    raise UsageError(
                        f"the parameter {name} was replaced, reshaped, added or removed in the "
                        "middle of a loop; end the loop, make the change, and go on with another "
                        "run.steps"
                    )
            self._note_structure()

    def note_finite(self) -> None:
        """A parameter may start with infinities, for a transition that is forbidden say."""
        self._finite = [name for name, p in self.parameters.items() if _is_finite(p)]

    def find_non_finite(self) -> str | None:
        """Among those that `note_finite` found finite."""
        return next((name for name in self._finite if not _is_finite(self.parameters[name])), None)

    def expected_bytes(self) -> int:
        """Of this process's part of a checkpoint, with the moments that are yet to be made."""
        size = sum(tensor.nbytes for tensor in self.snapshot().tensors)
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups if not optimizer.state else ():
                moments = 2 if "betas" in group else bool(group.get("momentum"))
                trained = (shards.local(p) for p in group["params"] if p.requires_grad)
                size += moments * sum(parameter.nbytes for parameter in trained)
        return size

    def groups_of(self, optimizer: Optimizer) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]

    def describe(self, leaving: Collection[str] = ()) -> dict[str, str]:
        """What must be alike for one replica's state to fit another, but for some objects."""
        kinds = {
            n: f"a {type(obj).__name__}" for n, obj in self.objects.items() if n not in leaving
        }
        shapes = {
            name: f"{dtype_name(dtype)}{list(shape)}"
            for name, (dtype, shape) in self._shapes.items()
            if name.partition(".")[0] not in leaving
        }
        order = zlib.crc32(repr(list(shapes)).encode())  # Gradients are exchanged by position.
        signature = {f"tracked {name}": kind for name, kind in kinds.items()}
        signature |= {f"parameter {name}": shape for name, shape in shapes.items()}
        return signature | {PARAMETER_ORDER: f"{order:08x}"}

    def snapshot(
        self, names: Collection[str] | None = None, *, with_attributes: bool = True
    ) -> Snapshot:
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
        if with_attributes and (moved := self.attributes.moved(names)):
            states[_ATTRIBUTES] = moved
        if with_attributes and names is None and (helpers := self.helpers.moved()):
            states[_HELPERS] = helpers
        if with_attributes and names is None and self.framework:
            states[_FRAMEWORK] = self.framework.state_dict()
        snapshot = Snapshot.of(states, flags)
        snapshot.outline.groups = {
            name: self.groups_of(obj) for name, obj in self.optimizers.items() if name in states
        }
        return snapshot

    def reserve_room(self) -> None:
        """Fault in memory for two moments per optimized parameter, while nobody is waiting.
        What the job's optimizers turn out not to need is freed when the state arrives."""
        self._reserve = {}
        for optimizer in self.optimizers.values():
            for tensor in optimizers.parameters_of(optimizer):
                if tensor.requires_grad:
                    spec = TensorSpec.of(tensor)
                    moments = (spec.allocate().zero_() for _ in range(2))
                    self._reserve.setdefault(spec, []).extend(moments)

    def make_room(
        self, outline: Outline, *, in_place: bool, held: Collection[int] = ()
    ) -> list[Tensor]:
        """Tensors to receive a snapshot in. `in_place` uses the modules' own, which saves a copy
        and leaves them garbled if the transfer breaks off. The `held` ones are not received."""
        room: dict[int, Tensor] = {}
        if in_place:
            own = self.snapshot(self.modules, with_attributes=False)
            places = {(entry.owner, entry.key): entry.tensor for entry in own.outline.entries}
            for entry in outline.entries:
                number = places.get((entry.owner, entry.key))
                if number is not None and own.outline.specs[number] == outline.specs[entry.tensor]:
                    tensor = own.tensors[number]
                    if entry.tensor in held or (tensor.is_cpu and tensor.is_contiguous()):
                        room[entry.tensor] = tensor
        assert room.keys() >= set(held)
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
            outline.specs[number].place(tensor, self.device) if number in adopted else tensor
            for number, tensor in enumerate(snapshot.tensors)
        ]
        if mesh := shards.mesh_of(self.parameters.values()):
            for number, spec in enumerate(outline.specs):
                if spec.rows is not None:
                    tensors[number] = shards.as_shard(tensors[number], spec.rows, mesh)
        for name, form in outline.values.items():
            try:
                self._load(name, codec.decode(form, tensors), outline)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, KeyError) as error:
                reason = " ".join(str(error).split())[:400]
                raise UsageError(f"the job's {name} does not fit this one: {reason}") from error

    def fingerprint(self) -> dict[str, object]:
        """Cheap, and changes with the state, buffers aside. Meaningful in this process only."""
        marks: dict[str, object] = {name: p._version for name, p in self.parameters.items()}
        for name, obj in self.objects.items():
            if isinstance(obj, Optimizer):
                settings = [{k: v for k, v in g.items() if k != "params"} for g in obj.param_groups]
                marks[name] = mark(settings)
            elif not isinstance(obj, nn.Module):
                state = _state_of(obj)
                marks[name] = mark(state)
                may_copy = not isinstance(obj, (dict, LRScheduler))
                if may_copy and marks[name] != mark(_state_of(obj)):
                    marks[name] = mark(state, by_value=True)
        return marks

    def _load(self, name: str, state: Any, outline: Outline) -> None:
        if name == _ATTRIBUTES:
            self.attributes.adopt(state)
        elif name == _HELPERS:
            self.helpers.adopt(state)
        elif name == _FRAMEWORK:
            if self.framework:
                self.framework.load_state_dict(state)
        elif isinstance(obj := self.objects[name], nn.Module):
            _load_module(obj, state, outline.modules[name])
        elif isinstance(obj, Optimizer):
            if name in outline.groups:
                optimizers.regroup(obj, outline.groups[name], self.parameters)
            optimizers.load(obj, state)
        elif hasattr(obj, "load_state_dict"):
            obj.load_state_dict(state)
        else:
            _load_dict(obj, state)

    def _find_parameters(self, *, must_be_held: bool) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for name, module in self.modules.items():
            for key, parameter in module.named_parameters():
                found.setdefault(id(parameter), (f"{name}.{key}", parameter))
        others = {
            self._place_of(tensor, name, index, must_be_held=must_be_held): tensor
            for name, optimizer in self.optimizers.items()
            for index, tensor in enumerate(optimizers.parameters_of(optimizer))
            if id(tensor) not in found
        }
        # In an order that does not depend on a set's, or on that of the arguments of `track`.
        named = [*found.values(), *((name, others[name]) for name in sorted(others))]
        return dict(sorted(named, key=lambda item: item[0].partition(".")[0]))

    def _note_structure(self) -> None:
        parts = {id(part): part for model in self.modules.values() for part in model.modules()}
        self.parts = list(parts.values())
        self.attributes.watch(self.modules | self._nearby, keep_others=False)
        tables = [table for part in self.parts for table in (part._parameters, part._modules)]
        views = [view for table in tables for view in (table.keys(), table.values())]
        self._structure = Identities([*views, _Optimized(self.optimizers.values())])

    def _place_of(self, tensor: Tensor, optimizer: str, index: int, *, must_be_held: bool) -> str:
        """An optimizer's state_dict lacks the parameters' values, so they need another holder."""
        for name, obj in self.objects.items():
            if isinstance(obj, dict):
                for key, value in obj.items():
                    if value is tensor:
                        return f"{name}.{key}"
        if not must_be_held:
            return f"number {index} of {optimizer}"
        raise UsageError(
            f"{optimizer} updates a parameter (number {index}, of shape {list(tensor.shape)}) that "
            "is not tracked; pass its module to run.track, or a dict that holds it"
        )


class _Optimized:
    """A live view of some optimizers' parameters."""

    def __init__(self, these: Iterable[Optimizer]) -> None:
        self._optimizers = list(these)

    def __iter__(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(map(optimizers.parameters_of, self._optimizers))


def _is_finite(parameter: Tensor) -> bool:
    parameter = shards.local(parameter)
    has_values = is_dense(parameter) and parameter.is_floating_point() and parameter.itemsize > 1
    if not has_values or not parameter.numel():
        return True
    return bool(torch.stack(parameter.detach().aminmax()).isfinite().all())


def _shapes_of(parameters: Mapping[str, Tensor]) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (parameter.dtype, parameter.shape) for name, parameter in parameters.items()}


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


def _load_module(module: nn.Module, state: dict[str, Any], flags: ModuleFlags) -> None:
    state = OrderedDict(state)
    setattr(state, "_metadata", flags.versions)  # noqa: B010 (where torch looks for them)
    module.load_state_dict(state)
    for part, training in zip(module.modules(), flags.training, strict=True):
        part.training = training
    for parameter, trainable in zip(module.parameters(), flags.trainable, strict=True):
        parameter.requires_grad_(trainable)


def _load_dict(target: dict[Any, Any], state: dict[Any, Any]) -> None:
    for key, value in state.items():
        old = target.get(key)
        if isinstance(old, Tensor) and old.requires_grad:  # An optimizer knows it by identity.
            state[key] = old
            old.detach().copy_(value)
    target.clear()
    target.update(state)
