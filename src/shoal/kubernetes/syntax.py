"""Kubernetes' rules for namespaces, labels and annotations, checked with no cluster."""

import re
from collections.abc import Mapping

from shoal.errors import UsageError
from shoal.kubernetes.names import Object, dig

_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"(?:(?=[^/]{{1,253}}/){_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{_NAME}")
_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or a digit first and last"


def check_metadata(metadata: Object) -> None:
    namespace = metadata.get("namespace")
    if namespace and not (len(namespace) <= 63 and re.fullmatch(_DNS_LABEL, namespace)):
        raise UsageError(
            f"the namespace {namespace!r} is not a DNS label: use up to 63 lower-case letters, "
            "digits and hyphens, with no hyphen first or last"
        )
    _check_labels("label", metadata.get("labels") or {})
    for key in metadata.get("annotations") or ():
        _check_key("annotation", key.lower())


def check_template(template: Object) -> None:
    check_metadata(template.get("metadata") or {})
    _check_labels("node selector", dig(template, "spec", "nodeSelector", default={}))


def _check_labels(what: str, labels: Mapping[str, object]) -> None:
    for key, value in labels.items():
        _check_key(what, key)
        if value != "" and not re.fullmatch(_NAME, str(value)):
            raise UsageError(f"the {what} {key} cannot have the value {value!r}: use {_RULE}")


def _check_key(what: str, key: str) -> None:
    if not _KEY.fullmatch(key):
        raise UsageError(
            f"the {what} {key!r} has a bad name: use {_RULE}, after an optional domain and '/'"
        )
