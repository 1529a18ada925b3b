"""Whether replaying batches that were computed apart gives what running them in order would."""

import itertools
from collections.abc import Iterable
from typing import Any

from shoal.errors import UsageError
from shoal.training.adapters.effects import Change, Effects, Path
from shoal.training.state.encoded import Encoded


def find_contested(batches: Iterable[list[Change]]) -> str | None:
    """An attribute that several batches set. Each may have meant to build on the last one's, as in
    `self.best = max(self.best, x)` or `self.seen = self.seen + 4`, unless it is the same word."""
    values: dict[Path, Any] = {}
    for kind, path, value in itertools.chain.from_iterable(batches):
        if kind in ("set", "edit"):
            if path in values and not (_is_a_word(value) and _is_alike(values[path], value)):
                return str(path[1])
            values[path] = value
    return None


def find_dependence(effects: Effects, batches: Iterable[list[Change]]) -> str | None:
    """How one of these batches needed to see what an earlier one did, which it could not."""
    earlier: dict[Path, Any] = {}
    for changes in batches:
        for change in changes:
            if cause := _dependence_of(effects, change, earlier):
                return cause
        for _, path, value in changes:
            earlier |= {path[:n]: value for n in range(2, len(path) + 1)}
    return None


def refuse_dependence(effects: Effects, batches: Iterable[list[Change]]) -> None:
    if cause := find_dependence(effects, batches):
        raise UsageError(
            f"{cause}, but batches are computed apart and do not see each other's changes; in "
            "a batch only append to lists and add to sums with +=, and do the rest in "
            "__init__, a property or a hook"
        )


def _dependence_of(effects: Effects, change: Change, earlier: dict[Path, Any]) -> str | None:
    kind, path, value = change
    holder, depth = effects.holder_of(path)
    owner, name = type(holder).__name__, path[depth]
    if kind == "build":
        return f"a batch builds a meter in {owner}.{name}"
    if kind == "edit" and path in earlier:
        return f"several batches change {owner}.{name} in place"
    if not (reads := effects.reads_of(type(holder)).get((kind, name))):
        return None
    is_guarded = name in reads.guards
    for source, target in sorted(reads.flows):
        if (place := (*path[:depth], source)) not in earlier:
            continue
        if not isinstance(earlier[place], bool):
            return f"{owner}.{target} is computed from the {source} that the last batch left"
        is_guarded |= target == name  # By a flag, which says that the value has been built.
    is_built_again = kind == "set" and is_guarded and path in earlier
    if is_built_again and Encoded.of(value, name) != Encoded.of(earlier[path], name):
        return f"{owner}.{name} is meant to keep the first batch's value"
    return None


def _is_a_word(value: object) -> bool:
    return value is None or isinstance(value, bool | str)


def _is_alike(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other
