"""The one path from options to a running job, on this host's side or on a cluster."""

from shoal.client import submission
from shoal.client.handle import Handle
from shoal.client.request.options import Options
from shoal.client.request.resolve import to_spec
from shoal.common.job.settings import read_settings
from shoal.common.job.spec import JobSpec
from shoal.kubernetes import bundle, elastic_job, pod_options


def resolve(options: Options, *, in_foreground: bool = False) -> tuple[JobSpec, list[str]]:
    """Also returns a note on each thing that the user may not expect."""
    spec = to_spec(options, in_foreground=in_foreground)
    if spec.backend == "kubernetes":
        return pod_options.on_a_cluster(spec, options, read_settings())
    is_used = {"--priority": str(spec.priority) == options.priority, "--data-dir": spec.container}
    ignored = [flag for flag in pod_options.flags_given(options) if not is_used.get(flag)]
    notes = [f"{', '.join(ignored)}: ignored on {spec.backend}"] if ignored else []
    if "--priority" in ignored and spec.backend in ("local", "ssh"):
        notes.append(f"the pool's priorities are whole numbers, and {options.priority!r} is none")
    return spec, notes


def submit(spec: JobSpec, payload: bytes = b"", *, may_update: bool = False) -> Handle:
    """With `may_update`, an ElasticJob of that name takes the new spec, as far as it can."""
    if spec.pods is None:
        return submission.submit_here(spec, payload)
    from shoal.kubernetes.client import jobs as cluster_jobs  # It needs an extra.

    return cluster_jobs.submit(spec, payload, may_update=may_update)


def describe(spec: JobSpec) -> str:
    """What submitting the job would ask of a scheduler."""
    from shoal.common.documents.writing import to_yaml  # YAML is slow to import.

    if spec.pods:
        parts = bundle.part_names(spec.name, bundle.pack(spec.pods.files))
        return to_yaml(elastic_job.to_resource(spec, parts))
    return submission.describe(spec)
