"""Gates at which replicas pause between turns.

Contenders are launched once and take turns on the cores. That interleaves them within seconds of
each other and pays for each launch only once. A gate is a file lock, so waiting costs no CPU.
"""

import fcntl
from pathlib import Path
from typing import IO

from benchmarks.plan import Turns


def close(folder: Path, turn: int) -> IO[str]:
    """Hold replicas before `turn` until the returned file is closed."""
    gate = (folder / f"gate-{turn}").open("w")
    fcntl.flock(gate, fcntl.LOCK_EX)
    return gate


def wait_if_due(folder: Path, turns: Turns, steps_done: int) -> None:
    turn, steps_into_turn = divmod(steps_done - turns.warm_up, turns.steps)
    if turn >= 0 and steps_into_turn == 0:
        with (folder / f"gate-{turn}").open() as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
