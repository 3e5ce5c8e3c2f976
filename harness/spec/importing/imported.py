"""The result types and helper functions of the importers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.redaction.values import AllowList
from harness.spec.document import Node
from harness.spec.layers import Layer


@dataclass(frozen=True)
class ImportedRecipe:
    name: str
    source_location: str
    layer: Layer
    metadata: tuple[str, ...] = ()
    """The source's descriptive fields, which are appended to the description."""
    notes: tuple[str, ...] = ()
    """Differences from the source, which are appended to the description and printed."""
    gpus: tuple[str, ...] = ()
    """The target GPUs; empty for any."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """By flag, the value of a scenario field that neither the source nor a flag sets."""


class SkippedImport(NamedTuple):
    source_location: str
    reason: str
    """Entries with an equal reason are counted together."""


DISAGGREGATED_REASON = "a disaggregated server is not supported"
_PUBLIC_NAMES = ("scenario", "name", "description", "config_path")


def require_field(node: Node, description: str, key: str) -> Node:
    child = node.get_mapping(description).get(key)
    if child is None or child.value is None:
        node.raise_error(f"{description} has no `{key}`.")
    return child


def pop_fields(fields: dict[str, Node], keys: Iterable[str]) -> dict[str, Node]:
    """Remove and return the `fields` with these `keys`. A mapping of `keys` also renames them."""
    names = keys if isinstance(keys, Mapping) else {}
    return {names.get(key, key): fields.pop(key) for key in keys if key in fields}


def describe_fields(fields: dict[str, Node], prefix: str = "") -> tuple[str, ...]:
    """Format `fields` with redacted values, because the text is printed and stored."""
    allow_list = AllowList(_PUBLIC_NAMES)
    return tuple(
        f"{prefix}{key}: {allow_list.redact(('llm_api_options', key), node.data)}."
        for key, node in fields.items()
    )
