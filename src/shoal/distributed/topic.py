"""What a round is about. Replicas that bring different topics to one round have gone apart."""

from msgspec import Struct


class Topic(Struct, frozen=True, tag=True, array_like=True):
    """Topics are compared by their fields. Their words serve only the error."""


class Connecting(Topic, frozen=True):
    def __str__(self) -> str:
        return "connecting"


class Regrouping(Topic, frozen=True):
    def __str__(self) -> str:
        return "regrouping"


class Stopping(Topic, frozen=True):
    def __str__(self) -> str:
        return "stopping"


class Auditing(Topic, frozen=True):
    step: int
    call: int

    def __str__(self) -> str:
        return f"before step {self.step} of call {self.call}"


class Passing(Topic, frozen=True):
    step: int
    number: int

    def __str__(self) -> str:
        return f"in pass {self.number + 1} over step {self.step}"


class Verifying(Topic, frozen=True):
    step: int

    def __str__(self) -> str:
        return f"verifying step {self.step}"


class Skipping(Topic, frozen=True):
    step: int

    def __str__(self) -> str:
        return f"skipping step {self.step}"


class Evaluating(Topic, frozen=True):
    step: int
    samples: int | None
    batch_size: int
    order: int
    """A checksum of a sampler's."""
    predicts: bool

    def __str__(self) -> str:
        verb = "predicting" if self.predicts else "evaluating"
        what = "a stream" if self.samples is None else f"{self.samples} samples"
        order = f", in the sampler's order {self.order:x}" if self.order else ""
        return f"{verb} {what} in batches of {self.batch_size} at step {self.step}{order}"


class Gathering(Topic, frozen=True):
    step: int

    def __str__(self) -> str:
        return f"gathering from the micro-batches of step {self.step}"


class Broadcasting(Topic, frozen=True):
    step: int

    def __str__(self) -> str:
        return f"in run.broadcast at step {self.step}"


class Following(Topic, frozen=True):
    step: int
    work: str

    def __str__(self) -> str:
        return f"{self.work} at step {self.step}"


class Checkpointing(Topic, frozen=True):
    step: int
    name: str

    def __str__(self) -> str:
        return f"keeping the checkpoint {self.name!r} at step {self.step}"


class EndingLoop(Topic, frozen=True):
    step: int

    def __str__(self) -> str:
        return f"ending its loop before step {self.step}"


class Sharding(Topic, frozen=True):
    """Among the processes of one replica."""

    work: str

    def __str__(self) -> str:
        return self.work


AnyTopic = (
    Connecting
    | Regrouping
    | Stopping
    | Auditing
    | Passing
    | Verifying
    | Skipping
    | Evaluating
    | Gathering
    | Broadcasting
    | Following
    | Checkpointing
    | EndingLoop
    | Sharding
)
