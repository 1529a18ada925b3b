"""Where a job stands in its script. It travels with the state, to newcomers and checkpoints."""

import math

from msgspec import Struct

from shoal.training.state.encoded import Encoded

Signature = dict[str, str]
"""Facts about a call that all replicas, and the checkpoint that it resumes, must share."""

Settings = dict[str, str]
"""What a script has said of its optimizers, schedules and limits by the time of a call."""

DATASET_LENGTH = "the dataset's length"
DATA_DIGEST = "the digest of the first micro-batch"
OBJECTS_DIGEST = "the digest of the first micro-batch's objects"
"""In its place, for a batch that is not plain data, or that a dataset's own generator drew."""
DIGESTS = (DATA_DIGEST, OBJECTS_DIGEST)
ORDER_DIGEST = "the digest of the sampler's first batches"
PARAMETER_ORDER = "the checksum of the parameters' order"
LIMITS = ("epochs", "max_steps")


class StreamPosition(Struct, frozen=True):
    """Of one of `shoal.Streams`, between two steps."""

    samples: int = 0
    state: Encoded | None = None
    upcoming: str = ""
    """A digest of its next micro-batch's samples, which whoever opens it there must find."""
    generators: int = 0
    """A digest of its own generators after that micro-batch, which its state must restore."""
    has_ended: bool = False


class Result(Struct, frozen=True):
    call: str
    """Its name."""
    value: Encoded


class Progress(Struct):
    history: list[dict[str, float | str | None] | None] = []
    """The finished top-level calls: None for a `steps`, and the result of an `evaluate`. JSON has
    no infinity or NaN, so those are text, or null in a checkpoint of 0.1.0."""
    results: dict[int, Result] = {}
    """Those of the other calls, by their number."""
    step: int = 0
    epoch: int = 0
    offset: int = 0
    """Steps done in this epoch."""
    order: str = ""
    """A digest of what a sampler has given in those steps."""
    sampler: Encoded | None = None
    """A tracked sampler's state, as this epoch found it."""
    streams: list[StreamPosition] = []
    first_step: int = 0
    first_epoch: int = 0
    """With `first_step`, where the live call began."""
    stopped: bool = False
    """The script broke out of the live call."""
    newly_tracked: list[str] = []
    audit_due: bool = False
    exact: bool = True
    """False once the job has mixed hardware or library versions."""
    settings: list[Settings] = []
    """Of each call so far."""
    timeline: int = 0
    """Goes up each time that the job is taken back to an earlier checkpoint."""
    origin: str = ""
    """Another job's checkpoint, if this one began from that."""

    @property
    def call(self) -> int:
        return len(self.history)

    def name_of(self, call: int) -> str:
        """Of a finished one."""
        if call in self.results:
            return self.results[call].call
        return "run.steps" if self.history[call] is None else "run.evaluate"

    def figures_of(self, call: int) -> dict[str, float]:
        stored = self.history[call] or {}
        return {name: math.nan if value is None else float(value) for name, value in stored.items()}

    def finish_step(self, *, ends_epoch: bool) -> None:
        self.step += 1
        if ends_epoch:
            self.order, self.sampler, self.streams = "", None, []
        self.epoch, self.offset = (
            (self.epoch + 1, 0) if ends_epoch else (self.epoch, self.offset + 1)
        )

    def finish_call(self, result: dict[str, float] | Result | None) -> None:
        if isinstance(result, Result):
            self.results[self.call], result = result, {}
        self.history.append(
            None
            if result is None
            else {k: v if math.isfinite(v) else str(v) for k, v in result.items()}
        )
        self.order, self.sampler, self.streams = "", None, []
        self.epoch += self.offset > 0
        self.offset, self.first_step, self.first_epoch = 0, self.step, self.epoch
        self.stopped = False


def first_difference(
    ours: Signature, theirs: Signature, names: tuple[str, str], ignoring: tuple[str, ...] = ()
) -> str | None:
    for key in {**ours, **theirs}:
        if ours.get(key) != theirs.get(key) and key not in ignoring:
            here, there = ours.get(key, "missing"), theirs.get(key, "missing")
            difference = f"{key} is {here} {names[0]}, but {there} {names[1]}"
            if key in (DATASET_LENGTH, *DIGESTS):
                return (
                    f"the datasets differ: {difference}. Look for an unseeded split or transform, "
                    "or an order that comes from a set or a folder listing"
                )
            if key == ORDER_DIGEST:
                return (
                    f"the samplers differ: {difference}. A sampler describes the whole job, so it "
                    "may depend only on the epoch and on random generators, not on the rank or "
                    "a set"
                )
            if key == PARAMETER_ORDER:
                return f"{difference}. Look for layers that are built in the order of a set"
            return difference
    return None
