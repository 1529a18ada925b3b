"""From a file to YAML nodes, within limits that are checked before anything is built."""

import yaml

from shoal.common.documents.text import read_text
from shoal.errors import UsageError

MAX_VALUES = 100_000
"""With each alias counted as what it stands for."""
MAX_DEPTH = 40

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_nodes(path: str) -> list[yaml.Node]:
    """One for each document that is not empty. The path "-" is standard input."""
    text = read_text(path)
    try:
        _check_extent(path, text)
        nodes = list(yaml.compose_all(text, _LOADER))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        is_tab = "\t" in "".join(text.splitlines()[line : line + 1])
        cure = "; indent with spaces, not tabs" * is_tab
        raise UsageError(f"{path}, line {line + 1}: not YAML: {error.problem}{cure}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {str(error).splitlines()[0]}") from error
    return [node for node in nodes if not is_null(node)]


def is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _check_extent(path: str, text: str) -> None:
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            is_within = any(anchor == event.anchor for anchor, _ in opened)
            count += MAX_VALUES if is_within else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            count += sizes[event.anchor]
        if count > MAX_VALUES or len(opened) > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 0
            raise UsageError(
                f"{path}, line {line}: over the limit of {MAX_VALUES:,} values, with aliases "
                f"expanded, or of {MAX_DEPTH} levels"
            )
