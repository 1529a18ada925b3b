"""horovodrun's command line, read as horovodrun reads it."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.common.job import hosts
from shoal.common.job.spec import MAX_WORKERS, Conventions, Host
from shoal.common.units import parse_duration
from shoal.compat.arguments import Parser, command_in, explained, whole_number
from shoal.compat.program import Program
from shoal.errors import UsageError

_DESCRIPTION = """Stands in for horovodrun. A discovery script or --min-np makes the job elastic.

Flags may be abbreviated. Those that tune Horovod's own engine are accepted, and have no effect.

Example: shoal horovodrun -np 8 -H node1:4,node2:4 python train.py"""

_WELL_KNOWN_SCRIPTS = tuple(
    f"{folder}/discover_hosts.sh" for folder in ("/etc/edl", "/etc/mpi", "/usr/local/bin")
)
_ELASTIC_TIMEOUT = "600"
_IDLE_SWITCHES = (
    *("mpi", "jsrun", "tcp", "disable-cache", "verbose"),
    *(
        f"{no}{name}"
        for no in ("", "no-")
        for name in (
            *("autotune", "hierarchical-allreduce", "hierarchical-allgather", "torus-allreduce"),
            *("timeline-mark-cycles", "mpi-threads-disable", "log-hide-timestamp"),
        )
    ),
    *("log-with-timestamp", "log-without-timestamp"),
)
_IDLE_VALUES = (
    *("fusion-threshold-mb", "cycle-time-ms", "cache-capacity", "timeline-filename", "mpi-args"),
    *("binding-args", "num-nccl-streams", "thread-affinity", "gloo-timeout-seconds", "log-level"),
    *("autotune-log-file", "autotune-warmup-samples", "autotune-steps-per-sample"),
    *("autotune-bayes-opt-max-samples", "autotune-gaussian-process-noise", "config-file"),
)


def read(arguments: Sequence[str], *, in_a_job: bool) -> Program | str:
    """Text is the answer to a question, such as --version."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.version or options.check_build:
        return _describe_the_build(options.check_build)
    command, notes = command_in(options.command, parser), _notes(options)
    size, script = options.num_proc or None, options.host_discovery_script
    is_elastic = script is not None or options.min_np is not None
    listed: tuple[Host, ...] = ()
    if not in_a_job:
        listed, script = _read_hosts(options)
        if size is None:
            raise UsageError("-np must give the number of processes; Shoal does not ask LSF for it")
    elif options.hosts or options.hostfile or script not in (None, *_WELL_KNOWN_SCRIPTS):
        notes.append("the hosts are this job's own workers, and not those that the command names")
    least, most = options.min_np or size or 0, options.max_np or None
    if size and size < least:
        raise UsageError(f"-np {size} is below --min-np {least}")
    if most and (size or least) > most:
        raise UsageError(
            f"{'-np' if size else '--min-np'} {size or least} is above --max-np {most}"
        )
    if (cool_down := options.blacklist_cooldown_range) and cool_down[0] > cool_down[1]:
        raise UsageError("--blacklist-cooldown-range takes the shorter time first")
    ssh = {"-p": options.ssh_port, "-i": options.ssh_identity_file}
    conventions = Conventions(
        tool="horovodrun",
        line_prefix="time and rank" if options.prefix_output_with_timestamp else "rank",
        wait_limit=options.elastic_timeout if is_elastic else None,
        cool_down=tuple(cool_down) if cool_down else None,
        ssh_options=tuple(f"{flag}{value}" for flag, value in ssh.items() if value),
        slots_per_host=options.slots_per_host or 0,
    )
    return Program(
        command,
        conventions,
        size,
        (least, most) if is_elastic else None,
        hosts=listed,
        discovery_script=None if in_a_job else script,
        max_restarts=options.reset_limit,
        env=_variables(options, is_elastic=is_elastic),
        output_folder=options.output_filename,
        notes=notes,
    )


