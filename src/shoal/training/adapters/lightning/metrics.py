"""What a batch adds to torchmetrics' metrics, in a form that every replica can add too.

Where a metric's states are sums, extremes or lists, that is the states which the batch leaves in
an empty metric. Otherwise, or if they are smaller, it is the arguments of its calls.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from shoal.training.data.batches import map_tensors
from shoal.training.state.attributes import is_portable

_MERGES: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    dim_zero_sum: torch.add,
    dim_zero_max: torch.maximum,
    dim_zero_min: torch.minimum,
}


class Metrics:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        parts = {
            path: m for name, top in modules.items() for path, m in top.named_modules(prefix=name)
        }
        self.by_path: dict[str, Any] = {p: m for p, m in parts.items() if isinstance(m, Metric)}
        for part in parts.values():
            if isinstance(part, MetricCollection):
                _ungroup(part)
        nested = [
            [m for m in top.modules() if isinstance(m, Metric)] for top in self.by_path.values()
        ]
        wrapped = {id(metric) for family in nested if len(family) > 1 for metric in family}
        self._mergeable = {
            path for path, m in self.by_path.items() if id(m) not in wrapped and _is_mergeable(m)
        }
        self._depth = 0

    def path_of(self, metric: object) -> str | None:
        return next((path for path, known in self.by_path.items() if known is metric), None)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[dict[str, Any]]]:
        """Meanwhile each metric holds only this batch. The list is filled on the way out."""
        calls: list[dict[str, Any]] = []
        openings = {path: dict(vars(metric)) for path, metric in self.by_path.items()}
        for path, metric in self.by_path.items():
            table = vars(metric)
            table.update(_emptied(metric), _update_count=0, _computed=None, _forward_cache=None)
            for name in ("forward", "update", "reset"):
                table[name] = functools.partial(
                    self._note, calls, path, name, getattr(metric, name)
                )
        increments: list[dict[str, Any]] = []
        yield increments
        for path, opening in openings.items():
            metric, own = self.by_path[path], [call for call in calls if call["path"] == path]
            is_mergeable = path in self._mergeable and not any(map(_is_a_reset, own))
            if own and is_mergeable and _size(metric.metric_state) <= _size(own):
                increments.append({"path": path, **_left_behind(metric, opening)})
                calls = [call for call in calls if call["path"] != path]
            vars(metric).clear()
            vars(metric).update(opening)
        increments += calls

    def apply(self, by_device: list[list[dict[str, Any]]]) -> None:
        """Of one batch on each device. One device's reset must not undo another's later update."""
        placed = []
        for increments in by_device:
            resets: Counter[str] = Counter()
            for increment in increments:
                resets[increment["path"]] += (is_a_reset := _is_a_reset(increment))
                placed.append(((resets[increment["path"]], not is_a_reset), increment))
        for _, increment in sorted(placed, key=operator.itemgetter(0)):
            metric = self.by_path[increment["path"]]
            if "method" in increment:
                getattr(metric, increment["method"])(*increment["args"], **increment["kwargs"])
                continue
            for name, part in increment["states"].items():
                if isinstance(held := getattr(metric, name), list):
                    held.extend(part)
                else:
                    setattr(metric, name, _MERGES[metric._reductions[name]](held, part))
            count = metric._update_count + increment["count"]
            vars(metric).update(increment["attributes"], _update_count=count, _computed=None)

    def _note(
        self, calls: list[Any], path: str, method: str, real: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._depth:  # A wrapper's call makes those of what it wraps again.
            call = {"path": path, "method": method, "args": args, "kwargs": kwargs}
            calls.append(map_tensors(call, Tensor.detach, "grad_fn"))
        self._depth += 1
        try:
            return real(*args, **kwargs)
        finally:
            self._depth -= 1


def _is_a_reset(increment: dict[str, Any]) -> bool:
    return increment.get("method") == "reset"


def _emptied(metric: Any) -> dict[str, Any]:
    return {
        name: default.to(getattr(metric, name).device, copy=True)
        if isinstance(default, Tensor)
        else []
        for name, default in metric._defaults.items()
    }


def _left_behind(metric: Any, opening: dict[str, Any]) -> dict[str, Any]:
    """A metric may also note something of its inputs, such as their type, in an attribute."""
    attributes = {
        name: value
        for name, value in vars(metric).items()
        if value is not opening.get(name) and name not in metric._defaults
        if not name.startswith("_") and is_portable(value)
    }
    return {"states": metric.metric_state, "count": metric._update_count, "attributes": attributes}


def _is_mergeable(metric: Any) -> bool:
    return all(
        isinstance(default, list)
        or (
            (how := metric._reductions[name]) in _MERGES
            and not (how is dim_zero_sum and default.any())
        )
        for name, default in metric._defaults.items()
    )


def _size(value: Any) -> int:
    sizes: list[int] = []
    map_tensors(value, lambda tensor: sizes.append(tensor.nbytes), "grad_fn")
    return sum(sizes)


def _ungroup(collection: Any) -> None:
    """It would let metrics share states that are equal after its process's first batch."""
    if collection._groups_checked:
        collection._compute_groups_create_state_ref(copy=True)
    collection._enable_compute_groups = collection._groups_checked = False
    collection._groups = {}
