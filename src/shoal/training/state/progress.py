"""Where a job stands in its script. It travels with the state, to newcomers and checkpoints."""

from msgspec import Struct

Signature = dict[str, str]
"""Facts about a call that all replicas, and the checkpoint that it resumes, must share."""

Settings = dict[str, str]
"""What a script has said of its optimizers, schedules and limits by the time of a call."""

DATA_DIGEST = "the digest of the first micro-batch"
OBJECTS_DIGEST = "the digest of the first micro-batch's objects"
"""In its place, for a batch that is not plain data, or that a dataset's own generator drew."""
DIGESTS = (DATA_DIGEST, OBJECTS_DIGEST)
PARAMETER_ORDER = "the checksum of the parameters' order"
LIMITS = ("epochs", "max_steps")


class Progress(Struct):
    history: list[dict[str, float] | None] = []
    """The finished top-level calls: the result of an `evaluate`, None for a `steps`."""
    step: int = 0
    epoch: int = 0
    offset: int = 0
    """Steps done in this epoch."""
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

    @property
    def call(self) -> int:
        return len(self.history)

    def name_of(self, call: int) -> str:
        """Of a finished one."""
        return "run.steps" if self.history[call] is None else "run.evaluate"

    def finish_step(self, *, ends_epoch: bool) -> None:
        self.step += 1
        self.epoch, self.offset = (
            (self.epoch + 1, 0) if ends_epoch else (self.epoch, self.offset + 1)
        )

    def finish_call(self, result: dict[str, float] | None) -> None:
        self.history.append(result)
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
            if key.startswith(("the dataset", DATA_DIGEST)):
                return (
                    f"the datasets differ: {difference}. Look for an unseeded split or transform, "
                    "or an order that comes from a set or a folder listing"
                )
            if key == PARAMETER_ORDER:
                return f"{difference}. Look for layers that are built in the order of a set"
            return difference
    return None
