"""A job's variables. Their values are in a Secret, and its pod templates refer to them there."""

import copy

from shoal.kubernetes.names import Object, dig, fixture_name

_ETJOB_SIZES = ("workers", "gpus", "minWorkers", "maxWorkers")
"""The launcher would work these out anew if the ElasticJob did not state them."""


def secret_name(job: str) -> str:
    return f"{fixture_name(job)}.env"


def private(env: dict[str, str], *, is_etjob: bool) -> dict[str, str]:
    """Any value may be a credential, whatever its name."""
    return {
        name: text
        for name, text in env.items()
        if not (is_etjob and name in _ETJOB_SIZES and text.isdecimal())
    }


def with_references(template: Object, secret: str, values: dict[str, str]) -> Object:
    """They replace the template's own variables of those names."""
    if not values:
        return template
    template = copy.deepcopy(template)
    container = template.setdefault("spec", {}).setdefault("containers", [{"name": "worker"}])[0]
    entries = {entry["name"]: entry for entry in container.get("env", ())}
    for name in values:
        entries[name] = {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
    container["env"] = list(entries.values())
    return template


def secret_in_use(job: Object) -> str | None:
    entries = dig(job, "spec", "template", "spec", "containers", 0, "env", default=[])
    used = (dig(entry, "valueFrom", "secretKeyRef", "name", default="") for entry in entries)
    own = f"{secret_name(job['metadata']['name'])}-"
    return next((name for name in used if name.startswith(own)), None)
