"""Refusing an edit to an ElasticJob that only some of its processes would get."""

from shoal.errors import UsageError
from shoal.kubernetes import work
from shoal.kubernetes.elastic_job import ResourceStatus
from shoal.kubernetes.elastic_options import options_of
from shoal.kubernetes.names import Object

_READ_AT_THE_START = {
    "workingDir": "working_dir",
    "maxRestarts": "max_restarts",
    "livenessTimeout": "liveness_timeout",
    "stepTimeout": "step_timeout",
}


def check(old: Object, new: Object, had: dict[str, str], has: dict[str, str]) -> None:
    """`had` and `has` are the job's variables, wherever they are kept."""
    name, status = old["metadata"]["name"], ResourceStatus.of(old).job
    before, after = (options_of(job["metadata"], job["spec"]) for job in (old, new))
    variables = had.keys() | has.keys()
    edited = [f"env {key}" for key in sorted(variables) if had.get(key) != has.get(key)]
    edited += [f for f, o in _READ_AT_THE_START.items() if getattr(before, o) != getattr(after, o)]
    edited += work.differences(before.template, after.template, variables)
    if before.etjob:  # Its command runs in the launcher pod, which outlasts a suspension.
        edited += work.differences(before.launcher_template, after.launcher_template, variables)
        cure = "delete the job, and apply the file again"
    elif status and status.status.is_active:
        cure = f"`shoal suspend {name}`, apply the file, and resume it"
    else:
        return
    if edited:
        raise UsageError(
            f"the change to {', '.join(dict.fromkeys(edited))} would not reach the pods that job "
            f"{name} has; {cure}"
        )
