"""What a user's hooks do, read from their bytecode, so that every replica finds the same."""

import dis
import inspect
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

_RANK = re.compile(r"rank|zero$|process_index|main_process|should_(save|log)|logger")


def reads_argument(hook: Callable[..., Any], position: int) -> bool:
    """True unless it evidently does not."""
    code, parameters = _code_of(hook), list(inspect.signature(hook).parameters)
    if code is None or not parameters:
        return True
    name = parameters[min(position, len(parameters) - 1)]  # The last may be `*args`.
    return name in code.co_cellvars or any(
        name in (each.argval if isinstance(each.argval, tuple) else (each.argval,))
        for each in dis.get_instructions(code)
        if "LOAD_FAST" in each.opname
    )


def depends_on_the_rank(hook: Callable[..., Any]) -> bool:
    """By its own code, or by that of a decorator such as `rank_zero_only`."""
    codes = filter(None, (getattr(hook, "__code__", None), _code_of(hook)))
    return any(_RANK.search(name) for code in codes for name in code.co_names + code.co_freevars)


def names(method: Callable[..., Any], name: str) -> bool:
    """Whether its code has such an attribute or global."""
    code = _code_of(method)
    return code is not None and name in code.co_names


def calls_its_parent(method: Callable[..., Any]) -> bool:
    code = _code_of(method)
    return code is not None and not {"super", "Trainer"}.isdisjoint(code.co_names)


def _code_of(function: Callable[..., Any]) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)
