"""What a user's hooks do, read from their bytecode, so that every replica finds the same."""

import dis
import inspect
import re
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_RANK = re.compile(r"rank|zero$|process_index|main_process|should_(save|log)|logger")
_SUBSCRIPTS = ("COPY", "STORE_SUBSCR")
"""What follows the key in `x[key] += y`, and in `x[key] = y`."""
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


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


def find_counters(kind: type) -> dict[tuple[Any, ...], bool]:
    """Whether its methods add to an attribute, as in `self.seen += n` or `self.sums[key] += x`, or
    to one entry, as in `self.sums["loss"] += x`. An entry that they only assign is no counter."""
    counters: dict[tuple[Any, ...], bool] = {}
    for ancestor in kind.__mro__:
        if ancestor.__module__.partition(".")[0] in ("torch", "lightning", "transformers"):
            continue
        for method in vars(ancestor).values():
            if isinstance(method, FunctionType) and (code := _code_of(method)):
                steps = list(dis.get_instructions(code))
                sums = {_start(each) for each in steps if each.argrepr in ("+=", "-=")}
                for load, key, use in zip(steps, steps[1:], steps[2:], strict=False):
                    if load.opname != "LOAD_ATTR":
                        continue
                    is_entry = key.opname in _CONSTANTS and use.opname in _SUBSCRIPTS
                    target = (load.argval, key.argval) if is_entry else (load.argval,)
                    if _start(load) in sums:
                        counters[target] = True
                    elif is_entry and use.opname == "STORE_SUBSCR":
                        counters.setdefault(target, False)
    return counters


def _start(instruction: dis.Instruction) -> object:
    """A statement and its target begin at the same place."""
    return instruction.positions and (
        instruction.positions.lineno,
        instruction.positions.col_offset,
    )


def _code_of(function: Callable[..., Any]) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)
