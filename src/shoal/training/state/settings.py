"""What a script says of its optimizers and schedules, before the job's state replaces it.

Loading a checkpoint would undo an edit of the learning rate in silence. So each call's settings
are recorded in the job's progress, and a script that resumes is compared with them.
"""

import copy
import functools
import inspect
import math
import re
import types
import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shoal.errors import UsageError
from shoal.training.state.progress import Settings
from shoal.training.state.tracked import TrackedState

_RATE = re.compile(r"(.*_)?(lr|learning_rate)")
_DERIVED = ("base_lrs", "_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step")
"""A scheduler's fields that follow from the optimizer's, or differ between versions of torch."""
_SAMPLED_STEPS = (0, 1, 2, 5, 10, 100, 1000, 10_000, 100_000)
_FUNCTION = "lr_lambda"
_LOOP = "a finished loop"
_TRAINABLE = "trainable parameters"
_RATE_CHANGE = "change of lr"


@dataclass(frozen=True)
class Edit:
    call: int
    key: str
    """The tracked object's name, a colon, and the setting."""
    ours: str
    theirs: str

    @property
    def owner(self) -> str:
        return self.key.partition(": ")[0]

    @property
    def is_code(self) -> bool:
        """A checkpoint does not hold the old function."""
        return _FUNCTION in self.key

    def __str__(self) -> str:
        owner, _, setting = self.key.partition(": ")
        return f"{owner}'s {setting} is {self.ours} in this script, but {self.theirs} in the job"


class Script:
    """The settings that this process's script has given to each of its calls."""

    def __init__(self, state: TrackedState) -> None:
        self.calls: list[Settings] = []
        self._state = state
        self._declared: dict[str, tuple[object, int]] = {}
        """By name: the object, and the first call that had it."""
        self._rates: dict[str, float] = {}
        self._schedules: Settings = {}
        """Both as the last call left them."""

    def begin_call(self, limits: Settings) -> None:
        call = len(self.calls)
        settings = {f"{_LOOP}: {name}": limit for name, limit in limits.items()}
        # A scheduler that the script steps between calls may follow figures that were not recorded.
        is_by_hand = self._schedules.items() <= self._read_schedules().items()
        for key, rate in self._read_rates().items():
            owner = key.partition(": ")[0]
            is_known = self._declared.get(owner, (None,))[0] is self._state.objects[owner]
            if is_known and is_by_hand and (before := self._rates.get(key, rate)) != rate:
                settings[key] = f"{before!r} to {rate!r}"
        for name, obj in self._state.objects.items():
            if self._declared.get(name, (None,))[0] is not obj:
                self._declared[name] = obj, call
                settings |= self._describe(name)
        self.calls.append(settings)

    def end_call(self) -> None:
        self._rates, self._schedules = self._read_rates(), self._read_schedules()

    def record(self, recorded: list[Settings]) -> None:
        """Adds the live call to the job's record. Only its limits replace what is there."""
        recorded += [dict(settings) for settings in self.calls[len(recorded) :]]
        recorded[-1].update(item for item in self.calls[-1].items() if item[0].startswith(_LOOP))

    def edits(self, recorded: list[Settings]) -> list[Edit]:
        """Only what both sides have is compared, since versions of torch differ in their
        settings. The limits of the live call are no edit: they are not part of the state."""
        live = len(self.calls) - 1
        return [
            Edit(call, key, value, theirs[key])
            for call, (ours, theirs) in enumerate(zip(self.calls, recorded, strict=False))
            for key, value in ours.items()
            if key in theirs
            and not _agree(key, value, theirs[key])
            and not (call == live and key.startswith(_LOOP))
        ]

    def infer(self) -> tuple[list[Settings], list[Settings]]:
        """From loaded state: what training cannot have changed, and rates that it may have."""
        sure: list[Settings] = [{} for _ in self.calls]
        unsure: list[Settings] = [{} for _ in self.calls]
        for name, (obj, call) in self._declared.items():
            fields = {key: key.split()[1] for key in self._describe(name)}
            fixed = {"initial_lr"}
            if isinstance(obj, LRScheduler):
                fixed = set(inspect.signature(type(obj)).parameters) - {"last_epoch"}
            for key, value in self._describe(name).items():
                if fields[key] in fixed:
                    sure[call][key] = value
                elif fields[key] == "lr" and "initial_lr" not in fields.values():
                    unsure[call][key] = value
        return sure, unsure

    def is_in_use(self, edit: Edit) -> bool:
        """False if it concerns a loop that has ended, or an object that was replaced since."""
        _, since = self._declared.get(edit.owner, (None, math.inf))
        return since <= edit.call

    def _describe(self, name: str) -> Settings:
        obj, found = self._state.objects[name], dict[str, Any]()
        if isinstance(obj, Optimizer):
            for label, group in _groups(self._state, obj).items():
                found |= {f"{k}{label}": v for k, v in _settings_in(group).items()}
            found["set of parameters"] = _checksum(sorted(map(sorted, self._state.groups_of(obj))))
        elif isinstance(obj, nn.Module):
            found[_TRAINABLE] = _checksum([n for n, p in obj.named_parameters() if p.requires_grad])
        elif isinstance(obj, dict):
            found = {key: value for key, value in obj.items() if _RATE.fullmatch(str(key))}
        elif is_a_scheduler(obj):
            found = dict(_flattened(obj.state_dict()))
            found |= {
                f"{_FUNCTION}({step}){f' number {number}' if number else ''}": factor
                for number, function in enumerate(_functions_of(obj))
                for step, factor in _sampled(function)
            }
        return {f"{name}: {key}": text for key, v in found.items() if (text := _as_text(v))}

    def _read_rates(self) -> dict[str, float]:
        return {
            f"{name}: {_RATE_CHANGE}{label}": float(group["lr"])
            for name, optimizer in self._state.optimizers.items()
            for label, group in _groups(self._state, optimizer).items()
            if group.get("lr") is not None
        }

    def _read_schedules(self) -> Settings:
        return {
            f"{name} {id(obj)}": repr(obj.state_dict())
            for name, obj in self._state.objects.items()
            if is_a_scheduler(obj)
        }


