"""Parse YAML into nodes with source locations, without the error-prone scalars of YAML 1.1."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import yaml

from harness.errors import InputError, format_suggestions
from harness.files import read_text
from harness.spec.data_limits import check_depth, check_expanded_size, check_value_count

MAX_FILE_MIB = 4

_KEYWORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", "")),
}
_SYNTAX_HINTS = {
    "\t": "Indent with spaces, not tabs",
    "```": "Remove the Markdown fence",
    "": "Check indentation and quotes",
}
_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d{3}){0,9}")
_DECIMAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_LEADING_ZERO = re.compile(r"[-+]?0\d+")
_PERIOD_GROUPS = re.compile(r"[1-9]\d{0,2}\.\d\d0")
"""A decimal fraction is rarely written with a trailing zero, but 1.500 may mean 1500."""
_COMMA_NUMBER = re.compile(r"\d+,\d+|\d{1,3}(,\d{3})+")
_GROUPED_POWERS_OF_TWO = {f"{2**exponent:,}" for exponent in range(10, 20)}


@dataclass(frozen=True, slots=True)
class Node:
    """A value with its source location."""

    value: "dict[str, Node] | list[Node] | str | float | bool | None"
    source_location: str
    """`file:line`"""
    text: str | None = field(default=None, compare=False)
    """The scalar as written, if it was parsed from YAML."""

    @classmethod
    def from_data(cls, data: Any, source_location: str) -> "Node":
        if isinstance(data, dict):
            data = {key: cls.from_data(item, source_location) for key, item in data.items()}
        elif isinstance(data, list | tuple):
            data = [cls.from_data(item, source_location) for item in data]
        return cls(data, source_location)

    @property
    def data(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.data for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data for node in self.value]
        return self.value

    def as_text(self) -> "Node":
        """Return the node with each number or boolean as written: `1.10`, not 1.1."""
        if isinstance(self.value, list):
            return Node([item.as_text() for item in self.value], self.source_location)
        if self.text is None or self.value is None:
            return self
        return Node(self.text, self.source_location)

    def replace_locations(self, source_location: str) -> "Node":
        """Return a copy in which every node has `source_location`."""
        value = self.value
        if isinstance(value, dict):
            value = {key: node.replace_locations(source_location) for key, node in value.items()}
        elif isinstance(value, list):
            value = [node.replace_locations(source_location) for node in value]
        return Node(value, source_location, self.text)

    def raise_error(self, message: str) -> NoReturn:
        raise InputError(f"{self.source_location}: {message}")

    def get_mapping(self, description: str) -> "dict[str, Node]":
        """Return the child nodes by key. A null value counts as an empty mapping."""
        if not isinstance(self.value, dict | None):
            # The text after a key may be a secret.
            start = re.sub(r"(?s)(?<=[=:]).+", "...", f"{self.data!r:.60}")
            self.raise_error(f"{description} should be lines of 'key: value', not {start}.")
        return self.value or {}

    def get_fields(self, description: str, allowed_keys: Collection[str]) -> "dict[str, Node]":
        """Like `get_mapping`, but reject any key that is not in `allowed_keys`."""
        for key, node in (fields := self.get_mapping(description)).items():
            if key not in allowed_keys:
                hint = format_key_hint(key, allowed_keys)
                node.raise_error(f"unknown key {key!r} in {description}.{hint}")
        return fields

    def get_text(self, description: str) -> str:
        """Return the scalar as written, without surrounding spaces. Null counts as empty."""
        if isinstance(self.value, dict | list):
            self.raise_error(f"{description} should be text. Put it in quotes.")
        return "" if self.value is None else str(self.as_text().value).strip()

    def get_items(self) -> "list[Node]":
        """Return the list items. Any other non-null value counts as a list of one item."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.value is None else [self]


def format_key_hint(key: str, valid_keys: Collection[str]) -> str:
    return format_suggestions(key, valid_keys) or f" Valid keys: {', '.join(valid_keys)}."


def read_yaml(path: Path) -> Node:
    return parse_yaml(read_text(path, MAX_FILE_MIB), str(path))


def parse_yaml(text: str, source: str) -> Node:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Common in text copied from a web page.
    try:
        return _NodeBuilder(yaml.parse(text, yaml.CSafeLoader), source).build_document()
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.split("\n")[index : index + 1])
        hint = next(hint for substring, hint in _SYNTAX_HINTS.items() if substring in line)
        raise InputError(f"{source}:{index + 1}: {error.problem}. {hint}.") from None
    except yaml.YAMLError:
        raise InputError(f"{source}: contains control characters. Save it as UTF-8 text.") from None


