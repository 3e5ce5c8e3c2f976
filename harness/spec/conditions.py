"""The conditions that select the blocks of a test list for a machine."""

import operator
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from harness.errors import format_suggestions
from harness.spec.document import Node

Facts = Mapping[str, Any]
_BOUND_OPERATORS = {"gte": operator.ge, "lte": operator.le, "gt": operator.gt, "lt": operator.lt}
_VERSION = re.compile(r"\d+\.\d*[1-9]0+")
"""As a number, 12.10 would equal 12.1."""
_DEVICE_FACT = re.compile(
    r"accelerator|gpu|gpu_memory|system_gpu_count|compute_capability|supports_(fp8|tf32|int8)"
)


class Clause(NamedTuple):
    fact_name: str
    node: Node
    predicate: Callable[[Any], bool]


def parse_condition(condition: Node) -> list[Clause]:
    parsers = {"ranges": _parse_range, "wildcards": _parse_wildcards, "terms": _parse_terms}
    return [
        Clause(fact, node, parsers[kind](node))
        for kind, facts in condition.get_fields("a condition", parsers).items()
        for fact, node in facts.get_mapping(kind).items()
    ]


def find_unmet_clause(clauses: list[Clause], facts: Facts) -> str | None:
    """Describe the first clause that `facts` do not satisfy, or return None."""
    for fact, node, predicate in clauses:
        if fact in facts and not predicate(facts[fact]):
            return f"{node.source_location}: {fact} is {facts[fact]!r}"
    for fact, node, _ in clauses:
        # With any default, a misspelled fact could silently deselect a block.
        if fact not in facts:
            hint = format_suggestions(fact, facts)
            node.raise_error(f"unknown fact {fact!r}.{hint} Pass --perf-fact {fact}=VALUE.")
    return None


def _parse_range(node: Node) -> Callable[[Any], bool]:
    limits = []
    for name, bound in node.get_fields("a range", _BOUND_OPERATORS).items():
        if (number := _parse_number(bound.value)) is None:
            bound.raise_error(f"{name} should be a number, not {bound.data!r}.")
        limits.append((_BOUND_OPERATORS[name], number))

    def is_in_range(fact: Any) -> bool:
        value = _parse_number(fact)
        return value is not None and all(compare(value, limit) for compare, limit in limits)

    return is_in_range


def _parse_wildcards(node: Node) -> Callable[[Any], bool]:
    globs = [str(glob.value).lower() for glob in node.as_text().get_items()]
    return lambda fact: any(fnmatchcase(str(fact).lower(), glob) for glob in globs)


def _parse_terms(node: Node) -> Callable[[Any], bool]:
    values = (
        item.text if isinstance(item.value, float) else item.data for item in node.get_items()
    )
    choices = list(map(_normalize_value, values))
    return lambda fact: _normalize_value(fact) in choices


def _normalize_value(value: Any) -> float | str:
    number = _parse_number(value)
    return str(value).lower() if number is None or _VERSION.fullmatch(str(value)) else number


def _parse_number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return None


def meets_non_device_clauses(clauses: list[Clause], facts: Facts) -> bool:
    return all(
        _DEVICE_FACT.fullmatch(fact) or (fact in facts and predicate(facts[fact]))
        for fact, _, predicate in clauses
    )
