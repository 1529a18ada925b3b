"""Workers as pods.

The coordinator only keeps their record. Its launcher pod publishes that in the ElasticJob, the
operator makes the pods, and what becomes of them comes back the same way, in a file.
"""

import contextlib
from typing import Any

from msgspec.structs import replace

from shoal.backends.base import Backend, Ended, News, Recalled, Refill
from shoal.common.job.spec import JobSpec
from shoal.common.job.term import WorkerRecord
from shoal.errors import ShoalError
from shoal.kubernetes.pods import REPORTS_FILE, PodReport


class PodBackend(Backend):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reports: dict[int, PodReport] = {}
        self._known = set(self._workers)
        self._news.append(Refill())

    @classmethod
    def notes(cls, spec: JobSpec) -> list[str]:
        is_queued = spec.pods and "kueue.x-k8s.io/queue-name" in spec.pods.labels
        return ["Kueue admits this job's pods one by one, and not as a gang"] if is_queued else []

    @property
    def is_busy(self) -> bool:
        return bool(self._news)

    def start(self, index: int, attempt: int) -> None:
        pod, is_extra = self._spec.worker_name(index), self._has_its_minimum()
        self._known.add(attempt)
        self._workers[attempt] = WorkerRecord(
            index, attempt, allocation=pod, is_preemptible=is_extra
        )

    def on_hang_up(self, attempt: int) -> None:
        self._workers.pop(attempt, None)

    def on_signal(self, attempt: int) -> None:
        """Whoever deletes a pod expects another, as from any controller."""
        if attempt not in self._departing:
            self._departing.add(attempt)
            self._news.append(Refill())

    def poll(self) -> list[News]:
        with contextlib.suppress(ShoalError):
            before, reports = self._reports, self._folder.read(REPORTS_FILE, list[PodReport])
            self._reports = {report.attempt: report for report in reports}
            for report in reports:
                if report.attempt in self._known and report != (
                    earlier := before.get(report.attempt)
                ):
                    self._take_in(report, is_news=not earlier or earlier.reason != report.reason)
        return super().poll()

    def remark(self, worker: WorkerRecord) -> str:
        if report := self._reports.get(worker.attempt):
            return report.reason
        return "" if worker.process else "the operator has yet to make its pod"

    def _take_in(self, report: PodReport, *, is_news: bool) -> None:
        worker = self._workers.get(report.attempt)
        if worker and report.node:
            worker = self._workers[worker.attempt] = replace(worker, node=report.node)
        if worker and report.state == "ended" and worker.attempt not in self._departing:
            self._news.append(Ended(worker, f"ended ({report.reason or 'its pod is gone'})"))
            return
        if report.state in ("leaving", "ended") and report.reason and is_news:
            self._news.append(f"pod {report.name}: {report.reason}")
        if worker and report.state == "leaving":  # It may have been too young to hear the signal.
            self._news.append(Recalled(worker, "left, as its pod was deleted"))
            self.on_signal(worker.attempt)
        elif worker and report.state == "ended":
            self._news.append(Ended(worker))
