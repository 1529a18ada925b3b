"""Changing a library from outside, and only the versions whose insides are known."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, TypeVar

from shoal.errors import UsageError, missing_extra

F = TypeVar("F", bound=Callable[..., Any])


def require(package: str, versions: str, extra: str) -> None:
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise missing_extra(extra, f"shoal.{extra}") from None
    from packaging.specifiers import SpecifierSet  # Either framework brings it.

    if not SpecifierSet(versions).contains(version, prereleases=True):
        raise UsageError(
            f"shoal.{extra} works with {package}{versions}, and this is {version}; "
            f"pip install '{package}{versions}'"
        )


def around(owner: type, name: str) -> Callable[[F], F]:
    """Replaces a method or a property. The new function gets the old one as its first argument."""

    def replace(function: F) -> F:
        found = getattr(owner, name)
        real: Any = found.fget if isinstance(found, property) else found

        @functools.wraps(real)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(real, *args, **kwargs)

        setattr(owner, name, property(replacement) if real is not found else replacement)
        return function

    return replace


@contextlib.contextmanager
def replaced(obj: object, **attributes: Any) -> Iterator[None]:
    """On one object, and so ahead of whatever a subclass defines."""
    table = vars(obj)
    before = {name: table[name] for name in attributes if name in table}
    table.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            table.pop(name, None)
        table.update(before)
