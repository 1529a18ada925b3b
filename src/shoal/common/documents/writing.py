"""YAML in which text is text for every reader."""

import re
from typing import Any

import msgspec
import yaml

# PyYAML quotes only what it would misread itself. Go's reader, and so kubectl, also takes y and n
# for booleans, and 1e-3, 0o7 and 09 for numbers.
_LOOKS_TYPED = re.compile(
    r"[yn]|yes|no|on|off|true|false|null|[-+._]*(inf|nan|\d.*)", re.IGNORECASE
)
_DUMPER: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Dumper(_DUMPER):  # type: ignore[misc]
    pass


def _represent_text(_: object, text: str) -> yaml.ScalarNode:
    # Readers differ on which characters break a line, so those are escaped.
    style = '"' if not text.isprintable() else "'" if _LOOKS_TYPED.fullmatch(text) else None
    return yaml.ScalarNode("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _represent_text)


def to_yaml(value: object) -> str:
    plain = msgspec.to_builtins(value)
    return str(yaml.dump(plain, Dumper=_Dumper, allow_unicode=True, sort_keys=False))
