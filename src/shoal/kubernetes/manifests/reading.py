"""From a file to the actions that it asks for. All of it is checked before any is taken."""

import difflib
import secrets
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from shoal.client.request.options import OPTIONS_OF_PLACE, Options
from shoal.client.request.placement import choose_place
from shoal.common.documents.document import Document
from shoal.common.documents.reading import read_nodes
from shoal.common.documents.schema import (
    ANYTHING,
    TEXT,
    WHOLE,
    Schema,
    number,
    record,
    several,
    table,
)
from shoal.common.job.spec import check_name
from shoal.errors import UsageError
from shoal.kubernetes import names, syntax
from shoal.kubernetes.manifests import containers, foreign_jobs, job_file, mpi_job
from shoal.kubernetes.manifests.actions import Action, Create, Resize, Submit
from shoal.kubernetes.names import Object, dig

_ET = "kai.alibabacloud.com/v1alpha1"
_SCALING = {
    "selector": record("name", name=TEXT),
    "timeout": WHOLE,
    "backoffLimit": WHOLE,
    "script": TEXT,
    "env": several(ANYTHING),
}
_SPECS: dict[str, dict[str, Schema]] = {
    "ElasticJob": {names.ELASTIC_JOB.api_version: job_file.SPEC},
    "MPIJob": mpi_job.VERSIONS,
    "PyTorchJob": {"kubeflow.org/v1": foreign_jobs.PYTORCH_JOB},
    "TrainingJob": {_ET: foreign_jobs.TRAINING_JOB},
    "ScaleOut": {
        _ET: record("selector", "toAdd", toAdd=record("count", count=number(1)), **_SCALING)
    },
    "ScaleIn": {
        _ET: record(
            "selector",
            "toDelete",
            toDelete=record(count=number(1), podNames=several(TEXT)),
            **_SCALING,
        )
    },
}
_SET_BY_THE_CLUSTER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")
_METADATA = record(
    **dict.fromkeys(("name", "generateName", "namespace"), TEXT),
    **dict.fromkeys(("labels", "annotations"), table(TEXT)),
    **{name: {} for name in (*_SET_BY_THE_CLUSTER, "finalizers", "ownerReferences", "selfLink")},
)
_USED_ANYWHERE = ("name", "command", "args", "env", "workingDir")


@dataclass(frozen=True)
class Manifest:
    document: Document
    action: Action
    namespace: str | None


def read(path: str, on: str | None, default: str | None) -> list[Manifest]:
    """A job goes to `on`, or else where it says, or else to `default`. With none of those, one
    that names an image is for Kubernetes."""
    documents = [Document(path, node, containers.resolve) for node in read_nodes(path)]
    bodies = [(document, _read_body(document)) for document in documents]
    if not any(body["kind"] in _SPECS for _, body in bodies):
        raise UsageError(f"{path} holds none of {', '.join(_SPECS)}")
    return [
        Manifest(document, _action(document, body, on, default), body["metadata"].get("namespace"))
        for document, body in bodies
    ]


def _read_body(document: Document) -> Object:
    kind, version = document.peek("kind"), document.peek("apiVersion")
    if not kind or not version:
        lacking = "kind" if version else "apiVersion"
        document.check_spelling(lacking)
        raise document.error((), f"this is no manifest: it has no {lacking}")
    known = {name.lower(): name for name in _SPECS}
    alike = difflib.get_close_matches(kind.lower(), known, 1, 0.85)
    if alike and known[alike[0]] != kind:
        raise document.error(("kind",), f"there is no kind {kind}; write {known[alike[0]]}")
    if not alike:
        return {"metadata": {}} | dict(document.read({"type": "object"}))
    if version not in _SPECS[kind]:
        raise document.error(("apiVersion",), f"for {kind}, write {' or '.join(_SPECS[kind])}")
    top = {"apiVersion": TEXT, "kind": TEXT, "metadata": _METADATA, "status": {}}
    body: Object = document.read(record("metadata", "spec", spec=_SPECS[kind][version], **top))
    body.pop("status", None)
    given = body["metadata"]
    metadata = body["metadata"] = {k: v for k, v in given.items() if k not in _SET_BY_THE_CLUSTER}
    metadata.get("annotations", {}).pop(names.LAST_APPLIED_ANNOTATION, None)
    if prefix := metadata.pop("generateName", None):
        metadata.setdefault("name", prefix + secrets.token_hex(3))
    if not kind.startswith("Scale"):
        with document.blaming(("metadata", "name")):
            check_name(metadata.get("name", ""))
    for field, value in metadata.items():
        with document.blaming(("metadata", field)):
            syntax.check_metadata({field: value})
    return body


