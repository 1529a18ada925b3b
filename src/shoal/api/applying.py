"""Carrying out what a file asks for."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import asdict, replace

from shoal.api import directory, submitting
from shoal.api.directory import Scope
from shoal.api.submitting import resolve
from shoal.client import submission
from shoal.client.request.options import HOST_OPTIONS, Options
from shoal.client.request.placement import choose_place
from shoal.common.documents.document import Document
from shoal.common.documents.writing import to_yaml
from shoal.common.job.settings import read_settings
from shoal.common.job.spec import JobSpec
from shoal.common.units import plural
from shoal.errors import UsageError
from shoal.kubernetes.client.known_clusters import Cluster
from shoal.kubernetes.manifests import job_file, reading
from shoal.kubernetes.manifests.actions import Create, Resize, Submit
from shoal.kubernetes.names import MPI_JOB, SECRET, Object


@dataclass(frozen=True)
class Step:
    describe: Callable[[], str]
    take: Callable[[], str]
    """Returns what was done."""


def plan(path: str, flags: Options, warn: Callable[[str], None]) -> list[Step]:
    """`flags` are those of the command line, which outrank the file."""
    chosen, default, steps = choose_place(flags, None), read_settings().on, []
    on, manifests = chosen or default, reading.read(path, chosen, default)
    has_a_cluster = on == "kubernetes" or any(map(_is_for_a_cluster, manifests))
    context, seen = flags.context or _context_of(manifests), set[tuple[object, ...]]()
    given = {
        name: value for name, value in asdict(flags).items() if value != getattr(Options(), name)
    }
    if given.keys() & HOST_OPTIONS:  # One list of hosts replaces another, in whichever form.
        given = dict.fromkeys(HOST_OPTIONS) | given
    for manifest in manifests:
        document, action, namespace = manifest.document, manifest.action, flags.namespace
        if namespace and manifest.namespace not in (None, namespace):
            text = f"the namespace is {manifest.namespace}, and --namespace says {namespace}"
            raise document.error(("metadata", "namespace"), text)
        namespace = (namespace or manifest.namespace) if has_a_cluster or not on else None
        scope = Scope(on, context, namespace)
        _check_is_new(manifest, namespace, seen)
        if isinstance(action, Resize):
            steps.append(Step(partial(_as_a_command, action), partial(_resize, action, scope)))
        elif isinstance(action, Submit):
            options = replace(action.options, **given)
            if options.on == "kubernetes":
                options = replace(options, context=context, namespace=namespace)
            try:
                spec, notes = resolve(options)
            except UsageError as error:
                raise _in_the_files_terms(document, str(error), given) from error
            document.warnings += [*notes, *submission.notes(spec)]
            steps.append(Step(partial(submitting.describe, spec), partial(_submit, spec)))
        elif has_a_cluster:
            (cluster,) = scope._replace(on="kubernetes").clusters()
            steps.append(
                Step(partial(_as_yaml, action.body), partial(_create, action.body, cluster))
            )
        else:
            document.warnings.append(
                document.at((), f"the {action.body['kind']} is for Kubernetes, and is skipped")
            )
        for warning in document.warnings:
            warn(warning)
    return steps


def _context_of(manifests: list[reading.Manifest]) -> str | None:
    """A job's holds for the whole file, so that its Secrets and the like go where it does."""
    context = None
    for manifest in manifests:
        if isinstance(manifest.action, Submit) and (own := manifest.action.options.context):
            if context not in (None, own):
                text = f"an earlier job names the context {context}; use a file for each cluster"
                raise manifest.document.error(("spec", "context"), text)
            context = own
    return context


def _check_is_new(
    manifest: reading.Manifest, namespace: str | None, seen: set[tuple[object, ...]]
) -> None:
    action = manifest.action
    if isinstance(action, Resize):
        return
    if isinstance(action, Submit):
        kind, name = "job", action.options.name
        place = (namespace,) if action.options.on == "kubernetes" else ()
    else:
        kind = "job" if action.body["kind"] == MPI_JOB.name else action.body["kind"]
        name, place = action.body["metadata"].get("name"), (namespace,)
    if name and (kind, name, *place) in seen:
        text = f"the {kind} {name} is in this file twice; rename or remove one"
        raise manifest.document.error(("metadata", "name"), text)
    seen.add((kind, name, *place))


def _in_the_files_terms(document: Document, complaint: str, given: Iterable[str]) -> UsageError:
    """With fields in place of the flags that were not `given`, at the line of the first."""
    flags = {
        "--from" if option == "start_from" else f"--{option.replace('_', '-')}": name
        for option, name in job_file.FIELDS.items()
        if option not in ("on", *given)
    }
    named = [flags[flag] for flag in re.findall(r"--[a-z-]+", complaint) if flag in flags]
    text = re.sub(r"--[a-z-]+", lambda flag: flags.get(flag[0], flag[0]), complaint)
    return document.error(("spec", *named[:1]), text)


def _is_for_a_cluster(manifest: reading.Manifest) -> bool:
    action = manifest.action
    if isinstance(action, Create):
        return bool(action.body["kind"] == MPI_JOB.name)
    return isinstance(action, Submit) and action.options.on == "kubernetes"


def _submit(spec: JobSpec) -> str:
    submitting.submit(spec, may_update=True)
    return f"Job {spec.name} has been submitted."


def _as_yaml(body: Object) -> str:
    """A Secret's values give way to a word that is not base64, so no cluster stores it."""
    if body["kind"] == SECRET.name:
        keys = [key for field in ("data", "stringData") for key in body.get(field) or ()]
        metadata = {k: v for k, v in body["metadata"].items() if k != "annotations"}
        body = {k: v for k, v in body.items() if k != "stringData"} | {"metadata": metadata}
        body["data"] = dict.fromkeys(keys, "<hidden>")
    return to_yaml(body)


def _create(body: Object, cluster: Cluster) -> str:
    from shoal.kubernetes.client import jobs as cluster_jobs  # It needs an extra.

    return f"{body['kind']} {cluster_jobs.apply(body, cluster)} has been applied."


def _as_a_command(resize: Resize) -> str:
    verb = "scaleout" if resize.change > 0 else "scalein"
    return f"# shoal {verb} --name {resize.job} --count {abs(resize.change)}\n"


def _resize(resize: Resize, scope: Scope) -> str:
    job = directory.find(resize.job, scope)
    workers = [instance.name for instance in job.status().instances if instance.role == "worker"]
    if resize.leavers and set(resize.leavers) != set(last := workers[resize.change :]):
        raise UsageError(f"podNames must be the workers that came last: {', '.join(last)}")
    if not job.scale(resize.change, relative=True, timeout=resize.timeout):
        return f"Job {job.name} is being resized."
    return f"Job {job.name} now has {plural(job.stored_status().workers, 'worker')}."