class Original:
    """The script's own values, taken before a checkpoint is loaded over them."""

    def __init__(self, state: TrackedState) -> None:
        self._state = state
        self._values: dict[str, Any] = {}
        for name, obj in state.objects.items():
            if isinstance(obj, Optimizer):
                self._values[name] = {
                    label: copy.deepcopy(_settings_in(group))
                    for label, group in _groups(state, obj).items()
                }
            elif isinstance(obj, nn.Module):
                self._values[name] = [parameter.requires_grad for parameter in obj.parameters()]
            elif isinstance(obj, dict):
                self._values[name] = dict(obj)
            elif is_a_scheduler(obj):
                self._values[name] = copy.deepcopy(obj.state_dict())

    def apply(self, edits: list[Edit]) -> None:
        """Each schedule that an edit touches goes on as if it had been the script's all along."""
        objects, touched = self._state.objects, set()
        for edit in edits:
            obj, values = objects[edit.owner], self._values[edit.owner]
            setting = edit.key.partition(": ")[2].replace(_RATE_CHANGE, "lr")
            if setting == "set of parameters":
                raise UsageError(f"{edit}, which cannot be applied; track a new optimizer")
            if isinstance(obj, Optimizer):
                field, label = setting.split()[0], setting.removeprefix(setting.split()[0])
                _groups(self._state, obj)[label][field] = values[label][field]
                touched |= {id(obj)} if _RATE.fullmatch(field) else set()
            elif isinstance(obj, nn.Module):
                for parameter, is_trainable in zip(obj.parameters(), values, strict=True):
                    parameter.requires_grad_(is_trainable)
            elif isinstance(obj, dict):
                obj[setting] = values[setting]
            elif _can_be_replayed(obj):
                touched.add(id(obj.optimizer))
            else:
                field = setting.partition(".")[0]
                obj.load_state_dict(obj.state_dict() | {field: values[field]})
        for name, optimizer in self._state.optimizers.items():
            if id(optimizer) in touched:
                self._replay(name, optimizer)

    def _replay(self, name: str, optimizer: Optimizer) -> None:
        schedulers = {
            key: obj
            for key, obj in self._state.objects.items()
            if _can_be_replayed(obj) and obj.optimizer is optimizer
        }
        if not schedulers:
            return
        targets = {key: _position(scheduler) for key, scheduler in schedulers.items()}
        for label, group in _groups(self._state, optimizer).items():
            group.update(self._values[name].get(label, {}))
        for key, scheduler in schedulers.items():
            scheduler.load_state_dict(copy.deepcopy(self._values[key]))
            try:
                with warnings.catch_warnings(action="ignore"):  # Of steps without the optimizer's.
                    for _ in range(targets[key] - _position(scheduler)):
                        scheduler.step()
            except ValueError as error:
                raise UsageError(f"the edited {key} ends before the job's step: {error}") from None


