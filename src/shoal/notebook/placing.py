"""From the keywords of `train` to hardware, and from that to the options of a job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from shoal.client.request import hardware as specs
from shoal.client.request.hardware import Hardware
from shoal.client.request.options import Options
from shoal.common.job.spec import MAX_PROCS, MAX_WORKERS
from shoal.errors import UsageError
from shoal.kubernetes.elastic_job import DEFAULT_GPU
from shoal.kubernetes.names import GROUP, Object

KEYWORDS = (
    *("worker_num", "worker_device_num", "worker_device_type", "worker_memory"),
    *("worker_mig_type", "worker_cpu_num", "driver_memory", "hardware_spec"),
    *("envs", "attrs", "msd_pack_id", "data_source"),
)
_DEVICE_TYPES = ("cpu", "gpu", "gpu-full", "gpu-slice")
_PACK_LABEL = f"{GROUP}/pack"


@dataclass(frozen=True)
class Choice:
    hardware: Hardware
    insists: bool
    """The user named a type of device, so no other will do."""
    notes: list[str]


def choose_hardware(engines_number: object, keywords: Mapping[str, Any]) -> Choice:
    """hardware_spec outranks engines_number, which outranks worker_num and worker_device_num."""
    given = {name: value for name, value in keywords.items() if value is not None}
    overruled = [name for name in given if name.startswith(("worker_", "driver_"))]
    if "hardware_spec" in given:
        overruled += ["engines_number"] * (engines_number is not None)
        return Choice(
            specs.read_spec(given["hardware_spec"]), False, _notes("hardware_spec", overruled)
        )
    if engines_number is not None:
        workers, devices = specs.as_count("engines_number", engines_number, 1, MAX_WORKERS), 1
        overruled = [name for name in ("worker_num", "worker_device_num") if name in given]
    else:
        workers = specs.as_count("worker_num", given.get("worker_num", 1), 1, MAX_WORKERS)
        devices = specs.as_count(
            "worker_device_num", given.get("worker_device_num", 1), 1, MAX_PROCS
        )
        overruled = []
    if (kind := str(given.get("worker_device_type", "gpu")).strip().lower()) not in _DEVICE_TYPES:
        raise UsageError(f"worker_device_type is {kind!r}; choose from {', '.join(_DEVICE_TYPES)}")
    mig = given.get("worker_mig_type")
    chosen = Hardware(
        workers,
        devices,
        kind,
        mig=None if mig in (None, "", DEFAULT_GPU) else str(mig),
        cpu=specs.as_cores("worker_cpu_num", given.get("worker_cpu_num")),
        memory=specs.as_memory("worker_memory", given.get("worker_memory")),
        driver_memory=specs.as_memory("driver_memory", given.get("driver_memory")),
    )
    return Choice(chosen, "worker_device_type" in given, _notes("engines_number", overruled))


def as_options(
    options: Options, on: str, hardware: Hardware, keywords: Mapping[str, Any]
) -> tuple[Options, list[str]]:
    """With a note on each wish that has no meaning in that place."""
    has_gpus, envs = hardware.device_type != "cpu", _mapping("envs", keywords)
    options = replace(
        options,
        workers="auto" if on in ("local", "ssh") else hardware.workers,
        max_workers=hardware.workers,
        gpus=hardware.devices if has_gpus else 0,
        procs=None if has_gpus else hardware.devices,
        cpu=hardware.cpu or options.cpu,
        memory=hardware.memory or options.memory,
        env=options.env | envs,
    )
    attrs, pack = _mapping("attrs", keywords), keywords.get("msd_pack_id")
    volumes = _volumes(keywords.get("data_source") or [])
    mig = hardware.mig if hardware.device_type in ("gpu", "gpu-slice") else None
    idle = {
        "attrs": attrs,
        "msd_pack_id": pack,
        "data_source": volumes,
        "the MIG type": hardware.mig,
        "gpu-slice": hardware.device_type == "gpu-slice" and not mig,
        "drivers": hardware.driver_cpu or hardware.driver_memory,
    }
    if on == "kubernetes":
        options = _for_pods(options, hardware, mig, attrs, pack, volumes)
        idle = {"the MIG type": hardware.mig and not mig}
    elif on == "slurm":
        comment = [f"--comment={' '.join(f'{k}={v}' for k, v in attrs.items())}"] * bool(attrs)
        gres = mig and f"gpu:{mig.rpartition('/')[2].removeprefix('mig-')}:{hardware.devices}"
        hints = (*comment, *["--switches=1"] * bool(pack))
        options = replace(options, gres=gres or options.gres, sbatch=(*options.sbatch, *hints))
        idle |= {"attrs": None, "msd_pack_id": None, "the MIG type": hardware.mig and not mig}
    unused = [name for name, value in idle.items() if value]
    return options, [f"{', '.join(unused)}: no effect on {on}"] * bool(unused)


def gpu_resource(mig: str | None) -> str:
    if mig is None or "/" in mig:
        return mig or DEFAULT_GPU
    return f"nvidia.com/mig-{mig.removeprefix('mig-')}"


def _for_pods(
    options: Options,
    hardware: Hardware,
    mig: str | None,
    attrs: dict[str, str],
    pack: object,
    volumes: list[tuple[str, str]],
) -> Options:
    template: Object = options.template
    labels = options.label
    if pack:
        if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", str(pack), re.ASCII):
            raise UsageError(f"msd_pack_id {pack!r} cannot be a label; use letters and digits")
        near = {"labelSelector": {"matchLabels": {_PACK_LABEL: str(pack)}}}
        term = {"weight": 100, "podAffinityTerm": near | {"topologyKey": "kubernetes.io/hostname"}}
        affinity = {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
        template = template | {"spec": {"affinity": affinity} | template.get("spec", {})}
        labels += (f"{_PACK_LABEL}={pack}",)
    needs = {"cpu": hardware.driver_cpu, "memory": hardware.driver_memory}
    return replace(
        options,
        template=template,
        label=labels,
        annotation=(*options.annotation, *(f"{key}={value}" for key, value in attrs.items())),
        data=(*options.data, *dict.fromkeys(mount for mount, _ in volumes)),
        env=({"DATA_DIR": volumes[0][1]} if volumes else {}) | options.env,
        gpu_resource=gpu_resource(mig) if mig else options.gpu_resource,
        launcher_resources={name: amount for name, amount in needs.items() if amount},
    )


def _volumes(sources: Any) -> list[tuple[str, str]]:
    """Each as the value of --data, with the folder that holds its data."""
    found = []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        match source:
            case str() if ":" in source:
                found.append((source, source.partition(":")[2]))
            case {"location": {"volume": str(claim), **rest}, **more} if (
                more.get("type", "fs") == "fs"
            ):
                folder = f"/data/{claim}/{str(rest.get('paths', '')).strip('/')}".rstrip("/")
                found.append((f"{claim}:/data/{claim}", folder))
            case _:
                form = "{'type': 'fs', 'location': {'volume': CLAIM, 'paths': FOLDER}}"
                raise UsageError(f"data_source has {source!r}; write 'CLAIM:/PATH' or {form}")
    return found


def _mapping(name: str, keywords: Mapping[str, Any]) -> dict[str, str]:
    if not isinstance(given := keywords.get(name) or {}, Mapping):
        raise UsageError(f"{name} must be a dict, not {given!r}")
    return {str(key): str(value) for key, value in given.items()}


def _notes(winner: str, overruled: list[str]) -> list[str]:
    return [f"{winner} outranks {', '.join(overruled)}"] * bool(overruled)
