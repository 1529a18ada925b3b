"""An ElasticJob's fields, as the options that they stand for."""

from shoal.client.request.options import Options
from shoal.common.units import parse_duration
from shoal.kubernetes.names import Object

_PLAIN = {
    **{name: name for name in ("etjob", "image", "workers", "gpus", "procs", "env", "suspend")},
    "shards": "shards",
    "minWorkers": "min_workers",
    "maxWorkers": "max_workers",
    "autoscale": "autoscale",
    "gpuResource": "gpu_resource",
    "workingDir": "working_dir",
    "outputDir": "output_dir",
    "maxRestarts": "max_restarts",
    "ttlSecondsAfterFinished": "ttl_after_finished",
    "preemptiblePriorityClassName": "preemptible_priority",
    "template": "template",
    "launcherTemplate": "launcher_template",
}
_QUANTITIES = ("cpu", "memory", "storage")
_DURATIONS = {"livenessTimeout": "liveness_timeout", "stepTimeout": "step_timeout"}
RESOURCE_OPTIONS = {
    **_PLAIN,
    **_DURATIONS,
    **{name: name for name in ("command", *_QUANTITIES)},
    "launcherResources": "launcher_resources",
}
"""The option for each field."""


def options_of(metadata: Object, spec: Object) -> Options:
    fields = {option: spec[name] for name, option in _PLAIN.items() if name in spec}
    fields |= {name: str(spec[name]) for name in _QUANTITIES if name in spec}
    fields |= {o: parse_duration(str(spec[name])) for name, o in _DURATIONS.items() if name in spec}
    fields["launcher_resources"] = {k: str(v) for k, v in spec.get("launcherResources", {}).items()}
    for option in ("label", "annotation"):
        fields[option] = tuple(f"{k}={v}" for k, v in metadata.get(f"{option}s", {}).items())
    return Options(command=tuple(spec["command"]), name=metadata["name"], **fields)