def _parser() -> Parser:
    parser = Parser("horovodrun", "COMMAND...", _DESCRIPTION)
    add = parser.add_argument
    count: dict[str, Any] = {"type": whole_number(0, MAX_WORKERS), "metavar": "N"}
    seconds: dict[str, Any] = {"type": explained(parse_duration), "metavar": "SECONDS"}

    add("-np", "--num-proc", help="processes; for an elastic job, those needed to start", **count)
    where = parser.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", metavar="HOST:SLOTS,...", help="by default, this machine")
    where("-hostfile", "--hostfile", metavar="FILE", help="with lines of HOST slots=N")
    where("--host-discovery-script", metavar="SCRIPT", help="prints HOST:SLOTS; run every second")
    add("--slots-per-host", help="for hosts that come without slots", **count)
    add("--min-np", "--min-num-proc", help="with fewer, the job waits; by default -np", **count)
    add("--max-np", "--max-num-proc", help="by default, no limit", **count)
    limit = os.environ.get("HOROVOD_ELASTIC_TIMEOUT", _ELASTIC_TIMEOUT)
    add("--elastic-timeout", help="how long it may wait for them", default=limit, **seconds)
    add("--reset-limit", help="changes of workers before the job fails", **count)
    add(
        "--blacklist-cooldown-range",
        help="first and longest wait after a failure",
        nargs=2,
        **seconds,
    )
    add("--start-timeout", help="for all ranks to call hvd.init(); by default 300", **seconds)
    add("--stall-check-warning-time-seconds", help="a collective waits, until a warning", **seconds)
    add("--stall-check-shutdown-time-seconds", help="and until it fails; 0 for never", **seconds)
    add("--stall-check", action=argparse.BooleanOptionalAction, help="both of these, or neither")
    add("-p", "--ssh-port", help="on all hosts", type=whole_number(1, 65535), metavar="PORT")
    add("-i", "--ssh-identity-file", help="for ssh", metavar="FILE")
    add(
        "--network-interfaces",
        "--network-interface",
        help="to train over",
        action="append",
        metavar="NAME",
    )
    add("--output-filename", help="gets rank.<N>/stdout and stderr", metavar="DIR")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="on each line",
    )
    add("--gloo", action="store_true", help="always so")
    add("-v", "--version", action="store_true", help="of Horovod's API")
    add("-cb", "--check-build", action="store_true", help="list what is available")
    for name in _IDLE_SWITCHES:
        add(f"--{name}", action="store_const", const=True, help=argparse.SUPPRESS)
    for name in _IDLE_VALUES:
        add(f"--{name}", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _notes(options: argparse.Namespace) -> list[str]:
    names = (*_IDLE_SWITCHES, *_IDLE_VALUES)
    idle = [f"--{name}" for name in names if getattr(options, name.replace("-", "_")) is not None]
    note = f"{', '.join(idle)}: no effect here, where Horovod's own engine does not run"
    return [note] if idle else []


def _read_hosts(options: argparse.Namespace) -> tuple[tuple[Host, ...], str | None]:
    slots, script = options.slots_per_host or 1, options.host_discovery_script
    if options.hosts is not None:
        return hosts.parse_list(options.hosts, slots, "-H"), None
    if options.hostfile is not None:
        return hosts.read_hostfile(Path(options.hostfile), slots), None
    return (), script and hosts.locate_script(script)


def _variables(options: argparse.Namespace, *, is_elastic: bool) -> dict[str, str]:
    interfaces = ",".join(options.network_interfaces or ()).replace(" ", "") or None
    values = {
        "HOROVOD_ELASTIC": 1 if is_elastic else None,
        "HOROVOD_START_TIMEOUT": options.start_timeout,
        "HOROVOD_RESET_LIMIT": options.reset_limit,
        "HOROVOD_STALL_CHECK_DISABLE": 1 if options.stall_check is False else None,
        "HOROVOD_STALL_CHECK_TIME_SECONDS": options.stall_check_warning_time_seconds,
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": options.stall_check_shutdown_time_seconds,
        "GLOO_SOCKET_IFNAME": interfaces,
        "NCCL_SOCKET_IFNAME": interfaces,
    }
    return {name: str(value) for name, value in values.items() if value is not None}


def _describe_the_build(in_full: bool) -> str:
    from importlib.util import find_spec

    from shoal.horovod import __version__

    if not in_full:
        return __version__
    sections: dict[str, dict[str, object]] = {
        "Frameworks": {"TensorFlow": find_spec("tensorflow"), "PyTorch": True, "MXNet": False},
        "Controllers": {"MPI": False, "Gloo": True},
        "Tensor Operations": {
            "NCCL": find_spec("nvidia"),
            "DDL": False,
            "CCL": False,
            "MPI": False,
            "Gloo": True,
        },
    }
    lines = [f"Horovod v{__version__}, as Shoal provides it:"]
    for title, entries in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if is_there else ' '}] {name}" for name, is_there in entries.items()]
    return "\n".join(lines)
