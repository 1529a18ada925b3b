"""The arguments of `run.steps`."""

from dataclasses import dataclass
from typing import Any

from shoal.errors import UsageError
from shoal.training.data.inputs import Data, check_count, refuse_beside_a_loader
from shoal.training.data.parts import Source
from shoal.training.data.samplers import SamplerSource
from shoal.training.data.sources import IndexedSource, StreamSource
from shoal.training.data.streams import Streams
from shoal.training.state.progress import LIMITS, Progress, Settings, Signature


@dataclass(frozen=True)
class LoopSpec:
    data: Data
    micro_batches: int
    epochs: int | None = None
    max_steps: int | None = None
    shuffle: bool = True
    drop_last: bool = False
    batches_per_epoch: int | None = None
    """A limit on an epoch's micro-batches."""
    common: range = range(0)
    """The micro-batches of a step that every replica loads, whatever its share."""
    sets_the_datasets_epoch: bool = False
    """As well as the sampler's. A stream's is always set."""

    def __post_init__(self) -> None:
        check_count("micro_batches", self.micro_batches, 1)
        for name in LIMITS:
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        if self.data.loader is not None:
            refuse_beside_a_loader(shuffle=not self.shuffle, drop_last=self.drop_last)

    @property
    def global_batch_size(self) -> int:
        return self.data.batch_size * self.micro_batches

    @property
    def limits(self) -> Settings:
        return {name: str(getattr(self, name)) for name in LIMITS}

    def describe(self) -> Signature:
        names = "global_batch_size", "shuffle", "drop_last"
        chosen = {"batch_size": self.data.batch_size} | {n: getattr(self, n) for n in names}
        if self.data.loader is not None:
            chosen = {"micro_batches": self.micro_batches, "batch_size": self.data.batch_size}
        if self.batches_per_epoch is not None:
            chosen["the limit on an epoch's batches"] = self.batches_per_epoch
        return {name: str(value) for name, value in chosen.items()} | self.limits

    def open(self, seed: int) -> Source:
        data, size = self.data, self.global_batch_size
        if data.is_a_stream:
            unit = size if self.drop_last else data.unit
            return StreamSource(data.dataset, seed, data.batch_size, size, unit)
        if data.loader is not None:
            return SamplerSource(data.loader, seed, self.micro_batches)
        key = seed if self.shuffle else None
        return IndexedSource(
            len(data.dataset), key, data.batch_size, size, drop_last=self.drop_last
        )

    def count_steps(self, seed: int) -> int:
        has_source = not isinstance(self.data.dataset, Streams)
        per_epoch = self.open(seed).steps_per_epoch if has_source else None
        length = self.length(per_epoch)
        if length is None or (per_epoch is None and self.epochs is not None):
            raise TypeError("the number of steps is not known ahead; give max_steps")
        return length

    def check_entry(self, progress: Progress, counter: str | None) -> None:
        """`counter` is a wrapper that counts the steps from wherever its process begins."""
        done = {
            "epochs": progress.epoch - progress.first_epoch + (progress.offset > 0),
            "max_steps": progress.step - progress.first_step,
        }
        for name in LIMITS:
            if (limit := getattr(self, name)) is not None and limit < done[name]:
                raise UsageError(
                    f"{name} is {limit} in this script, but the job has reached {done[name]}; "
                    "give at least that, or use another output folder to start afresh"
                )
        if counter and done["max_steps"] and not self.is_done(progress):
            raise UsageError(
                f"{counter} counts this loop's steps from where each process begins, so the job "
                f"cannot be joined or resumed at step {progress.step}; use max_steps, or step.index"
            )

    def length(self, steps_per_epoch: int | None) -> int | None:
        limits = [] if self.max_steps is None else [self.max_steps]
        if steps_per_epoch is not None and self.epochs is not None:
            limits.append(steps_per_epoch * self.epochs)
        return min(limits, default=None)

    def is_done(self, progress: Progress) -> bool:
        return (
            progress.stopped
            or (self.epochs is not None and progress.epoch - progress.first_epoch >= self.epochs)
            or (
                self.max_steps is not None and progress.step - progress.first_step >= self.max_steps
            )
        )


def count_micro_batches(data: Data, global_batch_size: Any, micro_batches: Any) -> int:
    if data.loader is not None:
        refuse_beside_a_loader(global_batch_size=global_batch_size is not None)
        if micro_batches is None:
            raise UsageError(
                "got a DataLoader; say how many of its batches make a step, as in micro_batches=8"
            )
        return check_count("micro_batches", micro_batches, 1)
    if micro_batches is not None:
        raise UsageError(
            "micro_batches is for a DataLoader; with a dataset, give global_batch_size"
        )
    size = data.batch_size
    count, rest = divmod(check_count("global_batch_size", global_batch_size, 1), size)
    if rest:
        lower = max(count, 1) * size
        raise UsageError(
            f"global_batch_size={global_batch_size} is not a multiple of batch_size={size}; "
            f"try {lower} or {lower + size}"
        )
    return count
