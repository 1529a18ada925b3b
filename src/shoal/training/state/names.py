"""The names under which a script's untracked objects are saved and seeded."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class _Named(NamedTuple):
    name: str
    since: int
    """The search that first found it."""
    is_it: Callable[[object], bool]
    """Another object may have got its id."""


class Names:
    """An object keeps the path by which it was first found. Later, a variable that a loop's body
    has bound may be a shorter one, and a process that skipped the loop has no such variable."""

    def __init__(self) -> None:
        self._known: dict[int, _Named] = {}
        self._searches = 0

    def assign(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """Once for each top-level call, skipped or not. Those that were found first come first."""
        self._searches += 1
        objects = {id(obj): obj for obj in found.values()}
        old = {i: n for i, n in self._known.items() if i in objects and n.is_it(objects[i])}
        new = {path: obj for path, obj in found.items() if id(obj) not in old}
        self._known = {
            i: named._replace(name=f"{named.name}@{named.since}") if named.name in new else named
            for i, named in old.items()
        } | {id(obj): _Named(path, self._searches, _recogniser(obj)) for path, obj in new.items()}
        return {named.name: objects[i] for i, named in self._known.items()}


def _recogniser(obj: object) -> Callable[[object], bool]:
    """It holds on to nothing large, since the script may want the memory back."""
    if isinstance(obj, dict):
        return lambda other: isinstance(other, dict)
    try:
        reference = weakref.ref(obj)
    except TypeError:
        return lambda other: other is obj
    return lambda other: other is reference()
