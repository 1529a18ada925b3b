"""How a class's methods change its attributes, read from their bytecode."""

import dis
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_FRAMEWORKS = ("torch", "lightning", "transformers")
_SUBSCRIPTS = ("COPY", "STORE_SUBSCR")
"""What follows the key in `x[key] += y`, and in `x[key] = y`."""
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_STATEMENT_ENDS = ("STORE_ATTR", "STORE_SUBSCR", "POP_TOP")
_SUMS = ("+=", "-=")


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


def find_sources(kind: type) -> dict[tuple[str, bool], set[str]]:
    """The attributes that each one is computed from, by its name and by whether only the methods
    that add to it count. A sum is often divided at the epoch's end, which no batch does."""
    sources: dict[tuple[str, bool], set[str]] = defaultdict(set)
    # TRL's one such value is its count of tokens, which the Trainer adapter puts right.
    for code in _methods(kind, skipping=(*_FRAMEWORKS, "trl")):
        statements = list(_statements(code))
        counters = {name for name, _, operator in statements if operator in _SUMS}
        for name, read, _ in statements:
            sources[name, False] |= read
            if name in counters:
                sources[name, True] |= read
    return dict(sources)


def _statements(code: CodeType) -> Iterator[tuple[str, set[str], str | None]]:
    """For each that assigns to an attribute or calls its method: the attribute, those that reach it
    directly, through a variable or through an enclosing `if`, and the operator in `x += y`."""
    steps = list(dis.get_instructions(code))
    own = _own_attributes(steps, code.co_varnames[0])
    operators = {_start(each): each.argrepr for each in steps if _is_in_place(each)}
    targets = {_start(each) for each in steps if each.opname in _STATEMENT_ENDS}
    variables: dict[str, set[str]] = {}
    assigned: dict[str, set[str]] = {}
    conditions: list[tuple[int, set[str]]] = []
    read: set[str] = set()
    is_used = False
    for before, step in itertools.pairwise(steps):
        stored, loaded = _variables(step)
        variables |= dict.fromkeys(stored, read)
        is_used |= bool(stored)
        if is_used and (loaded or step.opname.startswith("LOAD")):  # `a, b = x` stores x twice.
            read, is_used = set(), False
        read = read.union(*(variables.get(name, ()) for name in loaded))
        name = own.get(_start(step))
        if name and step.opname == "LOAD_ATTR" and _start(step) not in targets:
            read = read | {name}
        elif step.opname.startswith("POP_JUMP"):
            # `x is None` and `key not in x` usually guard a value that is built once.
            if "NONE" in step.opname or before.opname == "CONTAINS_OP":
                is_used = True
            else:
                conditions.append((step.argval, read))
        elif step.opname in _STATEMENT_ENDS:
            is_used = True
            if name:
                every = read.union(*(names for end, names in conditions if step.offset < end))
                # After `self.loss = f(x)`, reading `self.loss` is reading what f was given.
                every = set().union(*({n} if n == name else assigned.get(n, {n}) for n in every))
                operator = operators.get(_start(step))
                if step.opname == "STORE_ATTR" and not operator:
                    assigned[name] = every
                yield name, every if operator in (None, *_SUMS) else every | {name}, operator


def _own_attributes(steps: list[dis.Instruction], self_name: str) -> dict[object, str]:
    """By the place at which `self.name` begins, as do `self.name[key]` and `self.name.f()`."""
    own: dict[object, str] = {}
    steps = [each for each in steps if each.opname not in ("COPY", "EXTENDED_ARG")]
    for before, step in itertools.pairwise(steps):
        if step.opname in ("LOAD_ATTR", "STORE_ATTR") and _variables(before)[1][-1:] == [self_name]:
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
