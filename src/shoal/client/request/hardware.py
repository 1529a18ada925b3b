"""Hardware specs in the form of IBM's Watson Machine Learning Accelerator, and those saved here."""

import json
import math
import re
import uuid
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from shoal.common.documents.document import Document
from shoal.common.documents.reading import read_nodes
from shoal.common.documents.schema import TEXT, record
from shoal.common.documents.text import MAX_SIZE, read_text
from shoal.common.job.files import write_whole
from shoal.common.job.spec import MAX_PROCS, MAX_WORKERS
from shoal.common.job.store import home
from shoal.errors import UsageError

_MACHINE = {"cpu": record(units=TEXT, model=TEXT), "mem": record(size=TEXT)}
_NODES = record(
    **_MACHINE,
    gpu=record(num_gpu=TEXT, gpu_profile=TEXT, mig_profile=TEXT, name=TEXT),
    num_nodes=TEXT,
    num_drivers=TEXT,
    drivers=record(**_MACHINE),
)
_SPEC = record(nodes=_NODES, **dict.fromkeys(("name", "id", "asset_id", "description"), TEXT))
_PROFILES = {"": "gpu", "generic": "gpu", "full": "gpu-full", "slice": "gpu-slice"}
_MEMORY = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", re.IGNORECASE)
_NAME = re.compile(r"\w[\w .-]{0,99}")


class Hardware(Struct, frozen=True, omit_defaults=True):
    workers: int = 1
    """At most."""
    devices: int = 1
    """Per worker."""
    device_type: str = "gpu"
    mig: str | None = None
    cpu: str | None = None
    memory: str | None = None
    driver_cpu: str | None = None
    driver_memory: str | None = None


class Saved(Struct, frozen=True):
    name: str
    id: str
    hardware: Hardware


def read_spec(given: object) -> Hardware:
    """A dict, its JSON text, or the name or id of a saved one."""
    if isinstance(given, str):
        text = given.strip("\ufeff \t\r\n")
        if not text.startswith(("{", "[")):
            return find(text).hardware
        given = _from_json("hardware_spec", text)
    return _read(Document.of("hardware_spec", given))


def read_file(path: str) -> Hardware:
    """JSON or YAML."""
    if path == "-" or path.lower().endswith(".json"):  # It may have tabs, which YAML refuses.
        return _read(Document.of(path, _from_json(path, read_text(path))))
    if len(nodes := read_nodes(path)) != 1:
        raise UsageError(f"{path} must hold one hardware spec")
    return _read(Document(path, nodes[0]))


def save(name: str, hardware: Hardware) -> Saved:
    """One of that name is replaced, and its id kept."""
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} is no name for a spec; use letters, digits, spaces and . _ -")
    old = next((saved for saved in all_saved() if saved.name.lower() == name.lower()), None)
    saved = Saved(name, old.id if old else str(uuid.uuid4()), hardware)
    _path(saved).parent.mkdir(parents=True, exist_ok=True)
    write_whole(_path(saved), msgspec.json.encode(saved))
    return saved


def find(name_or_id: str) -> Saved:
    known = all_saved()
    for saved in known:
        if name_or_id.lower() in (saved.name.lower(), saved.id):
            return saved
    there = (
        f"there are {', '.join(s.name for s in known)}"
        if known
        else "`shoal hardware-spec add` saves one"
    )
    raise UsageError(f"no hardware spec is saved as {name_or_id[:100]!r}; {there}")


def forget(name_or_id: str) -> None:
    _path(find(name_or_id)).unlink()


def all_saved() -> list[Saved]:
    files = home().glob("hardware-specs/*.json")
    found = [msgspec.json.decode(path.read_bytes(), type=Saved) for path in files]
    return sorted(found, key=lambda saved: saved.name)


def as_count(name: str, value: object, least: int, most: int) -> int:
    """They come as floats and as text."""
    number = _as_number(value)
    if not least <= number <= most or number % 1:
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(number)


def as_cores(name: str, value: object) -> str | None:
    """None for 0, which means that it is not chosen."""
    if isinstance(value, str) and re.fullmatch(r"\d+m", value):
        return value
    if not 0 <= (number := _as_number(value or 0)) < 10**6:
        raise UsageError(f"{name} must be a number of cores, not {value!r}")
    return f"{number:g}" if number else None


def as_memory(name: str, value: object) -> str | None:
    """A bare number is megabytes."""
    if value in (None, ""):
        return None
    if (found := _MEMORY.fullmatch(str(value).strip())) is None:
        raise UsageError(f"{name} must be a size such as 8192M or 4Gi, not {value!r}")
    unit = f"{found[2].upper() or 'M'}{found[3].lower()}"
    return found[1] + ("k" if unit == "K" else unit)


def _as_number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _from_json(source: str, text: str) -> object:
    if len(text) > MAX_SIZE:
        raise UsageError(f"{source} is over the limit of {MAX_SIZE >> 20} MiB")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cure = "; JSON takes double quotes" * ("'" in text)
        raise UsageError(f"{source} is not JSON: {error}{cure}") from error


def _read(document: Document) -> Hardware:
    spec = document.read(_SPEC)
    if "nodes" not in spec:
        if key := spec.get("id") or spec.get("asset_id") or spec.get("name"):
            return find(key).hardware
        raise document.error((), "a hardware spec needs nodes, a name or an id")
    nodes = spec["nodes"]
    gpu, drivers = nodes.get("gpu", {}), nodes.get("drivers", {})
    try:
        if (profile := gpu.get("gpu_profile", "").strip().lower()) not in _PROFILES:
            raise UsageError(f"gpu_profile must be generic, full or slice, not {profile!r}")
        as_count("num_drivers", nodes.get("num_drivers") or 0, 0, 1)
        gpus = as_count("num_gpu", gpu.get("num_gpu") or int(bool(gpu)), 0, MAX_PROCS)
        return Hardware(
            workers=as_count("num_nodes", nodes.get("num_nodes") or 1, 1, MAX_WORKERS),
            devices=gpus or 1,
            device_type=_PROFILES[profile] if gpus else "cpu",
            mig=gpu.get("mig_profile") or None,
            cpu=as_cores("cpu.units", nodes.get("cpu", {}).get("units")),
            memory=as_memory("mem.size", nodes.get("mem", {}).get("size")),
            driver_cpu=as_cores("drivers.cpu.units", drivers.get("cpu", {}).get("units")),
            driver_memory=as_memory("drivers.mem.size", drivers.get("mem", {}).get("size")),
        )
    except UsageError as error:
        raise document.error(("nodes",), str(error)) from error


def _path(saved: Saved) -> Path:
    return home() / "hardware-specs" / f"{saved.id}.json"
