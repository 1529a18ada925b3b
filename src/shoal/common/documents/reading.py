"""From a file to YAML nodes, within limits that are checked before anything is built."""

import re
import unicodedata
from dataclasses import dataclass

import yaml

from shoal.common.documents.text import read_text
from shoal.errors import UsageError

MAX_VALUES = 100_000
"""With each alias counted as what it stands for."""
MAX_DEPTH = 40

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# Text that is copied from a web page has these, and YAML takes them for letters.
_ODD_SPACE = r"([\xa0\u2000-\u200b\u202f\u205f\u3000])"
_MEANT_AS_A_SPACE = re.compile(rf"^(?:-|[\w./-]+:)?{_ODD_SPACE}|{_ODD_SPACE}$")


@dataclass
class _Extent:
    values: int = 1
    levels: int = 0


def read_nodes(path: str) -> list[yaml.Node]:
    """One for each document that is not empty. The path "-" is standard input."""
    text = read_text(path)
    try:
        _check_extent(path, text)
        nodes = list(yaml.compose_all(text, _LOADER))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        for mark in filter(None, (error.context_mark, error.problem_mark)):
            written = "".join(text.splitlines()[mark.line : mark.line + 1])
            _refuse_odd_space(re.search(_ODD_SPACE, written), path, mark.line + 1)
        is_tab = "\t" in "".join(text.splitlines()[line : line + 1])
        cure = "; indent with spaces, not tabs" * is_tab
        raise UsageError(f"{path}, line {line + 1}: not YAML: {error.problem}{cure}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {str(error).splitlines()[0]}") from error
    return [node for node in nodes if not is_null(node)]


def is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _refuse_odd_space(found: re.Match[str] | None, path: str, line: int) -> None:
    if found:
        space = found[found.lastindex or 0]
        name = f"{unicodedata.name(space).lower()} (U+{ord(space):04X})"
        raise UsageError(f"{path}, line {line}: this has a {name}; type a plain space there")


def _check_extent(path: str, text: str) -> None:
    count, anchors = 0, dict[str | None, _Extent]()
    opened: list[tuple[str | None, int, _Extent]] = []
    for event in yaml.parse(text, _LOADER):
        line, extent = event.start_mark.line + 1 if event.start_mark else 0, _Extent(0)
        if isinstance(event, yaml.AliasEvent):
            is_within = any(anchor == event.anchor for anchor, _, _ in opened)
            extent = _Extent(MAX_VALUES) if is_within else anchors.get(event.anchor, _Extent())
            count += extent.values
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, deepest = opened.pop()
            extent = anchors[anchor] = _Extent(count - before, deepest.levels + 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count, _Extent()))
            count += 1
        elif isinstance(event, yaml.ScalarEvent):
            if not event.style and not event.value.strip().isdigit():
                _refuse_odd_space(_MEANT_AS_A_SPACE.search(event.value), path, line)
            extent = anchors[event.anchor] = _Extent(1 + len(event.value) // 100)
            count += extent.values
        if opened:
            opened[-1][2].levels = max(opened[-1][2].levels, extent.levels)
        if count > MAX_VALUES or len(opened) + extent.levels > MAX_DEPTH:
            limit = f"{MAX_VALUES:,} values" if count > MAX_VALUES else f"{MAX_DEPTH} levels"
            raise UsageError(
                f"{path}, line {line}: over the limit of {limit}, with aliases expanded"
            )
