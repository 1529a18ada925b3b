"""From Arena's flags to a job's pod template, and the files that travel with it."""

import copy
import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shoal.client.request.options import Options, parse_data_dir, parse_pairs
from shoal.common.job import output
from shoal.common.job.settings import Settings
from shoal.common.job.spec import QUANTITY, JobSpec, Pods
from shoal.errors import UsageError
from shoal.kubernetes import storage, syntax
from shoal.kubernetes.names import Object, dig

IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)

_FLAGS = (
    *("sync", "data", "data_dir", "label", "annotation", "selector", "toleration", "device"),
    *("gpu_resource", "priority", "preemptible_priority", "image_pull_secret"),
    *("image_pull_policy", "service_account", "storage", "ttl_after_finished"),
)
_TOLERATION = re.compile(
    r"(?P<key>[\w./-]+)(=(?P<value>[\w.-]*))?(:(?P<effect>\w+))?(,(?P<operator>Equal|Exists))?"
)


def flags_given(options: Options) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in _FLAGS if getattr(options, name)]


def on_a_cluster(spec: JobSpec, options: Options, settings: Settings) -> tuple[JobSpec, list[str]]:
    """Paths are the pods' own there, and are left as they were written."""
    in_the_template = dig(options.template, "spec", "containers", 0, "image")
    image = options.image or (None if in_the_template else settings.image)
    if not IMAGE.fullmatch(named := image or in_the_template or ""):
        problem = f"--image {named!r} is not an image's name" if named else "--image is missing"
        raise UsageError(f"{problem}; on kubernetes a job needs one with Shoal installed")
    if options.storage and not re.fullmatch(QUANTITY, options.storage):
        raise UsageError(f"--storage {options.storage!r} is not a quantity such as 50Gi, or 0")
    files, notes = _files_to_send(options)
    ttl = options.ttl_after_finished
    pods = Pods(
        context=options.context or settings.context,
        namespace=options.namespace or settings.namespace,
        labels=parse_pairs("--label", options.label),
        annotations=parse_pairs("--annotation", options.annotation),
        template=_template(options),
        launcher_template=options.launcher_template,
        launcher_resources=options.launcher_resources,
        gpu_resource=options.gpu_resource,
        preemptible_priority=options.preemptible_priority,
        storage=options.storage,
        ttl=None if ttl is None else round(ttl),
        is_suspended=options.suspend,
        files=files,
    )
    syntax.check_metadata(
        {"namespace": pods.namespace, "labels": pods.labels, "annotations": pods.annotations}
    )
    syntax.check_template(pods.template)
    output_dir = _output_dir(options.output_dir, pods.template)
    working_dir = options.working_dir or ""
    return replace(
        spec, pods=pods, image=image, working_dir=working_dir, output_dir=output_dir
    ), notes


def _files_to_send(options: Options) -> tuple[dict[str, str], list[str]]:
    """A script that the command names, and that is here, goes without being asked for."""
    if options.working_dir:
        if options.sync:
            raise UsageError("--sync makes the job's working folder; leave --working-dir out")
        return {}, []
    words = [] if options.sync else " ".join(options.command).split()
    scripts = [w for w in words if re.fullmatch(r"(?!.*\.\./)[\w.][\w./-]{,200}\.(py|sh)", w)]
    found = [script for script in scripts if Path(script).is_file()]
    files = {}
    for given in (*options.sync, *found):
        path = Path(os.path.normpath(Path(given).expanduser().absolute()))
        if not path.exists():
            raise UsageError(f"--sync: there is no {given}")
        is_below = path.is_relative_to(Path.cwd())
        files[str(path.relative_to(Path.cwd())) if is_below else path.name] = str(path)
    return files, [f"sending {name} with the job; --sync sends more" for name in found]


def _output_dir(given: str | None, template: Object) -> str | None:
    if not given:
        return None
    given = given.removeprefix("file://").removeprefix("local://")
    if re.search(r"://[^/@]*:[^/@]*@", given):
        raise UsageError(
            "--output-dir holds a password, which all who can read the job would see; give it "
            "with --env, in the store's own variable or as FSSPEC_<PROTOCOL>_PASSWORD"
        )
    if output.is_url(given) and not given.startswith("memory://"):
        return given.rstrip("/")
    if (found := storage.mount_of(template, given)) is None:
        problem = "is on none of the pods' volumes, and would be lost with them"
    elif not found.outlasts_the_pod:
        problem = f"is on the volume {found.mount['name']}, and would be lost with each pod"
    elif found.is_read_only:
        problem = f"is on the volume {found.mount['name']}, which is read-only"
    else:
        return given
    raise UsageError(
        f"--output-dir {given} {problem}; mount a claim with --data, give an object store's URL, "
        "or leave it out"
    )


def _template(options: Options) -> Object:
    template = copy.deepcopy(options.template)
    pod = template.setdefault("spec", {})
    container = pod.setdefault("containers", [{"name": "worker"}])[0]
    for number, (volume, path) in enumerate(_volumes(options)):
        _add(pod, volumes=[{"name": f"data-{number}", **volume}])
        _add(container, volumeMounts=[{"name": f"data-{number}", "mountPath": path}])
    _add(
        pod,
        nodeSelector=parse_pairs("--selector", options.selector),
        tolerations=[_toleration(text) for text in options.toleration],
        imagePullSecrets=[{"name": name} for name in options.image_pull_secret],
        priorityClassName=options.priority,
        serviceAccountName=options.service_account,
    )
    _add(container, imagePullPolicy=options.image_pull_policy)
    for name, quantity in parse_pairs("--device", options.device).items():
        if not re.fullmatch(QUANTITY, quantity):
            raise UsageError(f"--device {name}={quantity}: write a quantity such as 4 or 2Gi")
        _add(container.setdefault("resources", {}), limits={name: quantity})
    return {} if template == {"spec": {"containers": [{"name": "worker"}]}} else template


def _add(target: Object, **additions: Any) -> None:
    for key, more in additions.items():
        if more and isinstance(more, dict):
            target[key] = target.get(key, {}) | more
        elif more:
            target[key] = target.get(key, []) + more if isinstance(more, list) else more


def _volumes(options: Options) -> list[tuple[Object, str]]:
    volumes: list[tuple[Object, str]] = []
    for text in options.data:
        claim, _, path = text.partition(":")
        if not re.fullmatch(r"[a-z0-9.-]+", claim) or not path.startswith("/"):
            raise UsageError(f"--data {text!r} is not CLAIM:/PATH, as in training-data:/data")
        volumes.append(({"persistentVolumeClaim": {"claimName": claim}}, path))
    for source, path in map(parse_data_dir, options.data_dir):
        volumes.append(({"hostPath": {"path": source}}, path))
    return volumes


def _toleration(text: str) -> Object:
    if text == "all":
        return {"operator": "Exists"}
    if (found := _TOLERATION.fullmatch(text)) is None:
        raise UsageError(f"--toleration {text!r} is not KEY[=VALUE][:EFFECT], or all")
    given = {key: value for key, value in found.groupdict().items() if value}
    return {"operator": "Equal" if "value" in given else "Exists"} | given
