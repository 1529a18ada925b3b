"""Shows the autoscaler what its job is doing, and keeps what it has found in the term."""

from msgspec.structs import replace

from shoal.backends.base import Backend
from shoal.common.control.messages import Mode
from shoal.common.job.term import SizeSearch
from shoal.common.units import plural
from shoal.controlplane.autoscaling.policy import Autoscaler, View
from shoal.controlplane.autoscaling.sizes import Sizes
from shoal.controlplane.coordinator.lease_holder import LeaseHolder
from shoal.controlplane.membership.core import Membership
from shoal.controlplane.membership.roster import count_workers
from shoal.controlplane.membership.timer import Timer

_ASK_AGAIN_AFTER = 300.0
"""For workers that left, and that nothing else replaces."""
_EXPECT_STEPS_WITHIN = 60.0


class Autoscaling:
    def __init__(self, core: Membership, backend: Backend, lease_holder: LeaseHolder) -> None:
        self._core, self._backend, self._lease_holder = core, backend, lease_holder
        self._autoscaler: Autoscaler | None = None
        self._sizes = Sizes(0, 0, 0)
        self._shortage, self._unmeasured = Timer(), Timer()
        self._expects_steps = True
        core.event_log.throughput.gives_advice = not self.is_on

    @property
    def is_on(self) -> bool:
        return self._core.spec.autoscale and not self._lease_holder.term.is_sized_by_hand

    def describe(self) -> str:
        search = self._lease_holder.term.search
        if not self.is_on:
            return "off until the job is resumed" if self._core.spec.autoscale else ""
        return f"trying {plural(search.trial, 'worker')}" if search and search.trial else "on"

    def switch_off(self) -> None:
        if self.is_on:
            self._lease_holder.record(is_sized_by_hand=True)
            self._say("off until the job is resumed, since its size was set by hand")

    def advance(self, now: float) -> bool:
        """Returns whether the job is to be brought to the term's `wanted`."""
        core, term = self._core, self._lease_holder.term
        if not self.is_on or core.exit_policy.is_winding_up or not (view := self._view(now)):
            return False
        if term.wanted < core.spec.min_workers:  # Workers were cancelled from outside.
            return False
        autoscaler, search = self._autoscaler, term.search
        if search is None or search.wanted != term.wanted:
            autoscaler, search = None, SizeSearch(term.wanted)
        autoscaler = self._autoscaler = autoscaler or Autoscaler(search, now)
        for event in autoscaler.observe(view, now):
            self._say(event)
        wanted = autoscaler.search.wanted
        self._lease_holder.adopt(replace(term, search=autoscaler.search, wanted=wanted))
        is_overdue = self._shortage.has_lasted(_ASK_AGAIN_AFTER, now)
        if is_overdue or len(core.workers.lasting) >= wanted:
            self._shortage.reset()
        return is_overdue or wanted != term.wanted

    def _view(self, now: float) -> View | None:
        core, spec, group = self._core, self._core.spec, self._core.generations.formed
        if not (group and group.members[0].status.micro_batches):
            is_running = any(replica.is_running for replica in core.workers.replicas)
            is_late = is_running and self._unmeasured.has_lasted(_EXPECT_STEPS_WITHIN, now)
            if is_late and self._expects_steps:
                self._expects_steps = False
                self._say("waiting for a step of Shoal's loop or an adapter, to measure the speed")
            return None
        self._expects_steps = False
        status, report = group.members[0].status, group.members[0].progress
        is_training = group is core.generations.current and group.mode is Mode.TRAIN
        # A group's first step holds the pause and the newcomers' warming up.
        if not is_training or report.step <= status.step:
            return None
        most = min(spec.max_workers, self._backend.largest_size())
        sizes = Sizes(spec.min_workers, most, status.micro_batches, spec.procs_per_worker)
        self._sizes = self._sizes if sizes == self._sizes else sizes  # It caches its list.
        workers = count_workers(list(group.members))
        return View(self._sizes, workers, group.number, report, len(core.workers.staying) > workers)

    def _say(self, event: str) -> None:
        self._core.event_log.say(f"autoscale: {event}")
