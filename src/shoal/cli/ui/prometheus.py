"""Jobs' statuses as Prometheus gauges."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from shoal.common.job.status import JobStatus, State

_FIELDS = {
    "step": ("step", "Steps that are done."),
    "loss": ("loss", "The loss of the latest step."),
    "workers": ("workers", "Workers that the job has or awaits."),
    "replicas": ("world_size", "Replicas that are training."),
    "samples_per_second": ("samples_per_second", "Throughput over the last ten seconds."),
    "goodput_ratio": ("goodput", "The share of its active time in steps that were kept."),
}
_LABELS = ("name", "namespace")


def exposition(statuses: list[JobStatus]) -> bytes:
    registry = CollectorRegistry()
    states = Gauge(
        "shoal_job_status",
        "1 for the status that the job has, and 0 for the others.",
        (*_LABELS, "status"),
        registry=registry,
    )
    gauges = {
        field: Gauge(f"shoal_job_{name}", meaning, _LABELS, registry=registry)
        for name, (field, meaning) in _FIELDS.items()
    }
    for status in statuses:
        for state in State:
            states.labels(status.name, status.namespace, state).set(state is status.status)
        for field, gauge in gauges.items():
            is_over = field in ("workers", "world_size") and not status.status.is_active
            if (value := 0 if is_over else getattr(status, field)) is not None:
                gauge.labels(status.name, status.namespace).set(value)
    return generate_latest(registry)
