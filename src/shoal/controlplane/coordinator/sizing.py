"""Keeps a job at the size that its user or the autoscaler wants, as far as its backend has room."""

from msgspec.structs import replace

from shoal.backends.base import Backend, Demand
from shoal.common.control.messages import Scale
from shoal.controlplane.coordinator.autoscaling import Autoscaling
from shoal.controlplane.coordinator.lease_holder import LeaseHolder
from shoal.controlplane.coordinator.resizing import Resize
from shoal.controlplane.membership.core import Membership


class Sizing:
    """The size that is wanted stands in the term, so that it outlives this coordinator."""

    def __init__(self, core: Membership, backend: Backend, lease_holder: LeaseHolder) -> None:
        self._core, self._spec = core, core.spec
        self._backend, self._lease_holder = backend, lease_holder
        self.autoscaling = Autoscaling(core, backend, lease_holder)
        self._kept = lease_holder.term.kept

    def begin(self) -> None:
        self._state_the_demand()
        if not self._core.workers and not self._spec.rendezvous:
            self.fit_to_capacity()

    def advance(self, now: float) -> None:
        """Before each of the core's decisions."""
        self._follow_the_kept_size()
        self._autoscale(now)
        self._state_the_demand()

    def on_cancelled(self) -> None:
        self._lease_holder.record(wanted=len(self._core.workers.lasting))

    def on_reinstated(self) -> None:
        wanted = self._lease_holder.term.wanted + 1
        self._lease_holder.record(wanted=min(wanted, self._spec.max_workers))
        self.fit_to_capacity()

    def accept(self, request: Scale) -> Resize:
        """Raises UsageError if the job cannot have that size."""
        core = self._core
        size = request.count + (len(core.workers.lasting) if request.relative else 0)
        if kept := core.gangs.kept:
            kept.changed_to(size)
        self._spec.check_size(size)
        self._backend.check_capacity(size)
        resize = Resize(core, size)
        self.autoscaling.switch_off()
        self._lease_holder.adopt(core.recorded_in(replace(self._lease_holder.term, wanted=size)))
        return resize

    def on_failed_resize(self) -> None:
        core = self._core
        self._lease_holder.record(wanted=core.gangs.kept_size or len(core.workers.lasting))

    def fit_to_capacity(self) -> None:
        core, least = self._core, self._core.gangs.kept_size or self._spec.min_workers
        wanted, capacity = self._lease_holder.term.wanted, self._backend.capacity()
        if core.exit_policy.is_winding_up or wanted < least:  # Workers were cancelled from outside.
            core.exit_policy.suspending |= not core.workers
        elif core.gangs.kept_size:
            core.scale(core.gangs.kept_size)
        elif capacity is not None:
            core.scale(max(min(wanted, capacity), least))
        elif wanted > len(core.workers.lasting):
            core.scale(wanted)

    def _state_the_demand(self) -> None:
        core, term = self._core, self._lease_holder.term
        size = len(core.workers.lasting) if core.workers.has_had_any else term.wanted
        group = core.generations.formed
        micro_batches = group.members[0].status.micro_batches if group else 0
        core.gangs.wanted, kept = term.wanted, core.gangs.kept_size
        is_fixed = bool(kept) or term.is_sized_by_hand
        self._backend.on_demand(Demand(term.wanted, kept or size, micro_batches, is_fixed))

    def _autoscale(self, now: float) -> None:
        if self.autoscaling.advance(now):
            if (wanted := self._lease_holder.term.wanted) < len(self._core.workers.lasting):
                self._core.scale(wanted)
            self._state_the_demand()
            self.fit_to_capacity()

    def _follow_the_kept_size(self) -> None:
        """What the backend offered meanwhile counts once a program has joined."""
        before, kept = self._kept, self._core.gangs.kept
        self._kept = kept
        if kept == before or self._spec.rendezvous:
            return
        if kept and kept.framework and not (before and before.framework):
            self._lease_holder.record(wanted=kept.workers)
        elif kept:
            return
        self._state_the_demand()
        self.fit_to_capacity()
