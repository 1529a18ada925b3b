"""The number of devices that a script trains as if it had.

A step's micro-batches are dealt out to them in turn, as batches are to the ranks of DDP. So
micro-batch i belongs to device i % count, as its batch number i // count of the step.
"""

import copy
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shoal.common.units import plural
from shoal.errors import UsageError
from shoal.training.adapters.adapter import Adapter
from shoal.training.data.inputs import Data, check_count

_CALL = "a trainer's set-up"
_GETTERS = ("global_rank", "world_size", "replacement")
"""The functions that pass a rank or a size on, the last from `patching.around`."""


class VirtualDevices:
    def __init__(self, adapter: Adapter, given: int | None, cure: str) -> None:
        """`cure` is how a script gives the number, with {} in its place."""
        self._adapter, self._cure = adapter, cure
        self._processes = adapter.run._forecast[1] * adapter.shards
        self._gpus = torch.accelerator.device_count() if adapter.run.device.type != "cpu" else 0
        self._count = self._settle(
            None if given is None else check_count("virtual_devices", given, 1)
        )
        self._size = 0
        self._readers: dict[CodeType, str] = {}

    @property
    def count(self) -> int:
        """What torchrun would start here, until `announce` refuses a job that has no number."""
        return self._count or (self._processes if self._processes > 1 else self._gpus)

    def announce(self, batch_size: int | None, accumulation: int) -> None:
        """Before the first step. `batch_size` is None if the loader's batches have no one size."""
        micro_batches = accumulation * self.count
        total = batch_size * micro_batches if batch_size else plural(micro_batches, "batch")
        if not self._count:
            raise UsageError(
                "the global batch must not follow the workers, so say how many devices to train "
                f"as: {self._cure.format(self.count)} trains as torchrun would here, with a global "
                f"batch of {total}"
            )
        product = (
            f"{total} = {batch_size or 'one batch'} per device x {accumulation} accumulated "
            f"x {plural(self.count, 'virtual device')}"
        )
        self._adapter.calls.manager.link.publish(global_batch=product)
        if self._adapter.leads:
            self._adapter.run._note(f"the global batch is {product}")

    def check_size(self, micro_batches: int) -> None:
        size, before = self._adapter.run.world_size * self._adapter.shards, self._size
        self._size = size
        if self._adapter.leads and before != size > micro_batches:
            kind = "replicas" if self._adapter.shards == 1 else "processes"
            self._adapter.run._note(
                f"only {micro_batches} of the {size} {kind} have work; to use more, raise "
                "virtual_devices or the gradient accumulation, and lower the batch size to match"
            )

    def note_reader(self, what: str) -> None:
        """`what` is the rank or the size. Code that splits its data by both would keep one
        device's part, and a single replica would show no sign of that."""
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code.co_name in _GETTERS:
            frame = frame.f_back
        is_both = frame and self._readers.setdefault(frame.f_code, what) != what
        if frame and is_both and self.count > 1 and _makes_data(frame):
            raise UsageError(
                f"{frame.f_code.co_qualname} reads the rank and the world size, as if to split "
                "the data; let it give all the data, which Shoal shares out"
            )

    def _settle(self, given: int | None) -> int:
        """The job's first leader decides, and newcomers and resumed jobs follow. 0 if unknown."""
        adapter, is_single = self._adapter, self._processes == 1 and self._gpus <= 1
        if adapter.devices is not None:  # A later trainer may have a number of its own.
            return given or adapter.devices
        settled: int = adapter.call(
            _CALL,
            lambda _: adapter.from_leader(_CALL, lambda: given or int(is_single)),
            may_regroup=False,
        )
        adapter.devices = settled
        if given not in (None, settled):
            raise UsageError(
                f"this script trains as {plural(given or 0, 'device')}, and the job that it "
                f"continues as {settled}; give that number, or use another output folder"
            )
        return settled


class PerDevice:
    """A loader with the length that it would have on one device of several. It starts no loader
    process until its first batch is asked for."""

    def __init__(self, loader: Any, devices: int) -> None:
        self.whole, self._devices = loader, devices

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "whole"), name)

    def __iter__(self) -> Iterator[Any]:
        yield from self.whole

    def __len__(self) -> int:
        batches = len(self.whole)
        drops = getattr(getattr(self.whole, "batch_sampler", None), "drop_last", False)
        return batches // self._devices if drops else -(-batches // self._devices)


def data_of(loader: Any, *, seeds_its_workers: bool = False) -> Data:
    """`seeds_its_workers`: its `worker_init_fn` is the framework's, and Shoal's keys replace it."""
    if not isinstance(loader, DataLoader):
        raise UsageError(f"the batches come from a {type(loader).__name__}; give a DataLoader")
    if getattr(loader.dataset, "_distributed", None):
        raise UsageError("the dataset is split by node; give all of it, which Shoal shares out")
    loader = copy.copy(loader)
    if seeds_its_workers:
        loader.worker_init_fn = None
    if isinstance(loader.dataset, IterableDataset):  # More would each read a part, in turns.
        loader.num_workers = min(loader.num_workers, 1)
    return Data.of(loader, None, None)


def _makes_data(frame: FrameType) -> bool:
    if "-packages" in frame.f_code.co_filename:
        return False
    owner = frame.f_locals.get("self")
    is_a_holder = isinstance(owner, Dataset) or hasattr(owner, "from_datasets")
    return is_a_holder or "dataloader" in frame.f_code.co_name