def _groups(state: TrackedState, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
    """By a label that does not depend on their order. The first has none."""
    firsts = [min(names, default="") for names in state.groups_of(optimizer)]
    return {
        "" if first == min(firsts) else f" for {first}": group
        for first, group in zip(firsts, optimizer.param_groups, strict=True)
    }


def _settings_in(group: dict[str, Any]) -> dict[str, Any]:
    """Some optimizers keep further lists of tensors there, such as `master_params`."""
    return {key: v for key, v in group.items() if not key.endswith(("params", "param_names"))}


def is_a_scheduler(obj: Any) -> bool:
    return hasattr(obj, "optimizer") and not isinstance(obj, Optimizer | nn.Module)


def _can_be_replayed(obj: Any) -> bool:
    return isinstance(obj, LRScheduler) and not isinstance(obj, ReduceLROnPlateau)


def _position(scheduler: Any) -> int:
    position: int = getattr(scheduler, "last_epoch", None) or 0
    return max([position, *map(_position, getattr(scheduler, "_schedulers", ()))])


def _flattened(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if key == "_schedulers":
            for number, part in enumerate(value):
                yield from _flattened(part, f"{prefix}{key}.{number}.")
        elif key not in (*_DERIVED, "lr_lambdas"):
            yield f"{prefix}{key}", value


def _functions_of(scheduler: Any) -> list[Any]:
    """Not callable objects, whose state a call could change."""
    kinds = types.FunctionType, functools.partial
    own = [f for f in dict.fromkeys(getattr(scheduler, "lr_lambdas", ())) if isinstance(f, kinds)]
    return own + [f for part in getattr(scheduler, "_schedulers", ()) for f in _functions_of(part)]


def _sampled(function: Any) -> Iterator[tuple[int, Any]]:
    for step in _SAMPLED_STEPS:
        try:
            yield step, function(step)
        except Exception:  # The schedule has ended.
            return


def _as_text(value: Any) -> str:
    """Empty for what is no setting."""
    if isinstance(value, Tensor):
        return _as_text(value.item()) if value.numel() == 1 else ""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    if isinstance(value, Mapping):
        return _as_text(sorted(value.items(), key=repr))
    if isinstance(value, float):
        return f"{value:.12g}"  # Math libraries differ in the last digit.
    return str(value) if value is None or isinstance(value, int | str) else ""


def _checksum(names: list[Any]) -> str:
    return f"set {zlib.crc32(repr(names).encode()):08x}"


def _agree(key: str, ours: str, theirs: str) -> bool:
    if ours == theirs or _RATE_CHANGE not in key:
        return ours == theirs
    # A script that catches up starts from another rate, whether it then sets it or scales it.
    (before, after), (their_before, their_after) = (
        map(float, t.split(" to ")) for t in (ours, theirs)
    )
    return after == their_after or math.isclose(after * their_before, their_after * before)
