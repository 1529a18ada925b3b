"""How a class's methods change its attributes, read from their bytecode."""

import dis
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_FRAMEWORKS = ("torch", "lightning", "transformers")
_SUBSCRIPTS = ("COPY", "STORE_SUBSCR")
"""What follows the key in `x[key] += y`, and in `x[key] = y`."""
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_STATEMENT_ENDS = ("STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "POP_TOP")
_CALLS = dict.fromkeys(("append", "extend"), "extend") | dict.fromkeys(("pop", "clear"), "edit")
_SUMS = ("+=", "-=")


class Reads(NamedTuple):
    flows: set[tuple[str, str]]
    """An attribute that is read, and one that is changed with its help."""
    guards: set[str]
    """Those that are asked `is None` or `in` before the change, to build a value only once."""


class _Statement(NamedTuple):
    """One that changes an attribute, as a whole or in one entry."""

    name: str
    change: str
    sources: set[str]
    """The attributes that reach it directly, through a variable or through an enclosing `if`."""
    guards: set[str]
    is_whole: bool


def find_counters(kind: type) -> dict[tuple[Any, ...], bool]:
    """Whether its methods add to an attribute, as in `self.seen += n` or `self.sums[key] += x`, or
    to one entry, as in `self.sums["loss"] += x`. An entry that they only assign is no counter."""
    counters: dict[tuple[Any, ...], bool] = {}
    for code in _methods(kind, skipping=_FRAMEWORKS):
        steps = list(dis.get_instructions(code))
        sums = {_start(each) for each in steps if each.argrepr in _SUMS}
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


def find_reads(kind: type) -> dict[tuple[str, str], Reads]:
    """By a change, such as `("add", "count")`, what the methods that can make it read. That a batch
    has made the change is the only sign of which methods it has run."""
    found: dict[tuple[str, str], Reads] = defaultdict(lambda: Reads(set(), set()))
    # TRL's one such value is its count of tokens, which the Trainer adapter puts right.
    for code in _methods(kind, skipping=(*_FRAMEWORKS, "trl")):
        statements = [] if code.co_name.endswith("init__") else list(_statements(code))
        flows = {(source, each.name) for each in statements for source in each.sources}
        whole = {each.name for each in statements if each.is_whole and each.change == "set"}
        for name, change, _, guards, is_whole in statements:
            found[change, name].flows.update(flows)
            found[change, name].guards.update(guards)
            if change == "add":
                found["extend", name].flows.update(flows)
                if is_whole:  # What is no number, such as text, is replaced by +=.
                    found["set", name].flows.add((name, name))
                if name in whole:  # A reset is recorded as a difference from the opening value.
                    found["add", name].flows.add((name, name))
    return dict(found)


def _statements(code: CodeType) -> Iterator[_Statement]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    own = _own_attributes(steps, code.co_varnames[0])
    operators = {_start(each): each.argrepr for each in steps if _is_in_place(each)}
    calls = {_start(each): _CALLS[each.argval] for each in steps if str(each.argval) in _CALLS}
    targets = {_start(each) for each in steps if each.opname in _STATEMENT_ENDS}
    variables: dict[str, set[str]] = {}
    assigned: dict[str, set[str]] = {}
    conditions: list[tuple[int, set[str], bool]] = []
    read: set[str] = set()
    is_used = False
    for before, step in itertools.pairwise(steps):
        stored, loaded = _variables(step)
        variables |= dict.fromkeys(stored, read)
        is_used |= bool(stored)
        if is_used and (loaded or step.opname.startswith("LOAD")):  # `a, b = x` stores x twice.
            read, is_used = set(), False
        read = read.union(*(variables.get(name, ()) for name in loaded))
        name = own.get(start := _start(step))
        if name and step.opname.startswith("LOAD") and start not in targets:
            read = read | {name}
        elif step.opname.startswith("POP_JUMP"):
            is_used = "NONE" in step.opname or before.opname == "CONTAINS_OP"
            conditions.append((step.argval, read, is_used))
        elif step.opname in _STATEMENT_ENDS:
            is_used = True
            if not name or (step.opname == "POP_TOP" and start not in calls):
                continue
            sources, guards = set(read), set[str]()
            for end, names, is_a_guard in conditions:
                (guards if is_a_guard else sources).update(names if step.offset < end else ())
            # After `self.loss = f(x)`, reading `self.loss` is reading what f was given.
            sources = set().union(*({n} if n == name else assigned.get(n, {n}) for n in sources))
            change, is_whole = "set", step.opname == "STORE_ATTR"
            if not step.opname.startswith("STORE"):
                change = calls.get(start, "edit")
            elif operators.get(start) in _SUMS:
                change = "add"
            elif start in operators:
                sources.add(name)
            elif is_whole:
                assigned[name] = sources
            yield _Statement(name, change, sources, guards, is_whole)


def _own_attributes(steps: list[dis.Instruction], self_name: str) -> dict[object, str]:
    """By the place at which `self.name` begins, as do `self.name[key]` and `self.name.f()`."""
    own: dict[object, str] = {}
    steps = [each for each in steps if each.opname not in ("COPY", "PUSH_NULL")]
    for first, before, step in zip(steps, steps[1:], steps[2:], strict=False):
        is_named = step.opname in ("LOAD_ATTR", "STORE_ATTR") or first.argval == "getattr"
        if is_named and _variables(before)[1][-1:] == [self_name]:
            own[_start(step)] = step.argval
    return own


def _variables(step: dis.Instruction) -> tuple[list[str], list[str]]:
    """Those that it stores, and those that it loads. Python 3.13 may do two in one."""
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    uses = list(zip(re.findall("(STORE|LOAD)_(?:FAST|DEREF)", step.opname), names, strict=False))
    return [n for use, n in uses if use == "STORE"], [n for use, n in uses if use == "LOAD"]


def _is_in_place(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_OP" and step.argrepr.endswith("=")


def _methods(kind: type, skipping: tuple[str, ...]) -> Iterator[CodeType]:
    for ancestor in kind.__mro__:
        if ancestor.__module__.partition(".")[0] not in skipping:
            for method in vars(ancestor).values():
                if isinstance(method, FunctionType):
                    code = getattr(inspect.unwrap(method), "__code__", None)
                    if code and code.co_argcount:
                        yield code


def _start(instruction: dis.Instruction) -> object:
    """A statement and its target begin at the same place."""
    return instruction.positions and (
        instruction.positions.lineno,
        instruction.positions.col_offset,
    )
