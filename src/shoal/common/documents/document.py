"""From YAML nodes to plain values. The schema, not YAML, says what type a scalar has."""

import contextlib
import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from shoal.common.documents.reading import is_null
from shoal.common.documents.schema import Schema
from shoal.errors import UsageError

Place = tuple[str | int, ...]

_PLACEHOLDER = re.compile(r"<[A-Za-z][\w .-]*>")
_FREE_TEXT = {"command", "args", "env", "annotations"}
_TYPED = ("bool", "int", "float", "null")


class Document:
    """`resolve` may replace a schema by a fuller one, as it is reached."""

    def __init__(
        self, path: str, node: yaml.Node, resolve: Callable[[Schema], Schema] = lambda same: same
    ) -> None:
        self._path, self._node, self._resolve = path, node, resolve
        self._lines: dict[Place, int] = {(): node.start_mark.line + 1}
        self._is_in_memory = False
        self.warnings: list[str] = []

    @classmethod
    def of(cls, name: str, value: object) -> "Document":
        """For plain values, which have no lines, so that its errors give a path."""
        try:
            self = cls(name, next(yaml.compose_all(yaml.safe_dump(value), yaml.SafeLoader)))
        except (yaml.YAMLError, RecursionError) as error:
            raise UsageError(f"{name} may hold only text, numbers and dicts") from error
        self._is_in_memory = True
        return self

    def peek(self, key: str) -> str:
        """The text of a field at the top, which may say what schema to read with."""
        if not isinstance(self._node, yaml.MappingNode):
            return ""
        node = self._pairs(self._node, ()).get(key)
        return node.value if isinstance(node, yaml.ScalarNode) else ""

    def check_spelling(self, key: str) -> None:
        """For a field at the top that is missing."""
        written = self._pairs(self._node, ()) if isinstance(self._node, yaml.MappingNode) else {}
        for other in written:
            if other != key and difflib.get_close_matches(other.lower(), [key.lower()], 1, 0.75):
                raise self.error((other,), f"there is no field {other!r}; write {key}")

    def read(self, schema: Schema) -> Any:
        return self._read(self._node, schema, ())

    def at(self, place: Place, text: str) -> str:
        if self._is_in_memory:
            return f"{'.'.join(map(str, (self._path, *place)))}: {text}"
        while place not in self._lines:
            place = place[:-1]
        return f"{self._path}, line {self._lines[place]}: {text}"

    def error(self, place: Place, text: str) -> UsageError:
        return UsageError(self.at(place, text))

    @contextlib.contextmanager
    def blaming(self, place: Place) -> Iterator[None]:
        """Gives an error the line of `place`."""
        try:
            yield
        except UsageError as error:
            raise self.error(place, str(error)) from error

    def _read(self, node: yaml.Node, schema: Schema, place: Place) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        schema = self._resolve(schema)
        kind, name = schema.get("type"), _name(place)
        if isinstance(node, yaml.MappingNode) and kind in ("object", None):
            return self._read_mapping(node, schema, place)
        if isinstance(node, yaml.SequenceNode) and kind in ("array", None):
            if len(node.value) < schema.get("minItems", 0):
                raise self.error(place, f"{name} is empty")
            if len(node.value) > (most := schema.get("maxItems", len(node.value))):
                raise self.error(place, f"{name} is over the limit of {most} items")
            item = schema.get("items", {})
            return [self._read(inner, item, (*place, i)) for i, inner in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and kind not in ("object", "array"):
            return self._read_scalar(node, schema, place)
        if isinstance(node, yaml.ScalarNode) and schema.get("x-may-be-single"):
            return [self._read_scalar(node, schema["items"], place)]
        forms = {
            "object": "fields below it, each as `name: value`",
            "array": "a list, as in [a, b]",
        }
        wanted = forms.get(kind or "", "a single value")
        raise self.error(place, f"{name} must have {wanted}")

    def _read_mapping(self, node: yaml.MappingNode, schema: Schema, place: Place) -> dict[str, Any]:
        fields, values = schema.get("properties"), {}
        for key, value in self._pairs(node, place).items():
            inner = fields.get(key) if fields else schema.get("additionalProperties", {})
            if inner is None:
                self._complain_of(key, schema, (*place, key))
            if not is_null(value):
                values[key] = self._read(value, inner or {}, (*place, key))
        if missing := [key for key in schema.get("required", ()) if key not in values]:
            raise self.error(place, f"{_name(place)} lacks the field {missing[0]}")
        return values

    def _pairs(self, node: yaml.MappingNode, place: Place) -> dict[str, yaml.Node]:
        """A mapping's own keys outrank those that it merges with `<<`."""
        own: dict[str, yaml.Node] = {}
        merged: dict[str, yaml.Node] = {}
        for key, value in node.value:
            where = f"{self._path}, line {key.start_mark.line + 1}"
            if key.tag == "tag:yaml.org,2002:merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise UsageError(f"{where}: << needs an alias of a mapping")
                    merged = self._pairs(source, place) | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{where}: this looks like a {{{{ template }}}}; fill it in")
            elif key.value in own:
                raise UsageError(f"{where}: {key.value} is given twice; remove one")
            else:
                own[key.value] = value
                self._lines[(*place, key.value)] = key.start_mark.line + 1
        return merged | own

    def _complain_of(self, key: str, schema: Schema, place: Place) -> None:
        known = {name.lower(): name for name in schema["properties"]}
        alike = difflib.get_close_matches(key.lower(), known, 1, 0.75)
        is_misnamed = not (alike or schema.get("x-kubernetes-preserve-unknown-fields"))
        if is_misnamed and len(longer := [n for n in known if n.endswith(key.lower())]) == 1:
            alike = longer
        text = f"{_name(place[:-1])} has no field {key!r}"
        if key in schema.get("x-misplaced", ()):  # The cluster would drop it, and run without.
            raise self.error(place, f"{text}; it belongs at another level, so mend its indentation")
        if alike:
            raise self.error(place, f"{text}; write {known[alike[0]]}")
        if not schema.get("x-kubernetes-preserve-unknown-fields"):
            raise self.error(place, f"{text}; it takes {', '.join(known.values())}")
        self.warnings.append(self.at(place, f"{text} that Shoal knows; is it indented rightly?"))

    def _read_scalar(self, node: yaml.ScalarNode, schema: Schema, place: Place) -> Any:
        text, kind, name = node.value, schema.get("type"), _name(place)
        if _PLACEHOLDER.fullmatch(text) and schema and _FREE_TEXT.isdisjoint(place):
            raise self.error(place, f"{text} is a placeholder; put your own {name} there")
        if len(text) > (most := schema.get("maxLength", len(text))):
            raise self.error(place, f"{name} has text over the limit of {most:,} characters")
        if text.lower() == schema.get("x-or-word"):
            return text.lower()
        if schema.get("x-kubernetes-int-or-string"):
            return int(text) if re.fullmatch(r"\d{1,9}", text, re.ASCII) else text
        if "enum" in schema:
            choices = {choice.lower(): choice for choice in schema["enum"]}
            if text.lower() not in choices:
                raise self.error(place, f"{name} is {text!r}; write {' or '.join(schema['enum'])}")
            return choices[text.lower()]
        if kind == "integer":
            return self._read_integer(node, schema, place)
        if kind == "boolean":
            if text.lower() not in SafeConstructor.bool_values:
                raise self.error(place, f"{name} is {text!r}; write true or false")
            return SafeConstructor.bool_values[text.lower()]
        if kind is None and node.tag.rpartition(":")[2] in _TYPED:
            with contextlib.suppress(ValueError, KeyError):
                return SafeConstructor().construct_object(node)
        return text

    def _read_integer(self, node: yaml.ScalarNode, schema: Schema, place: Place) -> int:
        text, name = node.value.strip(), _name(place)
        least, most = schema.get("minimum", -(2**63)), schema.get("maximum", 2**63)
        try:  # A leading zero means octal, as in a file's mode.
            value = int(text, 8 if re.fullmatch(r"0[0-7]+", text) else 0)
        except ValueError:
            wanted = " or ".join(filter(None, ("a whole number", schema.get("x-or-word"))))
            raise self.error(place, f"{name} is {text[:80]!r}; write {wanted}") from None
        if not least <= value <= most:
            bounds = f"from {least} to {most}" if "maximum" in schema else f"at least {least}"
            raise self.error(place, f"{name} must be {bounds}, not {value}")
        return value


def _name(place: Place) -> str:
    return next((key for key in reversed(place) if isinstance(key, str)), "the document")
