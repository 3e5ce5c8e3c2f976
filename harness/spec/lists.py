"""Read a test list into the cases that it selects for a machine."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from harness.errors import CaseSkippedError, InputError, format_suggestions
from harness.redaction.values import AllowList
from harness.spec.case import Case, DeselectedCase, ListEntry, SkippedCase
from harness.spec.conditions import (
    Clause,
    Facts,
    find_unmet_clause,
    meets_non_device_clauses,
    parse_condition,
)
from harness.spec.database import RecipeDatabase, derive_case_name
from harness.spec.document import Node, read_yaml
from harness.spec.gpus import normalize_gpu_name
from harness.spec.layers import RecipeFile, build_case, build_override_layer
from harness.spec.lines import ListLine, parse_line, read_lines
from harness.spec.matrix import HIDDEN_LABEL, MAX_CASES, expand_matrix, format_case_id
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings

Overrides = Mapping[str, Node]
_RecipeOrSkip = RecipeFile | SkippedCase
_YAML_LINE = re.compile(r"""[-\[{%"']|[^\s(]+\s*:(\s|$)""")
_ENTRY_KEYS = ("recipe", "name", "overrides", "matrix")
_TIMEOUT_KEY = "benchmark.timeouts.case_s"


@dataclass(frozen=True)
class ListOptions:
    """The machine facts, flags and waives that apply to a list."""

    facts: Facts | None = None
    """None selects every block; two blocks may then contain cases with the same id."""
    flags: Overrides = field(default_factory=dict)
    waives_path: Path | None = None
    has_vanished: Callable[[DeselectedCase], bool] | None = None
    """Selects the cases to keep among those that only the machine's devices deselect."""


class _MatrixPoint(NamedTuple):
    """One combination of a list entry's recipes and matrix."""

    id: str
    unredacted_id: str
    listed_id: str
    """The id without the effect of flags, by which `read_case` finds it."""
    line_number: str


def read_list(path: Path, settings: Settings, options: ListOptions) -> list[ListEntry]:
    """Return the selected entries. Unselected blocks, such as a GPU's, are validated too."""
    reader = _ListReader(path, settings, options)
    entries_by_id: dict[str, list[tuple[ListEntry, Node, list[Clause]]]] = defaultdict(list)
    deselected_by_id: dict[str, list[DeselectedCase]] = defaultdict(list)
    unmet_clauses = []
    # Count all cases before building any, so that a list above MAX_CASES is rejected quickly.
    blocks = [
        (clauses, tests, [(f, node) for node in tests for _, f in reader.iter_factories(node)])
        for clauses, tests in _iter_blocks(path)
    ]
    for clauses, tests, factories in blocks:
        entries = [(build(), node) for build, node in factories]
        reason = None if options.facts is None else find_unmet_clause(clauses, options.facts)
        if options.has_vanished and meets_non_device_clauses(clauses, options.facts or {}):
            deselected = [(entry, reason) for entry, _ in entries if reason]
            for entry, cause in (*deselected, *reader.iter_other_platform_entries(tests)):
                if isinstance(entry, Case) and not entry.expected_failure:
                    deselected_by_id[entry.id].append(_deselect_case(entry, cause))
                    entries_by_id.setdefault(entry.id, [])  # Shards depend on the order.
        if reason:
            unmet_clauses.append(reason)
            continue
        for entry, node in entries:
            same_id_entries = entries_by_id[entry.id]
            if any(_is_duplicate(entry, other) for other, _, _ in same_id_entries):
                continue
            for _, other_node, condition in same_id_entries:
                if options.facts is not None or condition is clauses or not (condition and clauses):
                    location = other_node.source_location
                    node.raise_error(f"{location} has another case {entry.id}. Give one a name.")
            same_id_entries.append((entry, node, clauses))
    selected: list[ListEntry] = []
    for id, group in entries_by_id.items():
        vanished = islice(filter(options.has_vanished, deselected_by_id[id]), 1)
        selected += [entry for entry, _, _ in group] or vanished
    if not selected:
        details = "\n  ".join([" for this machine:", *unmet_clauses]) if unmet_clauses else "."
        raise InputError(f"{path} has no tests{details}")
    return selected


def _deselect_case(case: Case, cause: str) -> DeselectedCase:
    reason = f"The list deselects it: {cause}."
    return DeselectedCase(case.id, reason, unredacted_id=case.unredacted_id, case=case)


def read_case(path: Path, selector: str, settings: Settings, flags: Overrides) -> Case:
    """Return the case with the id `selector`, or `ID@LINE`, whatever the list's conditions."""
    reader = _ListReader(path, settings, ListOptions(flags=flags))
    nodes = [node for _, tests in _iter_blocks(path) for node in tests]
    factories = [factory for node in nodes for factory in reader.iter_factories(node)]
    matches = [
        (point, build())
        for point, build in factories
        if selector in (point.listed_id, f"{point.listed_id}@{point.line_number}")
    ]
    if not matches:
        hint = format_suggestions(selector, {point.listed_id for point, _ in factories})
        raise InputError(f"{path} has no case {selector!r}.{hint}")
    _, entry = matches[0]
    if not all(_is_duplicate(other, entry) for _, other in matches):
        choices = ", ".join(f"{selector}@{point.line_number}" for point, _ in matches)
        raise InputError(f"{path} has several cases {selector!r}. Pass one of: {choices}.")
    if isinstance(entry, SkippedCase):
        raise InputError(f"{path} skips {selector}: {entry.reason}")
    return entry


def is_test_list(path: Path) -> bool:
    """Return whether a file, valid or not, is a test list rather than a recipe."""
    if _read_plain_lines(path):
        return True
    if isinstance(root := read_yaml(path).value, dict):
        return root.keys().isdisjoint(Recipe.model_fields)
    return isinstance(root, list)


def _read_plain_lines(path: Path) -> list[Node] | None:
    """Return the lines of a plain-text list, which YAML would fold into one; None for YAML."""
    lines = [line for line in read_lines(path) if line.value != "---"]
    return None if lines and _YAML_LINE.match(str(lines[0].value)) else lines


def _is_duplicate(entry: ListEntry, first: ListEntry) -> bool:
    """Return whether two entries are the same test. Their TIMEOUT markers may differ."""
    if not (isinstance(entry, Case) and isinstance(first, Case)):
        return type(entry) is type(first)
    key, other_key = ((case.source, {**case.overrides, _TIMEOUT_KEY: 0}) for case in (entry, first))
    return key == other_key or entry.recipe == first.recipe


def _iter_blocks(path: Path) -> Iterator[tuple[list[Clause], list[Node]]]:
    if (lines := _read_plain_lines(path)) is not None:
        yield [], lines
        return
    for item in _get_top_level_items(read_yaml(path)):
        if isinstance(item.value, dict) and item.value.keys() & {"condition", "tests"}:
            block = item.get_fields("a block", ("condition", "tests"))
            tests = block.get("tests") or item.raise_error("the block has no `tests`.")
            clauses = parse_condition(block["condition"]) if "condition" in block else []
            yield clauses, tests.get_items()
        else:
            yield [], [item]


def _get_top_level_items(document: Node) -> list[Node]:
    """Return the blocks and entries at the top level, or under any key except `version`."""
    root = document.value
    if not isinstance(root, dict) or root.keys() & {"tests", "condition", "recipe"}:
        return document.get_items()
    if "scenario" in root:
        document.raise_error("this is a recipe. A test list names recipes, one on each line.")
    return [item for name, node in root.items() if name != "version" for item in node.get_items()]


class _ListReader:
    """Expands the nodes of a list into entries."""

    def __init__(self, path: Path, settings: Settings, options: ListOptions) -> None:
        self._path = path
        self._settings = settings
        self._options = options
        self._database = RecipeDatabase(settings)
        self._flag_layer = build_override_layer(options.flags)
        self._case_count = 0
        self._listed_id_counts: Counter[str] = Counter()
        self._unredacted_ids: dict[str, list[str]] = defaultdict(list)
        is_named = path.absolute().parent == settings.root.absolute() / "test_lists"
        self._list_name = path.name if is_named else str(path.absolute())
        self._waives: dict[str, list[ListLine]] = defaultdict(list)
        waive_lines = read_lines(options.waives_path) if options.waives_path else []
        for waive in map(parse_line, waive_lines):
            if self._matches_platform(waive):
                self._waives[derive_case_name(waive.reference)].append(waive)

    def iter_factories(self, node: Node) -> Iterator[tuple[_MatrixPoint, Callable[[], ListEntry]]]:
        line, fields = _parse_entry(node)
        if line.reference.startswith(("```", "%", "<%")) or "${" in line.reference:
            node.raise_error("Markdown fences and Mako templates are not supported. Remove them.")
        if self._options.facts is not None and not self._matches_platform(line):
            return
        null_node = Node(None, node.source_location)
        configured_name = fields.get("name", null_node).get_text("name")
        entry_name = configured_name or derive_case_name(line.reference)
        overrides = fields.get("overrides", null_node).get_mapping("overrides")
        recipes = self._select_recipes(entry_name, [line, *self._waives[entry_name]])
        for recipe in recipes:
            name = recipe.id if isinstance(recipe, SkippedCase) else recipe.name
            if configured_name:
                name = configured_name if len(recipes) == 1 else f"{configured_name}-{name}"
            for axes in expand_matrix(fields.get("matrix", null_node)):
                self._case_count += 1
                if self._case_count > MAX_CASES:
                    node.raise_error(f"the list has more than {MAX_CASES:,} cases. Split it.")
                allow_list = _build_allow_list(recipe, overrides | axes)
                id_fields = axes if configured_name else overrides | axes
                point = self._build_point(name, id_fields, allow_list, node)
                keys = dict.fromkeys((point.id, point.unredacted_id, name, entry_name))
                lines = [line, *chain(*(self._waives[key] for key in keys))]
                yield point, partial(self._build_entry, point, recipe, lines, overrides, axes)

    def iter_other_platform_entries(self, nodes: Sequence[Node]) -> Iterator[tuple[ListEntry, str]]:
        """Yield the valid entries that a `full:GPU/` prefix deselects, each with the cause."""
        for node in nodes:
            if not self._matches_platform(line := _parse_entry(node)[0]):
                with suppress(InputError):
                    for _, build in self._unconditional_reader.iter_factories(node):
                        yield build(), f"{node.source_location}: it is for {line.platform}"

    @cached_property
    def _unconditional_reader(self) -> "_ListReader":
        return _ListReader(self._path, self._settings, replace(self._options, facts=None))

    def _build_point(
        self, name: str, overrides: Overrides, allow_list: AllowList, node: Node
    ) -> _MatrixPoint:
        ids = listed_id, _ = self._build_ids(name, overrides, allow_list)
        if not overrides.keys().isdisjoint(flags := self._options.flags):
            unflagged = {key: value for key, value in overrides.items() if key not in flags}
            ids = self._build_ids(name, unflagged, allow_list)
        self._listed_id_counts[listed_id] += 1
        return _MatrixPoint(*ids, listed_id, line_number=node.source_location.rpartition(":")[2])

    def _build_ids(self, name: str, overrides: Overrides, allow_list: AllowList) -> tuple[str, str]:
        """Return the id and the unredacted id. Ids whose short digests collide are numbered."""
        id = format_case_id(name, overrides, allow_list)
        if HIDDEN_LABEL not in id:
            return id, id
        unredacted_id, collisions = format_case_id(name, overrides, None), self._unredacted_ids[id]
        if unredacted_id not in collisions:
            collisions.append(unredacted_id)
        index = collisions.index(unredacted_id)
        return f"{id[:-1]}-{index + 1}]" if index else id, unredacted_id

    def _select_recipes(self, name: str, lines: list[ListLine]) -> Sequence[_RecipeOrSkip]:
        # A waived test is not resolved: its recipe may be deleted, or its id in an older format.
        if waived := _find_waiver(name, lines):
            return [waived]
        reference, location = lines[0].reference, lines[0].source_location
        try:
            return self._database.select_recipes(reference, location, self._path.parent)
        except CaseSkippedError as reason:
            return [SkippedCase(name, str(reason))]
        except InputError as error:
            raise InputError(f"{location}: {error}", error.field_path) from None

    def _build_entry(
        self,
        point: _MatrixPoint,
        recipe: _RecipeOrSkip,
        lines: list[ListLine],
        *overrides: Overrides,
    ) -> ListEntry:
        id, unredacted_id = point.id, point.unredacted_id
        if waived := _find_waiver(id, lines):
            return replace(waived, unredacted_id=unredacted_id)
        if isinstance(recipe, SkippedCase):
            return replace(recipe, id=id, unredacted_id=unredacted_id)
        limits = [Node(line.timeout_s, line.source_location) for line in lines if line.timeout_s]
        timeouts = [{_TIMEOUT_KEY: node} for node in limits]
        layers = [*map(build_override_layer, (*overrides, *timeouts)), self._flag_layer]
        try:
            case = build_case(id, recipe, layers, self._settings)
        except CaseSkippedError as reason:
            return SkippedCase(id, str(reason), unredacted_id=unredacted_id)
        is_unique = self._listed_id_counts[point.listed_id] == 1
        selector = point.listed_id if is_unique else f"{point.listed_id}@{point.line_number}"
        return replace(
            case,
            unredacted_id=unredacted_id,
            source_arguments=("--test-list", self._list_name, "--case", selector),
            expected_failure=next(filter(None, (line.expected_failure for line in lines)), None),
            is_isolated=any(line.is_isolated for line in lines),
        )

    def _matches_platform(self, line: ListLine) -> bool:
        if line.platform is None:
            return True
        facts = self._options.facts or {}
        capability = round(10 * float(facts.get("compute_capability") or 0))
        platforms = (normalize_gpu_name(str(facts.get("gpu", ""))), f"sm{capability}")
        return normalize_gpu_name(line.platform) in platforms


def _build_allow_list(recipe: _RecipeOrSkip, overrides: Overrides) -> AllowList:
    """Read `public_names` from the layers, because a case id is needed before validation."""
    layer = recipe.layer if isinstance(recipe, RecipeFile) else {}
    names = overrides.get("public_names") or layer.get(("public_names",))
    return AllowList(str(name.value) for name in (names.as_text().get_items() if names else ()))


def _parse_entry(node: Node) -> tuple[ListLine, dict[str, Node]]:
    if isinstance(node.value, list | None):
        node.raise_error("an entry should be a recipe's name or path, or have the key `recipe`.")
    if not isinstance(node.value, dict):
        return parse_line(node), {}
    fields = node.get_fields("an entry", _ENTRY_KEYS)
    if "recipe" not in fields or not fields["recipe"].get_text("recipe"):
        node.raise_error("the entry has no `recipe`.")
    return parse_line(fields["recipe"]), fields


def _find_waiver(id: str, lines: list[ListLine]) -> SkippedCase | None:
    reason = next((line.skip_reason for line in lines if line.skip_reason), None)
    return SkippedCase(id, reason, is_waived=True) if reason else None
