"""What the commands print."""

import sys
import time
from collections.abc import Sequence

from shoal.job.status import JobStatus
from shoal.units import format_duration, plural

_RECENT_EVENTS = 12


def say(text: str) -> None:
    print(f"shoal: {text}", file=sys.stderr)


def describe_progress(status: JobStatus) -> str:
    if not status.world_size:
        return status.message or "starting"
    parts = [f"step {_step(status)}", plural(status.world_size, "replica")]
    if status.loss is not None:
        parts.append(f"loss {status.loss:.4g}")
    if status.samples_per_second:
        parts.append(f"{_rate(status.samples_per_second)} samples/s")
    return ", ".join(filter(None, [*parts, status.message]))


def job_list(statuses: list[JobStatus], *, wide: bool) -> str:
    rows = [["NAME", "STATUS", "WORKERS", "STEP", "AGE", "NODE", "SAMPLES/S", "OUTPUT"]]
    for status in statuses:
        rows.append(
            [
                status.name,
                status.status,
                str(status.workers),
                _step(status),
                format_duration(time.time() - status.created_at) if status.created_at else "-",
                status.node or "-",
                _rate(status.samples_per_second),
                status.output_dir,
            ]
        )
    rows = [row if wide else row[:6] for row in rows]
    if any(status.namespace for status in statuses):
        namespaces = ["NAMESPACE", *(status.namespace or "-" for status in statuses)]
        rows = [[*row, namespace] for row, namespace in zip(rows, namespaces, strict=True)]
    return _table(rows)


def job_details(status: JobStatus, *, wide: bool) -> str:
    by_size = sorted(status.samples_per_second_by_size.items())
    facts = {
        "STATUS": status.status,
        "MESSAGE": status.message,
        "NAMESPACE": status.namespace,
        "TRAINING DURATION": format_duration((status.ended_at or time.time()) - status.created_at),
        "STEP": _step(status),
        "LOSS": "" if status.loss is None else f"{status.loss:.4g}",
        "REPLICAS": str(status.world_size) if status.status.is_active else "",
        "SAMPLES/S": _rate(status.samples_per_second) if status.status.is_active else "",
        "SAMPLES/S BY SIZE": ", ".join(f"{size}: {_rate(rate)}" for size, rate in by_size),
        "OUTPUT": status.output_dir,
    }
    instances = [["INSTANCE", "STATUS", "NODE", "PID", "NOTE"]]
    instances += [
        [i.name, i.status, i.node or "-", str(i.pid or "-"), i.note] for i in status.instances
    ]
    events = [["TIME", "EVENT"]]
    events += [
        [time.strftime("%b %d %H:%M:%S", time.localtime(event.time)), event.message]
        for event in (status.events if wide else status.events[-_RECENT_EVENTS:])
    ]
    sections = ["\n".join(f"{label}: {value}" for label, value in facts.items() if value)]
    sections += [_table(rows) for rows in (instances, events) if len(rows) > 1]
    return "\n\n".join(filter(None, [*sections, status.traceback.rstrip()]))


def _step(status: JobStatus) -> str:
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)


def _rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    # Plain padding keeps a row on one line for grep and awk, and is quick with a thousand jobs.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    indent = "\n" + " " * (sum(widths[:-1]) + 2 * len(widths[:-1]))
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(line.replace("\n", indent) for line in lines)