def _action(document: Document, body: Object, on: str | None, default: str | None) -> Action:
    spec = body.get("spec", {})
    match body["kind"]:
        case "ScaleOut" | "ScaleIn":
            return _resize(document, spec)
        case "ElasticJob":
            _check_elastic_job(document, spec)
        case "MPIJob":
            body = mpi_job.read(document, body)
            if (on or default) in (None, "kubernetes"):
                return Create(body)
            spec = mpi_job.as_an_elastic_job(document, body["spec"], on or default or "")
        case "TrainingJob":
            spec = foreign_jobs.training_job(document, spec)
        case "PyTorchJob":
            spec = foreign_jobs.pytorch_job(document, spec)
        case _:
            return Create(body)
    with document.blaming(("spec",)):
        options = job_file.read_options(body["metadata"], spec)
        if on := on or options.on:
            options = _without_other_places(document, options, on)
        on = on or choose_place(options, default)
    if on == "kubernetes" or (on is None and (options.image or options.template)):
        return Submit(replace(options, on="kubernetes"))
    return Submit(_without_pods(document, options))


def _check_elastic_job(document: Document, spec: Object) -> None:
    if "image" in spec:
        containers.check_image(document, spec["image"], ("spec", "image"))
    for name in {"template", "launcherTemplate"} & spec.keys():
        containers.check_template(document, spec[name], ("spec", name), needs_image=False)
    to_sync = "stands for local files; in its place, name them as in `sync: [train.py]`"
    cures = {"bundle": to_sync, "bundleSecrets": to_sync}
    for name, cure in (cures | {"uploadsPayload": "is set by shoal.submit; leave it out"}).items():
        if name in spec:
            raise document.error(("spec", name), f"{name} {cure}")


def _resize(document: Document, spec: Object) -> Resize:
    leavers = dig(spec, "toDelete", "podNames", default=[])
    change = dig(spec, "toAdd", "count") or -(
        len(leavers) or dig(spec, "toDelete", "count", default=0)
    )
    if not change:
        raise document.error(("spec", "toDelete"), "toDelete needs a count or podNames")
    if "script" in spec:
        text = "the script is not run; a Shoal job keeps its own list of workers"
        document.warnings.append(document.at(("spec", "script"), text))
    return Resize(spec["selector"]["name"], change, spec.get("timeout", 60), leavers)


def _without_other_places(document: Document, options: Options, on: str) -> Options:
    """So that one file can serve several places."""
    usual = Options()
    others = [name for place, own in OPTIONS_OF_PLACE.items() if place != on for name in own]
    if ignored := [name for name in others if getattr(options, name) != getattr(usual, name)]:
        fields = [job_file.FIELDS[name] for name in ignored]
        text = f"for another place, and ignored on {on}: {', '.join(fields)}"
        document.warnings.append(document.at(("spec", fields[0]), text))
    return replace(options, on=on, **{name: getattr(usual, name) for name in ignored})


def _without_pods(document: Document, options: Options) -> Options:
    """Of its templates only the variables and the working folder have a meaning there."""
    templates = options.template, options.launcher_template
    ignored: set[str] = set()
    for template in templates:
        ignored |= template.get("spec", {}).keys() - {"containers"}
        ignored |= containers.first_container(template).keys() - set(_USED_ANYWHERE)
        entries = containers.first_container(template).get("env", ())
        ignored |= {f"env {entry['name']}" for entry in entries if "valueFrom" in entry}
    pod_only = {
        "image": "image",
        "labels": "label",
        "annotations": "annotation",
        "storage": "storage",
        "suspend": "suspend",
        "ttlSecondsAfterFinished": "ttl_after_finished",
        "preemptiblePriorityClassName": "preemptible_priority",
    }
    ignored |= {name for name, option in pod_only.items() if getattr(options, option)}
    if ignored:
        text = f"only for pods, and ignored here: {', '.join(sorted(ignored))}"
        document.warnings.append(document.at(("spec",), text))
    folder = containers.first_container(templates[1] or templates[0]).get("workingDir")
    env = containers.variables_of(templates[0]) | containers.variables_of(templates[1])
    usual = msgspec.structs.asdict(Options())
    return replace(
        options,
        env=env | options.env,
        working_dir=options.working_dir or folder,
        **{name: usual[name] for name in (*pod_only.values(), "gpu_resource")},
    )
