"""From torchrun's options to a job's spec, with a note on each that has no effect."""

import argparse
import contextlib
import math
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from shoal.backends import gpus
from shoal.common import network
from shoal.common.job import output
from shoal.common.job.command import suggest_name
from shoal.common.job.spec import MAX_PROCS, Conventions, Etcd, JobSpec, Rendezvous
from shoal.common.network import Address
from shoal.compat.program import Program
from shoal.compat.torchrun.flags import IDLE_FLAGS
from shoal.errors import UsageError

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
_ETCD_SETTINGS = {
    "etcd_prefix": "prefix",
    "protocol": "protocol",
    **dict.fromkeys(("ca_cert", "cacert"), "ca_cert"),
    **dict.fromkeys(("ssl_cert", "cert"), "cert"),
    **dict.fromkeys(("ssl_cert_key", "key"), "key"),
}
_LOOP_RESTARTS = 3


@dataclass(frozen=True)
class Translation:
    spec: JobSpec
    node_rank: int
    """-1 for any."""
    is_host: bool
    """Whether this node may create the job."""
    notes: list[str]


def translate(options: argparse.Namespace) -> Translation:
    backend, (least, most) = options.rdzv_backend, options.nnodes
    if backend not in _DEFAULT_PORTS:
        raise UsageError(f"--rdzv-backend {backend!r} is none of {', '.join(_DEFAULT_PORTS)}")
    if options.standalone and least > 1:
        raise UsageError(f"--standalone is one node, and --nnodes asks for {least}")
    idle = {f"--{f}": why for f, why in IDLE_FLAGS.items() if getattr(options, f.replace("-", "_"))}
    settings = dict(options.rdzv_conf)
    is_alone = most == 1 or options.standalone
    is_static = backend == "static" and not is_alone
    node_rank = options.node_rank or 0
    if backend == "static" and not 0 <= node_rank < most:
        raise UsageError(f"--node-rank {node_rank} is outside a job of --nnodes {most}")
    if is_static and least < most:
        idle[f"the minimum in --nnodes {least}:{most}"] = "a range needs --rdzv-backend=c10d"
    idle |= _overruled(options, is_alone=is_alone)
    endpoint = (network.LOOPBACK, 0) if is_alone else _endpoint(options)
    is_host = is_alone or (node_rank == 0 if is_static else network.is_this_host(endpoint[0]))
    if backend == "c10d" and not is_alone and "is_host" in settings:
        is_host = settings.pop("is_host").lower() in ("1", "true", "t", "yes", "y")
    etcd = None
    if backend.startswith("etcd") and not is_alone:
        known = [key for key in settings if key in _ETCD_SETTINGS]
        etcd = Etcd(**{_ETCD_SETTINGS[key]: settings.pop(key) for key in known})
    join_timeout = _seconds(settings, "join_timeout", _seconds(settings, "timeout", 600))
    last_call = _seconds(settings, "last_call_timeout", 3)
    liveness = 3.0
    if options.liveness_timeout is None and any(key.startswith("keep_alive") for key in settings):
        interval = _seconds(settings, "keep_alive_interval", 5)
        liveness = max(interval * _seconds(settings, "keep_alive_max_attempt", 3), 1)
    idle |= {f"--rdzv-conf {key}": "Shoal's rendezvous has no such setting" for key in settings}
    command = _command(options)
    is_a_name = options.rdzv_id != "none" and options.rdzv_id[:1].isalpha()
    spec = JobSpec(
        name=suggest_name([f"{options.rdzv_id}.py"] if is_a_name else command),
        command=command,
        working_dir=str(Path.cwd()),
        output_dir=output.normalize(options.output_dir) if options.output_dir else None,
        backend="torchrun",
        workers=1 if is_alone else most if is_static else least,
        min_workers=1 if is_alone else most if is_static else least,
        max_workers=1 if is_alone else most,
        procs=_process_count(options.nproc_per_node),
        max_restarts=_LOOP_RESTARTS if options.max_restarts is None else options.max_restarts,
        max_gang_restarts=0 if options.max_restarts is None else None,
        liveness_timeout=liveness if options.liveness_timeout is None else options.liveness_timeout,
        step_timeout=options.step_timeout,
        rendezvous=Rendezvous(options.rdzv_id, endpoint, etcd, last_call, join_timeout),
    )
    notes = [f"{flag} has no effect: {why}" for flag, why in idle.items()]
    return Translation(spec, node_rank if is_static else -1, is_host, notes)