def dump_yaml(data: Any) -> str:
    """Return YAML that round-trips through `parse_yaml`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str) and (_DECIMAL.fullmatch(data) or data.lower() in _KEYWORDS):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style="'")
        return super().represent_data(data)


def is_env_key(key: str) -> bool:
    """Return whether values under `key` stay strings, as `1.10` and `on` must in a variable."""
    return key.partition(".")[0] in ("env", "env_overrides")


def join_key(path: Iterable[str]) -> str:
    """Return the dotted form of `path`. A backslash escapes a dot inside a key."""
    return ".".join([name.replace("\\", "\\\\").replace(".", "\\.") for name in path])


def split_key(key: str) -> tuple[str, ...]:
    """Invert `join_key`."""
    if "\\" not in key:
        return tuple(key.split("."))
    names = re.findall(r"\.((?:\\[\\.]|[^.])*+)", f".{key}")
    return tuple(re.sub(r"\\([\\.])", r"\1", name) for name in names)


def format_override_value(key: str, value: Any) -> str:
    """Return `value` as text that round-trips through `--set KEY=TEXT`."""
    if isinstance(value, str):
        is_plain = re.fullmatch(r"[A-Za-z/][\w./-]*", value) and value.lower() not in _KEYWORDS
        if is_plain or is_env_key(key):
            return value
    return json.dumps(value, ensure_ascii=False)


class _NodeBuilder:
    """Builds nodes from the parser's events. An alias shares its node, so nothing is copied."""

    def __init__(self, events: Iterator[yaml.Event], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str | None, tuple[Node, int]] = {}
        self._value_count = 0

    def build_document(self) -> Node:
        documents = [
            self._build_node(next(self._events), depth=0, literal=False)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        non_empty = [node for node in documents if node.value is not None]
        if len(non_empty) > 1:
            non_empty[1].raise_error("a second document begins here. Keep one in each file.")
        if non_empty and self._anchors:
            check_expanded_size(non_empty[0], self._source)
        return non_empty[0] if non_empty else Node(None, f"{self._source}:1")

    def _build_node(self, event: Any, depth: int, literal: bool) -> Node:
        location = f"{self._source}:{event.start_mark.line + 1}"
        initial_count = self._value_count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(
                    f"{location}: *{event.anchor} names no anchor. Quote text that begins with *."
                )
            node, value_count = self._anchors[event.anchor]
            self._count_values(value_count, depth, location)
            return node
        self._count_values(1, depth, location)
        if isinstance(event, yaml.ScalarEvent):
            is_typed = event.implicit[0] and not literal
            value = _parse_scalar(event.value, location) if is_typed else event.value
            node = Node(value, location, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self._build_sequence(event, depth + 1, literal), location)
        else:
            node = Node(self._build_mapping(depth + 1, literal), location)
        if event.anchor:
            self._anchors[event.anchor] = node, self._value_count - initial_count
        return node

    def _build_sequence(self, start_event: Any, depth: int, literal: bool) -> list[Node]:
        items = [(item, self._build_node(item, depth, literal)) for item in self._iter_children()]
        if start_event.flow_style and len(items) > 1:
            _reject_split_numbers(items)
        return [node for _, node in items]

    def _build_mapping(self, depth: int, literal: bool) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        explicit: dict[str, Node] = {}
        value_event: Any = None
        for event in self._iter_children():
            follows_comma = value_event is not None and _is_adjacent(value_event, event)
            key = self._build_node(event, depth, literal=True)
            if not isinstance(name := key.value, str):
                key.raise_error("a key should be a string.")
            value_event = next(self._events)
            node = self._build_node(value_event, depth, literal or is_env_key(name))
            if name == "<<":
                for source in node.get_items():
                    merged = source.get_mapping("the value of <<") | merged
            elif ":" in name and node.value in (None, ""):
                key.raise_error(f"{name} has no value. Put a space after the colon.")
            elif follows_comma and node.text == "" and not value_event.style:
                key.raise_error("a comma splits a value in { }. Remove it, or quote the value.")
            elif name in explicit:
                first_location = explicit[name].source_location
                key.raise_error(f"{name} is set twice; first at {first_location}. Keep one.")
            else:
                explicit[name] = Node(node.value, key.source_location, node.text)
        return merged | explicit

    def _iter_children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count_values(self, value_count: int, depth: int, location: str) -> None:
        self._value_count += value_count
        check_value_count(self._value_count, location)
        check_depth(depth, location)


def _is_adjacent(first_event: Any, second_event: Any) -> bool:
    """Return whether a plain scalar is followed by a comma, and no space, before the next."""
    end, start = first_event.end_mark, second_event.start_mark
    is_plain = isinstance(first_event, yaml.ScalarEvent) and not first_event.style
    return is_plain and (end.line, end.column + 1) == (start.line, start.column)


def _reject_split_numbers(items: list[tuple[Any, Node]]) -> None:
    """Reject `[512, 8,192]`, `[1,5, 2]` and `[8,192]`, but accept `[128,256]`."""
    groups = [[items[0][1]]]
    for (previous_event, _), (event, node) in pairwise(items):
        if _is_adjacent(previous_event, event):
            groups[-1].append(node)
        else:
            groups.append([node])
    for group in groups:
        texts = [node.text or "" for node in group]
        numbers = _GROUPED_POWERS_OF_TWO.intersection(map(",".join, pairwise(texts)))
        if len(groups) > 1 and _COMMA_NUMBER.fullmatch(text := ",".join(texts)):
            numbers = {text}
        if numbers:
            group[0].raise_error(
                f"{min(numbers)} may be one number or several. Write numbers without commas, such "
                "as 8192 or 0.5, and put a space after each comma of a list."
            )


def _parse_scalar(text: str, location: str) -> str | float | bool | None:
    """Read `1e4` as a number, and `1:30` and `2027-01-04` as strings, unlike YAML 1.1."""
    if _LEADING_ZERO.fullmatch(text):  # An octal number, or the second item of [1,024].
        prefix = text if len(text) <= 3 else f"{text[:3]}..."  # It may be a numeric password.
        remedy = "Write numbers without commas or leading zeros, and put text in quotes."
        raise InputError(f"{location}: {prefix} begins with a zero. {remedy}")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _PERIOD_GROUPS.fullmatch(text):
        spellings = f"{text.replace('.', '')} or {float(text):g}"
        raise InputError(f"{location}: {text} may have a thousands separator. Write {spellings}.")
    if _DECIMAL.fullmatch(text):
        return float(text)
    return _KEYWORDS.get(text.lower(), text)
