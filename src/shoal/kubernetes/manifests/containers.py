"""Reading pod templates: their fields, their placeholders, and what their first container runs."""

import functools
import re

from shoal.common.documents.document import Document, Place
from shoal.common.documents.schema import FLAG, QUANTITY, TEXT, Schema, several, table
from shoal.kubernetes import syntax, work
from shoal.kubernetes.names import Object, dig
from shoal.kubernetes.pod_options import IMAGE

_SCALARS = {"str": TEXT, "bool": FLAG, "int": {"type": "integer"}, "object": QUANTITY}
_ACCELERATOR = re.compile(r"/(gpu|gaudi|mig-.*)$")
_LAUNCHER = re.compile(
    r"(?<![\w./-])(?:[\w./-]*python[\d.]* -m torch\.distributed\.run"
    r"|[\w./-]*/(torchrun|horovodrun))(?!\S)"
)


def resolve(schema: Schema) -> Schema:
    """Kubernetes' own types have the fields that its client library knows, if that is there."""
    title = schema.get("title", "")
    return _model(f"V1{title}" if title == "PodTemplateSpec" else title) if title else schema


@functools.cache
def _model(name: str) -> Schema:
    try:
        from kubernetes.client import models
    except ImportError:
        return {"type": "object"}
    model = getattr(models, name)
    fields = {model.attribute_map[key]: _typed(kind) for key, kind in model.openapi_types.items()}
    needed = [model.attribute_map[key] for key, f in model.model_fields.items() if f.is_required()]
    # A cluster may be newer than the library, so a field that resembles none is let through.
    return {
        "type": "object",
        "properties": fields,
        "required": needed,
        "x-kubernetes-preserve-unknown-fields": True,
        "x-misplaced": work.OF_A_CONTAINER + work.OF_A_POD,
    }


def _typed(kind: str) -> Schema:
    if found := re.fullmatch(r"List\[(.*)\]", kind):
        return several(_typed(found[1]))
    if found := re.fullmatch(r"Dict\[str, (.*)\]", kind):
        return table(_typed(found[1]))
    return {"title": kind} if "V1" in kind else _SCALARS.get(kind, {})


def check_template(
    document: Document, template: Object, place: Place, *, needs_image: bool
) -> None:
    if not dig(template, "spec", "containers"):
        raise document.error(place, "the template has no spec.containers")
    with document.blaming(place):
        syntax.check_template(template)
    for group in ("initContainers", "containers"):
        for number, container in enumerate(template["spec"].get(group, ())):
            if "image" in container or needs_image:
                where = (*place, "spec", group, number, "image")
                check_image(document, container.get("image", ""), where)


def check_image(document: Document, image: str, place: Place) -> None:
    if not IMAGE.fullmatch(image):
        problem = f"{image} is not an image's name" if image else "the container has no image"
        cure = "fill in the variable, as envsubst does" if "$" in image else "put your own there"
        raise document.error(place, f"{problem}; {cure}")


def first_container(template: Object) -> Object:
    container: Object = dig(template, "spec", "containers", 0, default={})
    return container


def variables_of(template: Object) -> dict[str, str]:
    variables: dict[str, str] = {}
    for entry in first_container(template).get("env", ()):
        if "valueFrom" not in entry:
            variables[entry["name"]] = _expanded(entry.get("value", ""), variables)
    return variables


def command_of(document: Document, template: Object, place: Place) -> list[str]:
    """With torchrun and horovodrun called by name, so that they are Shoal's."""
    container, variables = first_container(template), variables_of(template)
    words = [
        _expanded(w, variables) for w in container.get("command", []) + container.get("args", [])
    ]
    if not words:
        raise document.error(
            place, "the container has no command, and Shoal cannot see the image's"
        )
    if words[1:3] == ["-m", "torch.distributed.run"]:
        words[:3] = ["torchrun"]
    return [_LAUNCHER.sub(lambda found: found[1] or "torchrun", word) for word in words]


def accelerators_of(template: Object) -> Object:
    """As the fields of an ElasticJob."""
    limits = dig(first_container(template), "resources", "limits", default={})
    found = next((name for name in limits if _ACCELERATOR.search(name)), None)
    return (
        {"gpus": int(limits[found]), "gpuResource": found}
        if found and str(limits[found]).isdigit()
        else {}
    )


def without_command(template: Object) -> Object:
    first, *others = template["spec"]["containers"]
    first = {key: value for key, value in first.items() if key not in ("command", "args")}
    return template | {"spec": template["spec"] | {"containers": [first, *others]}}


def _expanded(text: str, variables: dict[str, str]) -> str:
    """As the kubelet does it."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)
