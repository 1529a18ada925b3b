"""What the core asks the coordinator to do."""

from dataclasses import dataclass

from shoal.common.control.messages import Orders, Shutdown
from shoal.common.job.status import Change, State


@dataclass(frozen=True)
class StartWorker:
    index: int
    attempt: int


@dataclass(frozen=True)
class KillWorker:
    """End whatever is left of an attempt."""

    index: int
    attempt: int


@dataclass(frozen=True)
class SendOrders:
    index: int
    orders: Orders | Shutdown


@dataclass(frozen=True)
class Announce:
    message: str
    pause: float | None = None
    change: Change = ""


@dataclass(frozen=True)
class Finish:
    state: State
    exit_code: int
    message: str = ""
    traceback: str = ""


Action = StartWorker | KillWorker | SendOrders | Announce | Finish
