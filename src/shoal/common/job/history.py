"""A job's progress and events over time. The file stays small, however long the job runs."""

import contextlib
from pathlib import Path

import msgspec
from msgspec import Struct

from shoal.common.job.files import write_whole
from shoal.common.job.lines import Follower
from shoal.common.job.status import Event

HISTORY_FILE = "history.jsonl"
MOST_SAMPLES = 2000
MOST_EVENTS = 1000


class Sample(Struct, frozen=True, array_like=True):
    time: float
    step: int
    loss: float | None
    samples_per_second: float | None
    replicas: int


class History(Struct, frozen=True):
    samples: list[Sample]
    events: list[Event]


def read_history(lines: Follower) -> History:
    history = History([], [])
    for line in lines.read():
        with contextlib.suppress(msgspec.DecodeError):  # A kill has cut it short.
            if line.startswith(b"["):
                history.samples.append(msgspec.json.decode(line, type=Sample))
            else:
                history.events.append(msgspec.json.decode(line, type=Event))
    return history


class Recorder:
    """Raises OSError. When it has too many samples it drops every other, and takes fewer."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / HISTORY_FILE
        self._history: History | None = None

    def add(self, entry: Sample | Event) -> None:
        if self._history is None:
            self._history = read_history(Follower(lambda: self._path.open("rb")))
        samples, events = self._history.samples, self._history.events
        if isinstance(entry, Event):
            events.append(entry)
        elif _is_due(samples, entry):
            samples.append(entry)
        else:
            return
        if len(samples) <= MOST_SAMPLES and len(events) <= 2 * MOST_EVENTS:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(entry) + b"\n")
            return
        if len(samples) > MOST_SAMPLES:
            samples[:] = samples[::2]
        del events[:-MOST_EVENTS]
        write_whole(self._path, msgspec.json.Encoder().encode_lines([*samples, *events]))


def _is_due(samples: list[Sample], new: Sample) -> bool:
    if not samples or new.replicas != samples[-1].replicas:
        return True
    return new.time - samples[-1].time >= max(
        0.5, (new.time - samples[0].time) / (MOST_SAMPLES / 2)
    )
