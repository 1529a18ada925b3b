"""Following a job from a notebook's cell, or a script."""

import contextlib
import html
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from shoal.client.handle import Handle, Lines
from shoal.client.progress import describe_progress, say
from shoal.common.job import log
from shoal.common.job.status import JobStatus
from shoal.errors import ShoalError

_REFRESH = 0.25
_PLAIN_EVERY = 10.0
_MOST_POINTS = 400


def watch(
    job: Handle, on_tick: Callable[[], None] = lambda: None, lines: Lines | None = None
) -> JobStatus:
    job.outlast_outages()
    lines, display = lines or job.log(), _display(job.name)

    warned: set[str] = set()

    def follow() -> JobStatus:
        while True:
            status = job.status()
            for line in lines.read():
                _relay(line, warned, has_a_panel=isinstance(display, _Panel))
            on_tick()
            display.show(status)
            if not status.status.is_active:
                return job.wait()
            time.sleep(max(_REFRESH, job.poll_interval))

    try:
        return follow()
    except KeyboardInterrupt:
        say("stopping with a checkpoint; interrupt again to stop at once")
        try:
            with contextlib.suppress(ShoalError):  # It has just ended by itself.
                job.request_suspension()
            follow()
        except KeyboardInterrupt:
            job.abort("it was interrupted")
        raise


def _relay(line: log.Line, warned: set[str], *, has_a_panel: bool) -> None:
    """The job's events are the launcher's lines. A panel shows the latest itself."""
    if line.stream == "out":
        print(line.text, flush=True)
    elif line.instance == log.LAUNCHER and (not has_a_panel or line.text.startswith("warning")):
        say(line.text)
    elif re.search(r":\d+: \w*Warning: ", line.text) and line.text not in warned:
        warned.add(line.text)  # Each replica gives it.
        print(line.text, file=sys.stderr, flush=True)


class _Text:
    def __init__(self) -> None:
        self._shown_at, self._shown = time.monotonic(), ""

    def show(self, status: JobStatus) -> None:
        text = describe_progress(status)
        is_due = time.monotonic() - self._shown_at > _PLAIN_EVERY and text != self._shown
        if status.status.is_active and (is_due or (status.loss is not None and not self._shown)):
            self._shown_at, self._shown = time.monotonic(), text
            say(text)


class _Panel:
    """A bar, the loss so far, and the latest event. It takes its colours from the page."""

    def __init__(self, job: str, display: Callable[..., Any]) -> None:
        self._job, self._losses, self._shown = job, dict[int, float](), ""
        self._handle = display({"text/plain": f"job {job}"}, raw=True, display_id=True)

    def show(self, status: JobStatus) -> None:
        if status.loss is not None:
            self._losses[status.step] = status.loss
        if len(self._losses) > _MOST_POINTS:
            self._losses = dict(list(self._losses.items())[::2])
        text = describe_progress(status)
        if not status.status.is_active:
            loss = "" if status.loss is None else f"; last step's loss {status.loss:.4g}"
            text = status.describe_end().removeprefix(f"job {self._job} ").partition("\n")[0] + loss
        event = status.events[-1].message if status.events and status.status.is_active else ""
        done = f'value="{status.step}" max="{status.total_steps}"' if status.total_steps else ""
        page = (
            f'<div><progress {done} style="width:12em;vertical-align:middle"></progress> '
            f"<b>{html.escape(self._job)}</b> {html.escape(text)}{self._curve(status)}"
            f'<div style="opacity:.7">{html.escape(event)}</div></div>'
        )
        if page != self._shown:
            self._shown = page
            self._handle.update({"text/html": page, "text/plain": f"{self._job}: {text}"}, raw=True)

    def _curve(self, status: JobStatus) -> str:
        if len(self._losses) < 2:
            return ""
        low, high = min(self._losses.values()), max(self._losses.values())
        end = status.total_steps or max(self._losses) or 1
        points = " ".join(
            f"{2 + 396 * step / end:.1f},{2 + 56 * (high - loss) / (high - low or 1):.1f}"
            for step, loss in sorted(self._losses.items())
        )
        return (
            '<svg width="400" height="60" role="img" aria-label="loss" style="display:block">'
            f'<polyline points="{points}" fill="none" stroke="#2a7ab9" stroke-width="1.5"/></svg>'
        )


def _display(job: str) -> _Text | _Panel:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _Panel(job, sys.modules["IPython.display"].display)
    return _Text()
