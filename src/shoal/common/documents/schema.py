"""Builds schemas in the part of OpenAPI that Kubernetes takes."""

from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
FLAG: Schema = {"type": "boolean"}
WHOLE: Schema = {"type": "integer", "minimum": 0}
QUANTITY: Schema = {"x-kubernetes-int-or-string": True}
ANYTHING: Schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def record(*required: str, **fields: Schema) -> Schema:
    return {"type": "object", "properties": fields} | (
        {"required": [*required]} if required else {}
    )


def table(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def several(item: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": item, **limits}


def number(least: int, most: int | None = None) -> Schema:
    return {"type": "integer", "minimum": least} | ({"maximum": most} if most else {})


def choice(*values: str) -> Schema:
    return TEXT | {"enum": [*values]}
