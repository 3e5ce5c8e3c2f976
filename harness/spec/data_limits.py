"""The size limits of recipes and lists, which hold however the data was written."""

from collections.abc import Mapping
from typing import Any

from harness.errors import InputError
from harness.files import MIB

MAX_VALUES = 250_000
"""After aliases are expanded."""
MAX_DEPTH = 50
MAX_TEXT_MIB = 16
"""Keys and strings, after aliases are expanded."""


def check_depth(depth: int, source_location: str) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{source_location}: nested more than {MAX_DEPTH} deep.")


def check_value_count(value_count: int, source_location: str) -> None:
    if value_count > MAX_VALUES:
        raise InputError(
            f"{source_location}: more than {MAX_VALUES:,} values, aliases included. Split the file."
        )


def check_expanded_size(data: Any, source_location: str) -> None:
    """Check data or a `Node` in bounded time, though it may share its parts or contain itself."""
    stack, value_count, character_count = [(data, 0)], 1, 0
    while stack:
        item, depth = stack.pop()
        item = getattr(item, "value", item)
        if isinstance(item, str):
            character_count += len(item)
        elif isinstance(item, Mapping | list | tuple) and item:
            children = [*item, *item.values()] if isinstance(item, Mapping) else item
            check_value_count(value_count := value_count + len(children), source_location)
            check_depth(depth + 1, source_location)
            stack += [(child, depth + 1) for child in children]
    if character_count > MAX_TEXT_MIB * MIB:
        raise InputError(
            f"{source_location}: more than {MAX_TEXT_MIB} MiB of text, aliases included. "
            "Shorten the repeated values."
        )
