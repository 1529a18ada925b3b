"""Lists of hosts, as people write them for mpirun, horovodrun and DeepSpeed."""

import csv
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from shoal.common.documents.text import MAX_SIZE, decode, read_text
from shoal.common.job.capture import capture
from shoal.common.job.spec import MAX_WORKERS, Host
from shoal.common.network import is_literal, parse_ipv6
from shoal.errors import UsageError

MAX_SLOTS = 1024
DISCOVERY_TIMEOUT = 30.0

_NAME = r"\w[\w.-]*"
# Without brackets, every colon of an IPv6 address is its own.
_IPV6 = r"\[[\da-f:.]+\]|(?>[\da-f]*:[\da-f]*:[\da-f:.]*)"
_ENTRY = re.compile(
    rf"""(?P<user>{_NAME}@)?(?:(?P<ipv6>{_IPV6})|(?P<name>{_NAME}))
        (?:(?:\s*:\s*|\s+slots\s*=\s*|\s+)(?P<slots>\d{{1,9}}))?
        (?:\s+max[_-]slots\s*=\s*\d+)?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ROW = re.compile(r"([^,;]*?)\s*[,;]\s*(\d+)[,;\s]*")
_TITLES = r"(host|node)?[ _]?name|(host|node)s?", "slots|gpus"
_FORMS = "write HOST, HOST:SLOTS or HOST slots=SLOTS"


class _Table(NamedTuple):
    """Where a spreadsheet's heading puts the hosts and their slots."""

    delimiter: str
    columns: tuple[int, ...]


def read_choice(
    text: str | None, file: str | None, script: str | None, default_slots: int
) -> tuple[tuple[Host, ...], str | None]:
    """--hosts, --hostfile and --host-discovery-script, as a job's hosts and discovery script."""
    if sum(given is not None for given in (text, file, script)) > 1:
        raise UsageError("give only one of --hosts, --hostfile and --host-discovery-script")
    if text is not None:
        return parse_list(text, default_slots), None
    if file is not None:
        return read_hostfile(Path(file), default_slots), None
    return (), script and locate_script(script)


def parse_list(text: str, default_slots: int, flag: str = "--hosts") -> tuple[Host, ...]:
    """As in --hosts a:4,b:4."""
    entries = [(flag, entry) for entry in text.split(",")]
    return _require_some(_added_up(_parse(entries, default_slots)), flag)


def read_hostfile(path: Path, default_slots: int) -> tuple[Host, ...]:
    """A host that is named again gets more slots, as in the files that PBS and LSF write."""
    hosts = _parse(_lines(read_text(str(path), errors="replace"), str(path)), default_slots)
    return _require_some(_added_up(hosts), str(path))


def parse_name(text: str) -> str | None:
    """None unless it is one host, without slots."""
    found = _ENTRY.fullmatch(text)
    return _name(found) if found and not found["slots"] else None


def locate_script(script: str) -> str:
    """A file's path is made absolute. Anything else is a line for the shell."""
    return str(Path(script).absolute()) if Path(script[:255]).is_file() else script


def discover(script: str, default_slots: int, env: Mapping[str, str], cwd: str) -> tuple[Host, ...]:
    """Run a discovery script, a path or a line for the shell. A repeated host counts once."""
    is_path = Path(cwd, script[:255]).is_file()
    command = [str(Path(cwd, script))] if is_path else ["sh", "-c", script]
    source = f"the host discovery script {script}"
    try:
        result = capture(command, env, cwd, DISCOVERY_TIMEOUT, MAX_SIZE)
    except subprocess.TimeoutExpired:
        raise UsageError(f"{source} did not end within {DISCOVERY_TIMEOUT:g} s") from None
    except OSError as error:
        cure = "it needs chmod +x, and a #! line that ends without a carriage return"
        raise UsageError(f"cannot run {source} ({error.strerror}): {cure}") from error
    if result.returncode:
        said = result.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise UsageError(f"{source} exited with status {result.returncode}: {said}".rstrip(": "))
    source = f"the output of {script}"
    hosts = _parse(_lines(decode(result.stdout, source, errors="replace"), source), default_slots)
    return tuple({host.name.lower(): host for host in hosts}.values())


def _lines(text: str, source: str) -> list[tuple[str, str]]:
    lines = text.splitlines()
    table = next(filter(None, map(_heading, lines)), None)
    return [
        (f"{source}, line {number}", entry)
        for number, line in enumerate(lines, start=1)
        for entry in (_row(line, table) if table else _entries(line.partition("#")[0]))
    ]


def _entries(line: str) -> list[str]:
    """Several hosts, or a row of a host and its slots."""
    line = line.replace('"', "").strip().rstrip(",;")
    row = _ROW.fullmatch(line)
    return [f"{row[1]} {row[2]}"] if row else line.split(",")


def _heading(line: str) -> _Table | None:
    for delimiter in (found for found in ",;\t" if found in line):
        cells = list(enumerate(_cells(line.lower(), delimiter)))
        columns = [[n for n, cell in cells if re.fullmatch(title, cell)] for title in _TITLES]
        if all(columns):
            return _Table(delimiter, tuple(found[0] for found in columns))
    return None


def _row(line: str, table: _Table) -> list[str]:
    cells = dict(enumerate(_cells(line, table.delimiter)))
    host, slots = (cells.get(column, "") for column in table.columns)
    return (
        [] if _heading(line) or host.lower() == "total" else [f"{host} {slots.removesuffix('.0')}"]
    )


def _cells(line: str, delimiter: str) -> list[str]:
    """A cell such as #REF! begins no comment."""
    line = re.split(r"(?:^|\s)#", line[: csv.field_size_limit()])[0]
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _parse(entries: Iterable[tuple[str, str]], default_slots: int) -> list[Host]:
    hosts = []
    for place, written in entries:
        if not (entry := " ".join(written.split())):
            continue
        if (found := _ENTRY.fullmatch(entry)) is None or (name := _name(found)) is None:
            raise UsageError(f"{place}: {entry[:80]!r} is not a host; {_FORMS}")
        slots = int(found["slots"] or default_slots)
        if slots > MAX_SLOTS:
            raise UsageError(
                f"{place}: {slots} slots are over the limit of {MAX_SLOTS}; "
                "a port goes in ~/.ssh/config"
            )
        hosts.append(Host(name, slots))
    if len({host.name for host in hosts}) > MAX_WORKERS:
        raise UsageError(f"there are more hosts than the limit of {MAX_WORKERS}")
    return hosts


def _name(entry: re.Match[str]) -> str | None:
    """As ssh takes it."""
    host = parse_ipv6(entry["ipv6"]) if entry["ipv6"] else entry["name"]
    if not host or (host.replace(".", "").isdigit() and not is_literal(host)):
        return None
    return (entry["user"] or "") + host


def _added_up(hosts: list[Host]) -> tuple[Host, ...]:
    totals: dict[str, Host] = {}
    for host in hosts:
        known = totals.get(host.name.lower(), Host(host.name, 0))
        totals[host.name.lower()] = Host(known.name, known.slots + host.slots)
    for host in totals.values():
        if host.slots > MAX_SLOTS:
            raise UsageError(
                f"the slots of {host.name} add up to {host.slots}, over the limit of {MAX_SLOTS}"
            )
    return tuple(totals.values())


def _require_some(hosts: tuple[Host, ...], source: str) -> tuple[Host, ...]:
    if not hosts:
        raise UsageError(f"{source} names no host; {_FORMS}")
    return hosts
