"""What a script gives as its data: a dataset, a DataLoader or Streams."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shoal.errors import UsageError
from shoal.training.data.batches import to_device
from shoal.training.data.streams import Streams
from shoal.training.state import reach

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Data:
    dataset: Any
    batch_size: int
    collate: Collate | None = None
    num_workers: int = 0
    loader: DataLoader[Any] | None = None
    stays_on_the_cpu: bool = False
    """A framework moves each batch by hooks of its own."""

    @classmethod
    def of(
        cls, given: Any, batch_size: int | None, collate: Collate | None, num_workers: int = 0
    ) -> "Data":
        if isinstance(given, DataLoader):
            refuse_beside_a_loader(
                batch_size=batch_size is not None,
                collate_fn=collate is not None,
                num_workers=bool(num_workers),
            )
            _check_loader(given)
            _check_dataset(given.dataset)
            return cls(
                given.dataset, given.batch_size or 1, given.collate_fn, given.num_workers, given
            )
        _check_dataset(given)
        check_count("num_workers", num_workers, 0)
        return cls(given, check_count("batch_size", batch_size, 1), collate, num_workers)

    def place(self, batch: Any, device: torch.device) -> Any:
        return batch if self.stays_on_the_cpu else to_device(batch, device)

    @property
    def is_a_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_prebatched(self) -> bool:
        """Each of the dataset's items is a whole batch."""
        return self.loader is not None and self.loader.batch_sampler is None

    @property
    def unit(self) -> int:
        """A stream's loader may drop its last, short batch."""
        return self.batch_size if self.loader is not None and self.loader.drop_last else 1


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def refuse_beside_a_loader(**are_given: bool) -> None:
    if names := [name for name, is_given in are_given.items() if is_given]:
        raise UsageError(
            f"got a DataLoader, which has its own settings, and {' and '.join(names)} too; give "
            "only the loader, and to run.steps the number of its batches in a step, micro_batches"
        )


def _check_loader(loader: DataLoader[Any]) -> None:
    samplers = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
    if reach.find(samplers, DistributedSampler, 3):
        raise UsageError(
            "the DataLoader has a DistributedSampler, but its sampler must describe the whole job, "
            "which Shoal shares out; use shuffle=True, or a RandomSampler"
        )
    if not loader.num_workers:
        return
    if loader.worker_init_fn:
        raise UsageError(
            "the DataLoader's worker_init_fn would make the data depend on which process loads it; "
            "remove it. Shoal seeds each batch's draws, and a dataset can open files on first use"
        )
    if not loader.in_order:
        raise UsageError("the DataLoader's in_order=False leaves the order to chance; remove it")
    if isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1:
        raise UsageError(
            f"with num_workers={loader.num_workers}, an IterableDataset's order depends on the "
            "loader processes; give num_workers=0, or split it with shoal.Streams"
        )


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset | Streams):
        return
    if isinstance(dataset, dict) and 0 not in dataset:
        raise UsageError(f"got a dict; pass one dataset, such as one of its {list(dataset)[:5]}")
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"a {type(dataset).__name__} is not a dataset: it needs __len__ and __getitem__, or "
            "to be an IterableDataset"
        )
    if len(dataset) == 0:
        raise UsageError("the dataset is empty; give one with at least one sample")
