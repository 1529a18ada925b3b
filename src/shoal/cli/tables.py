"""What the commands print."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shoal.client.progress import format_step
from shoal.common.job.status import JobStatus
from shoal.common.units import format_duration, format_rate

if TYPE_CHECKING:
    from shoal.client.checkpoints import CheckpointInfo
    from shoal.client.pool import Pool

_RECENT_EVENTS = 12
_PHASES = ("load", "compute", "exchange", "wait", "update", "other")


def job_list(statuses: list[JobStatus], *, wide: bool) -> str:
    rows = [["NAME", "STATUS", "WORKERS", "STEP", "AGE", "NODE", "SAMPLES/S", "OUTPUT"]]
    for status in statuses:
        rows.append(
            [
                status.name,
                status.status,
                str(status.workers),
                format_step(status),
                format_duration(time.time() - status.created_at) if status.created_at else "-",
                status.node or "-",
                format_rate(status.samples_per_second),
                status.output_dir,
            ]
        )
    rows = [row if wide else row[:6] for row in rows]
    if any(status.namespace for status in statuses):
        namespaces = ["NAMESPACE", *(status.namespace or "-" for status in statuses)]
        rows = [[*row, namespace] for row, namespace in zip(rows, namespaces, strict=True)]
    if any(map(_note, statuses)):
        notes = ["NOTE", *map(_note, statuses)]
        rows = [[*row, note] for row, note in zip(rows, notes, strict=True)]
    return table(rows)


def job_details(status: JobStatus, *, wide: bool) -> str:
    by_size = sorted(status.samples_per_second_by_size.items())
    facts = {
        "STATUS": status.status,
        "MESSAGE": status.message,
        "NAMESPACE": status.namespace,
        "TRAINING DURATION": format_duration((status.ended_at or time.time()) - status.created_at),
        "STEP": format_step(status),
        "GLOBAL BATCH": status.global_batch,
        "LOSS": "" if status.loss is None else f"{status.loss:.4g}",
        "WARNING": _non_finite(status),
        "EVICTED": "; ".join(status.evictions),
        "AUTOSCALE": status.autoscale if status.status.is_active else "",
        "REPLICAS": status.replicas if status.status.is_active else "",
        "SAMPLES/S": format_rate(status.samples_per_second) if status.status.is_active else "",
        "GOODPUT": "" if status.goodput is None else f"{status.goodput:.0%}",
        "SAMPLES/S BY SIZE": ", ".join(f"{size}: {format_rate(rate)}" for size, rate in by_size),
        "OUTPUT": status.output_dir,
    }
    instances = [["INSTANCE", "STATUS", "NODE", "PID", "NOTE"]]
    instances += [
        [i.name, i.status, i.node or "-", str(i.pid or "-"), i.note] for i in status.instances
    ]
    times = [["MS PER STEP", *(phase.upper() for phase in _PHASES), "MICRO-BATCHES"]]
    times += [
        [t.replica, *(f"{1000 * getattr(t, p):.1f}" for p in _PHASES), f"{t.micro_batches:.1f}"]
        for t in (status.step_times if wide else ())
    ]
    events = [["TIME", "EVENT"]]
    events += [
        [time.strftime("%b %d %H:%M:%S", time.localtime(event.time)), event.message]
        for event in (status.events if wide else status.events[-_RECENT_EVENTS:])
    ]
    sections = ["\n".join(f"{label}: {value}" for label, value in facts.items() if value)]
    sections += [table(rows) for rows in (instances, times, events) if len(rows) > 1]
    return "\n\n".join(filter(None, [*sections, status.traceback.rstrip()]))


def _note(status: JobStatus) -> str:
    return status.checkpoint_trouble or ("it has evicted a worker" if status.evictions else "")


def _non_finite(status: JobStatus) -> str:
    step = status.non_finite_step
    return "" if step is None else f"the loss was first NaN or infinite at step {step}"


def checkpoints(found: "list[CheckpointInfo]") -> str:
    rows = [["STEP", "NAME", "BYTES", "STATUS", "PATH"]]
    for each in found:
        size, status = f"{each.bytes:,}", "SET-ASIDE" if each.set_aside else "CURRENT"
        rows.append([str(each.step), each.name or "-", size, status, each.path])
    return table(rows)


def pool(state: "Pool") -> str:
    rows = [["JOB", "PRIORITY", "WORKERS", "SHARE", "SLOTS"]]
    for job in state.jobs:
        size = f"{job.least} to {job.most}" if job.is_dynamic else str(job.least)
        rows.append([job.job, str(job.priority), size, str(job.share), _slots(job.slots)])
    return table([*rows, ["(free)", "", "", "", _slots(state.free)]])


def _slots(slots: list[str]) -> str:
    by_host: dict[str, list[str]] = {}
    for host, _, name in (slot.rpartition(":") for slot in slots):
        by_host.setdefault(host, []).append(name)
    return " ".join(f"{host}:{','.join(names)}" for host, names in by_host.items()) or "-"


def table(rows: Sequence[Sequence[str]]) -> str:
    # Plain padding keeps a row on one line for grep and awk, and is quick with a thousand jobs.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    indent = "\n" + " " * (sum(widths[:-1]) + 2 * len(widths[:-1]))
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(line.replace("\n", indent) for line in lines)
