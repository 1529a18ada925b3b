"""Loops that are left before their last step.

Python closes a generator alike for a `break` and for an exception on its way up. The first is the
end of training, to be checkpointed as such, and the second must never be taken for it.
"""

import gc
import inspect
import itertools
import weakref
from collections.abc import Iterator, Mapping
from types import FrameType, GeneratorType, TracebackType
from typing import Any

from shoal.training.state import reach

_MOST_WRAPPERS = 6


class Callers:
    """The code that iterates over a loop."""

    def __init__(self, frame: FrameType | None) -> None:
        wrappers = [f for f in _stack(frame) if f.f_code.co_flags & inspect.CO_GENERATOR]
        self._wrappers = {
            id(found.gi_frame): weakref.ref(found)
            for found in (gc.get_referrers(*wrappers) if wrappers else ())
            if type(found) is GeneratorType
        }
        """Generators, such as a progress bar's, by their frames."""
        self._owner = next(((id(f), f.f_code) for f in _stack(frame) if f not in wrappers), None)

    def are_running(self, frame: FrameType | None) -> bool:
        """If not, the iterator has outlived the function that began the loop."""
        return any((id(found), found.f_code) == self._owner for found in _stack(frame))

    def are_unwinding(self, frame: FrameType | None) -> bool:
        """Whether an exception may be passing through `frame` or its callers. If one is, the
        interpreter has made a traceback for the frame before it drops the frame's iterators."""
        # A wrapper that was dropped itself is only passing its own closing on.
        dropped = {key for key, wrapper in self._wrappers.items() if wrapper() is None}
        if not (frames := [f for f in _stack(frame) if id(f) not in dropped]):
            return True
        tracebacks = [found for found in gc.get_referrers(*frames) if type(found) is TracebackType]
        if any(found.tb_lasti == found.tb_frame.f_lasti for found in tracebacks):
            return True
        # The others were caught. One that a `finally` has raised again is held by nothing else.
        owners = gc.get_referrers(*tracebacks) if tracebacks else []
        errors = [owner for owner in owners if isinstance(owner, BaseException)]
        del owners
        return any(len(gc.get_referrers(error)) == 1 for error in errors)  # That is `errors`.


def find_exit_status() -> object:
    """That of the exception which is on its way up, if it is a SystemExit."""
    codes = [found.code or 0 for found in gc.get_objects() if type(found) is SystemExit]
    return max(codes, key=bool, default=None)


def is_held(steps: Iterator[Any], variables: Mapping[str, Any]) -> bool:
    """Whether the script keeps the iterator in a variable, and so may have done with it. If not,
    only a `for` statement that is still running has it."""
    layer = list(reach.find(variables, Iterator, reach.NEARBY).values())
    for _ in range(_MOST_WRAPPERS):
        if any(found is steps for found in layer):
            return True
        inside = gc.get_referents(*layer)
        layer = [found for found in inside if issubclass(type(found), Iterator | tuple | FrameType)]
    return False


def find_counter(steps: object) -> str | None:
    """The wrapper, if any, that counts the steps from wherever this process begins."""
    layer: list[Any] = [steps]
    for _ in range(_MOST_WRAPPERS):
        holders = gc.get_referrers(*layer)
        if counter := next((h for h in holders if type(h) in (itertools.islice, zip)), None):
            return type(counter).__name__
        # A zip keeps its iterators in a tuple.
        layer = [h for h in holders if type(h) in (tuple, enumerate, map, filter)]
        if not layer:
            break
    return None


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
