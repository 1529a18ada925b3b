"""The arguments of `run.steps`."""

from dataclasses import dataclass
from typing import Any

from shoal.errors import UsageError
from shoal.training.data.sources import Source, open_source
from shoal.training.state.progress import LIMITS, Progress, Settings


@dataclass(frozen=True)
class LoopSpec:
    batch_size: int
    global_batch_size: int
    epochs: int | None
    max_steps: int | None
    shuffle: bool
    drop_last: bool
    num_workers: int

    def __post_init__(self) -> None:
        for name in ("batch_size", "global_batch_size"):
            check_count(name, getattr(self, name), 1)
        for name in ("epochs", "max_steps", "num_workers"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        if self.global_batch_size % self.batch_size:
            lower = max(self.global_batch_size // self.batch_size, 1) * self.batch_size
            raise UsageError(
                f"global_batch_size={self.global_batch_size} is not a multiple of "
                f"batch_size={self.batch_size}; try {lower} or {lower + self.batch_size}"
            )

    @property
    def limits(self) -> Settings:
        return {name: str(getattr(self, name)) for name in LIMITS}

    def open(self, dataset: Any, seed: int) -> Source:
        size = self.global_batch_size
        return open_source(dataset, seed, size, shuffle=self.shuffle, drop_last=self.drop_last)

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


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
