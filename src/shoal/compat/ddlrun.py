"""The command line of IBM's ddlrun."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shoal.backends import gpus
from shoal.backends.slurm import allocation
from shoal.common.job import aliases, hosts
from shoal.common.job.spec import MAX_PROCS, Conventions, Host
from shoal.compat.program import Program
from shoal.errors import UsageError

_HELP = """usage: shoal ddlrun [options] PROGRAM [ARGUMENT...]

Stands in for ddlrun, for programs on Horovod or torch.distributed. Options take one or two dashes.

Example: shoal ddlrun -H node1,node2 --accelerators 4 python train.py

options:
  -H, --host HOST,...   by default, the Slurm allocation's nodes, or this machine
  --hostfile FILE       with one on each line
  --accelerators N      ranks on each host; by default, one for each GPU
  -x NAME[=VALUE]       a variable for the ranks
  --mpiarg TEXT         as for mpirun; its -x options take effect
  -m, --mode MODE       as in b:4x2, whose numbers must multiply to the number of ranks
  --nodes, --racks, --aisles N
                        these must multiply to the number of hosts
  --no_ddloptions       do not set DDL_OPTIONS
  -cores, --ddlarg, --tcp, -t, -s, -v
                        no effect"""

_SPELLINGS = {"H": "host", "hosts": "host", "m": "mode", "rf": "rankfile", "h": "help"}
_WITH_A_VALUE = ("host", "hostfile", "accelerators", "x", "mpiarg", "mode", "rankfile")
_LAYOUT = ("nodes", "racks", "aisles")
_IDLE_VALUES = ("cores", "ddlarg")
_IDLE_SWITCHES = ("tcp", "t", "s", "v", "verbose", "skipchecks")
_MODE = r"[a-z]+(?::(\d{1,6}(?:x\d{1,6})*))?"


@dataclass
class _Line:
    options: dict[str, list[str]] = field(default_factory=dict)
    command: tuple[str, ...] = ()

    def last(self, name: str) -> str | None:
        return self.options[name][-1] if name in self.options else None

    def number(self, name: str) -> int | None:
        text = self.last(name)
        if text is not None and not (text.isdecimal() and 0 < int(text[:9]) <= 100_000):
            raise UsageError(f"--{name} {text!r} is not a whole number above 0")
        return int(text) if text else None


def read(arguments: Sequence[str], *, in_a_job: bool) -> Program | str:
    """Text is the answer to --help."""
    line = _split(arguments)
    if "help" in line.options:
        return _HELP
    if not line.command:
        raise UsageError("no program given. See `shoal ddlrun --help`")
    if "rankfile" in line.options:
        raise UsageError("--rankfile is not read, as ranks are not bound to cores; use -H")
    env, has_idle_mpiarg = _variables(line)
    idle = [f"-{name}" for name in (*_IDLE_VALUES, *_IDLE_SWITCHES) if name in line.options]
    idle += ["--mpiarg, but for its -x"] * has_idle_mpiarg
    notes = [f"{', '.join(idle)}: no effect here, where neither MPI nor DDL runs"] * bool(idle)
    listed, per_host = _hosts(line), line.number("accelerators")
    if per_host and per_host > MAX_PROCS:
        raise UsageError(f"--accelerators {per_host} is over the limit of {MAX_PROCS}")
    if in_a_job:
        notes += ["the hosts are this job's own workers, and not those of -H"] * bool(listed)
    elif not allocation.current_id():
        if listed and not (per_host or gpus.visible_gpus()):
            notes.append("this host has no GPU, so each gets one rank; --accelerators gives more")
        per_host = per_host or len(gpus.visible_gpus()) or 1
        _check_layout(line, max(len(listed), 1))
    if "no_ddloptions" not in line.options:
        env.setdefault(
            "DDL_OPTIONS", os.environ.get("DDL_OPTIONS", f"-mode {line.last('mode') or 'p'}")
        )
    return Program(
        line.command,
        Conventions(tool="ddlrun"),
        per_host=per_host,
        hosts=() if in_a_job else listed,
        env=env | aliases.python_path(aliases.DDL_BACKEND, os.environ | env),
        expected_size=_size_in_mode(line, env),
        notes=notes,
    )


def _split(arguments: Sequence[str]) -> _Line:
    """The first word that is not an option is the program, and all after it is the program's."""
    line, rest = _Line(), list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        written, equals, value = word.lstrip("-").partition("=")
        name = _SPELLINGS.get(written, written.replace("-", "_"))
        if name in (*_WITH_A_VALUE, *_LAYOUT, *_IDLE_VALUES):
            if not (equals or rest):
                raise UsageError(f"{word} needs a value. See `shoal ddlrun --help`")
            value = value if equals else rest.pop(0)
        elif name not in (*_IDLE_SWITCHES, "no_ddloptions", "help"):
            raise UsageError(f"{word} is not an option of ddlrun. See `shoal ddlrun --help`")
        while name == "mpiarg" and rest and re.match(r"-\S+\s", rest[0]):
            value += f" {rest.pop(0)}"
        line.options.setdefault(name, []).append(value)
    line.command = tuple(rest)
    return line


def _variables(line: _Line) -> tuple[dict[str, str], bool]:
    """Also returns whether --mpiarg holds anything else."""
    exported, has_more = list(line.options.get("x", ())), False
    try:
        words = iter(shlex.split(" ".join(line.options.get("mpiarg", ()))))
    except ValueError as error:
        raise UsageError(f"cannot read --mpiarg: {error}") from error
    for word in words:
        if word in ("-x", "--x"):
            exported.append(next(words, ""))
        else:
            has_more = True
    pairs = (entry.partition("=") for entry in exported)
    env = {
        n: v if equals else os.environ[n]
        for n, equals, v in pairs
        if n and (equals or n in os.environ)
    }
    return env, has_more


def _hosts(line: _Line) -> tuple[Host, ...]:
    """With 0 slots, where the line does not say."""
    if (text := line.last("host")) is not None:
        return hosts.parse_list(text, 0, "-H")
    return hosts.read_hostfile(Path(file), 0) if (file := line.last("hostfile")) else ()


def _check_layout(line: _Line, count: int) -> None:
    given = {name: number for name in _LAYOUT if (number := line.number(name))}
    if "nodes" in given and (product := math.prod(given.values())) != count:
        flags = " ".join(f"--{name} {number}" for name, number in given.items())
        raise UsageError(
            f"{flags} describes {product} hosts, and there are {count}; name them with -H, since "
            "Shoal does not ask LSF for them"
        )


def _size_in_mode(line: _Line, env: dict[str, str]) -> tuple[int, str] | None:
    own = line.last("mode")
    if own is not None and not re.fullmatch(_MODE, own):
        raise UsageError(f"-mode {own!r} is not a letter with optional dimensions, as in b:4x2")
    for_program = re.search(r"--ddl_options[= ](.*)", " ".join(line.command))
    for text in (f"-mode {own}", for_program[1] if for_program else "", env.get("DDL_OPTIONS", "")):
        if (found := re.search(rf"-mode\s+{_MODE}", text)) and found[1]:
            return math.prod(map(int, found[1].split("x"))), found[0]
    return None
