"""An ElasticJob as `shoal apply` reads it: the resource's fields, and one for each other option."""

import re

import msgspec
from msgspec.structs import replace

from shoal.client.request.options import Options
from shoal.common.documents.schema import TEXT, Schema, several
from shoal.common.job.settings import PLACES
from shoal.kubernetes import schemas
from shoal.kubernetes.elastic_options import RESOURCE_OPTIONS, options_of
from shoal.kubernetes.names import Object

_IN_THE_METADATA = ("name", "namespace", "label", "annotation")
_BY_TYPE: dict[object, Schema] = {
    str | None: TEXT,
    tuple[str, ...]: several(TEXT) | {"x-may-be-single": True},
}
_FURTHER = {
    re.sub("_(.)", lambda found: found[1].upper(), option.name): option
    for option in msgspec.structs.fields(Options)
    if option.name not in (*RESOURCE_OPTIONS.values(), *_IN_THE_METADATA)
}
_OF_THE_RESOURCE = schemas.ELASTIC_SPEC["properties"]

SPEC: Schema = schemas.ELASTIC_SPEC | {
    "properties": _OF_THE_RESOURCE
    | {name: _BY_TYPE[option.type] for name, option in _FURTHER.items()}
    | {
        "command": _OF_THE_RESOURCE["command"] | {"x-may-be-single": True},
        "workers": _OF_THE_RESOURCE["workers"] | {"x-or-word": "auto"},
        "on": TEXT | {"enum": [*PLACES]},
    }
}
FIELDS = {option: name for name, option in RESOURCE_OPTIONS.items()} | {
    option.name: name for name, option in _FURTHER.items()
}
"""The field of the spec for each option."""


def read_options(metadata: Object, spec: Object) -> Options:
    given = {option.name: spec[name] for name, option in _FURTHER.items() if name in spec}
    frozen = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    return replace(options_of(metadata, spec), **frozen)
