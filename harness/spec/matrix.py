"""Expand a matrix into points, and format their case ids."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from harness.redaction.names import CREDENTIAL_SUFFIX
from harness.redaction.text import HIDDEN
from harness.redaction.values import AllowList, get_benchmark_field, is_free_form, iterate_leaves
from harness.spec.document import Node

MAX_CASES = 20_000
HIDDEN_LABEL = "hidden."
"""Replaces `***` in an id, because `pytest -k` does not accept asterisks."""
_SECTION_PREFIX = re.compile(
    r"^(scenario\.(target_)?|benchmark\.|llm_api_options\.|engine_options\.)"
)


def expand_matrix(matrix: Node) -> Iterator[dict[str, Node]]:
    """Yield each combination of the axes. An axis such as `isl, osl` sets several keys together."""
    axes = [_parse_axis(names, values) for names, values in matrix.get_mapping("a matrix").items()]
    if (count := math.prod(map(len, axes))) > MAX_CASES:
        matrix.raise_error(f"the matrix has {count:,} cases; the limit is {MAX_CASES:,}.")
    for points in itertools.product(*axes):
        yield {name: node for point in points for name, node in point.items()}


def format_case_id(name: str, overrides: Mapping[str, Node], allow_list: AllowList | None) -> str:
    """Return an id such as `llama-8b[vllm-isl:128-concurrency:8]`, for `pytest -k` to match.

    Without `allow_list`, the id includes hidden values and must not be stored.
    """
    values = {key: node.data for key, node in overrides.items() if key != "public_names"}
    labels = [
        _format_label(path, value, allow_list)
        for path, value in iterate_leaves(values)
        if get_benchmark_field(path) != "headers"  # The id is a part of the series key.
    ]
    return f"{name}[{'-'.join(labels)}]" if labels else name


def redact_case_id(id: str, recipe: Mapping[str, Any]) -> str:
    """Return the current id of a case that an older version stored with `id` and `recipe`."""
    if ":" in id:
        allow_list = AllowList(recipe.get("public_names", ()))
        for path, value in iterate_leaves(recipe):
            if path[-1] in id and (label := _format_label(path, value, None)) in id:
                id = id.replace(label, _format_label(path, value, allow_list))
    return id


def _parse_axis(axis_name: str, values: Node) -> list[dict[str, Node]]:
    names = [name.strip() for name in axis_name.split(",")]
    points = []
    for point in values.get_items() or values.raise_error(f"the axis {axis_name} has no values."):
        nodes = point.get_items() if len(names) > 1 else [point]
        if len(nodes) != len(names):
            point.raise_error(f"{axis_name} needs lists of {len(names)} values, not {len(nodes)}.")
        points.append(dict(zip(names, nodes, strict=True)))
    return points


def _format_label(path: tuple[str, ...], value: Any, allow_list: AllowList | None) -> str:
    short_key = _SECTION_PREFIX.sub("", ".".join(path))
    if short_key in ("engine", "mode"):
        return str(value)
    if value == {} or CREDENTIAL_SUFFIX.search(short_key):
        return short_key
    is_typed_number = isinstance(value, int) and not is_free_form(path)
    if allow_list and not is_typed_number and (redacted := allow_list.redact(path, value)) != value:
        value = str(redacted).replace(HIDDEN, HIDDEN_LABEL)
    text = str(value).lower() if isinstance(value, bool | None) else str(value)
    return f"{short_key}:" + "+".join(re.findall(r"[\w./-]+", text))