def as_a_program(options: argparse.Namespace) -> Program:
    """Within an etjob, whose workers are the nodes. One command starts them all."""
    text = options.nproc_per_node
    per_node = _process_count(text) if text.isdecimal() or text == "cpu" else None
    (least, most), each = options.nnodes, per_node or 0
    is_whole_job = (most == 1 and not options.standalone) or not each
    return Program(
        _command(options, _activated_python()),
        Conventions(tool="torchrun"),
        size=None if is_whole_job else least * each,
        bounds=(0, None) if is_whole_job else (least * each, most * each),
        per_host=per_node,
        max_restarts=options.max_restarts or 0,
        notes=["the nodes are this job's own workers, which need no rendezvous"]
        * bool(options.rdzv_endpoint or options.master_addr),
    )


def _overruled(options: argparse.Namespace, *, is_alone: bool) -> dict[str, str]:
    is_static = options.rdzv_backend == "static" and not options.standalone
    given: dict[str, tuple[object, str]] = {}
    if not is_static or options.rdzv_endpoint:
        why = "the rendezvous chooses the master"
        given["--master-addr"] = options.master_addr, why
        given["--master-port"] = options.master_port, why
    if not is_static:
        given["--node-rank"] = options.node_rank, "the rendezvous hands out the ranks"
    if is_alone:
        why = "a job of one node stays on loopback"
        given["--rdzv-endpoint"] = options.rdzv_endpoint or None, why
        given["--local-addr"] = options.local_addr or None, why
        if not network.is_loopback(options.master_addr or network.LOOPBACK):
            given["--master-addr"] = options.master_addr, why
    if not options.legacy:
        given["--use-env"] = options.use_env or None, "only --legacy passes --local-rank"
    return {flag: why for flag, (value, why) in given.items() if value is not None}


def _endpoint(options: argparse.Namespace) -> Address:
    backend, text = options.rdzv_backend, options.rdzv_endpoint.strip()
    if backend == "static" and not text:
        master = (options.master_addr or network.LOOPBACK).strip("[]")
        text = network.format_address((master, options.master_port or _DEFAULT_PORTS[backend]))
    if text.count(":") > 1 and not text.startswith("["):
        raise UsageError(f"the endpoint {text} needs brackets, as in [fd00::1]:29400")
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{text or 'localhost'}")
        port = _DEFAULT_PORTS[backend] if parts.port is None else parts.port
        if port and (ipv6 := network.parse_ipv6(parts.hostname or "")):
            return ipv6, port
        host = text.partition(":")[0] or parts.hostname or ""
        if port and re.fullmatch(r"[\w.-]+", host, re.ASCII) and host.encode("idna"):
            return host, port
    raise UsageError(f"the endpoint {text!r} is not HOST or HOST:PORT, with a port above 0")


def _seconds(settings: dict[str, str], key: str, default: float) -> float:
    text = settings.pop(key, str(default))
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise UsageError(f"--rdzv-conf {key}={text} is not a number of 0 or more")


def _process_count(text: str) -> int:
    if text.isdecimal():
        if not 1 <= int(text[:9]) <= MAX_PROCS:
            raise UsageError(f"--nproc-per-node must be from 1 to {MAX_PROCS}, not {text}")
        return int(text)
    if text not in ("auto", "cpu", "gpu"):
        raise UsageError(f"--nproc-per-node {text!r} is not a number, auto, cpu or gpu")
    count = 0 if text == "cpu" else len(gpus.visible_gpus())
    if text == "gpu" and not count:
        raise UsageError("--nproc-per-node=gpu, but this machine shows no GPU; give a number")
    return count or min(len(os.sched_getaffinity(0)), MAX_PROCS)


def _activated_python() -> str:
    """An etjob's command may have activated an environment that has a torchrun of its own."""
    folder = Path(shutil.which("torchrun") or sys.executable).parent
    return shutil.which("python", path=folder) or sys.executable


def _command(options: argparse.Namespace, interpreter: str = sys.executable) -> tuple[str, ...]:
    python = os.environ.get("PYTHON_EXEC", interpreter), "-u"
    if options.run_path:
        return (*python, *options.command)
    if options.no_python and options.module:
        raise UsageError("--no-python and --module contradict each other")
    return (*(() if options.no_python else python), *("-m",) * options.module, *options.command)
