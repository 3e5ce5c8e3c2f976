"""Merge a recipe's layers, in increasing precedence: its file, a list's overrides, flags."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.errors import CaseSkippedError, InputError
from harness.redaction.text import Redactor
from harness.redaction.values import DIGEST_PLACEHOLDER, AllowList, KeyPath, is_free_form
from harness.spec.benchmark import EXCLUSIVE_KEYS, LENGTH_SOURCES, Benchmark
from harness.spec.case import COMMAND_LINE, Case, format_location
from harness.spec.data_limits import check_depth
from harness.spec.document import Node, format_key_hint, is_env_key, join_key, parse_yaml, split_key
from harness.spec.options import EngineOptions
from harness.spec.recipe import Recipe
from harness.spec.section import ENGINE_OPTIONS_PLACEHOLDER, FieldError
from harness.spec.settings import Settings
from harness.spec.synonyms import SYNONYMS

Layer = dict[KeyPath, Node]
"""Leaf values, by their key path in a recipe."""

_BENCHMARK_FIELDS = Benchmark.model_fields
SHORT_NAMES = {
    "model": ["scenario.model"],
    "gpu": ["scenario.gpu"],
    "num_gpus": ["scenario.num_gpus"],
    "isl": ["scenario.target_isl"],
    "osl": ["scenario.target_osl"],
    **{name: [f"benchmark.{name}"] for name in _BENCHMARK_FIELDS},
    "concurrency": ["scenario.target_concurrency", "benchmark.concurrency"],
}
_OVERRIDE_NAMES = Recipe.model_fields | SHORT_NAMES
NULLABLE_KEYS = Recipe.model_fields.keys() - {"engine", "buckets", "evidence"}
_MODEL_KEY = ("scenario", "model")
PATH_KEYS = (_MODEL_KEY, *(("benchmark", name) for name in ("tokenizer", "dataset", "trace")))
_TEXT_KEYS = {
    *PATH_KEYS,
    *(("description",), ("public_names",), ("scenario", "gpu"), ("benchmark", "server_name")),
    ("output_check", "reference_name"),
}
_TEXT_OPTION = re.compile(r"(revision|name|model|tokenizer|path|dir|version)$")
"""Engine options whose value is text, even if it looks like a decimal: 1.10, or a hash 12e345."""
_SECTION_KEYS = {
    *(("benchmark", name) for name in ("timeouts", "headers", "extra_body")),
    *(("buckets", "prompt"), ("buckets", "decode"), ("gate", "tolerances")),
    ("llm_api_options", "kv_cache_config"),
}
"""The nested sections that cannot be null."""
_EXCLUSIVE_GROUPS = [
    *([("benchmark", name) for name in group] for group in EXCLUSIVE_KEYS),
    [("scenario", "target_isl"), ("benchmark", "isl_range")],
    [("scenario", "target_osl"), ("benchmark", "osl_range")],
]
_OPTION_KEYS: Mapping[KeyPath, KeyPath] = {
    ("llm_api_options", name): ("llm_api_options", *synonym.option.split("."))
    for name, synonym in SYNONYMS.items()
}
"""For the key of each synonym, the key of the option that it replaces."""
_ENFORCE_EAGER = ("llm_api_options", "enforce_eager")


class RecipeFile(NamedTuple):
    source: str
    """The `--recipe` argument that selects it."""
    source_location: str
    layer: Layer
    name: str = ""
    """The prefix of its case ids."""
    needs_alias: bool = False
    """Whether its model is TensorRT-LLM's name for a private directory, not a hub id."""


def build_file_layer(document: Node) -> Layer:
    sections = document.get_mapping("a recipe")
    return _build_layer(((name,), node) for name, node in sections.items())


def build_override_layer(overrides: Mapping[str, Node]) -> Layer:
    """Overrides may be nested like a recipe, dotted (`benchmark.seed`) or short (`isl`)."""
    for name, node in overrides.items():
        if (head := name.partition(".")[0]) not in _OVERRIDE_NAMES:
            raise _build_error(
                node, f"{head}: unknown key.{format_key_hint(head, _OVERRIDE_NAMES)}"
            )
    return _build_layer(
        (split_key(f"{prefix}{dot}{suffix}"), node)
        for name, node in overrides.items()
        for head, dot, suffix in [name.partition(".")]
        for prefix in SHORT_NAMES.get(head, [head])
    )


def parse_assignments(assignments: Sequence[str], flag: str) -> dict[str, Node]:
    """Parse the `KEY=VALUE` arguments of `flag`. Each value is YAML."""
    parsed = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"{flag} {assignment}: should read KEY=VALUE.")
        node = Node(text, "") if is_env_key(key) else parse_yaml(text, f"{flag} {key}")
        parsed[key] = node.replace_locations(COMMAND_LINE)
    return parsed


def parse_facts(assignments: Sequence[str], flag: str) -> dict[str, Any]:
    """Like `parse_assignments`, but a decimal stays text, because it may be a version."""
    nodes = parse_assignments(assignments, flag).items()
    return {name: node.text if isinstance(node.value, float) else node.data for name, node in nodes}


def build_case(
    id: str, recipe_file: RecipeFile | None, overrides: Sequence[Layer], settings: Settings
) -> Case:
    values = dict(recipe_file.layer) if recipe_file else {}
    for layer in filter(None, overrides):
        values = apply_layer(layer, values)
    for key in PATH_KEYS:
        if key in values and isinstance(text := values[key].value, str):
            name = settings.aliases.get(text, text) if key == _MODEL_KEY else text
            location = values[key].source_location
            values[key] = Node(_resolve_path(name, location, settings), location)
    recipe = _validate_recipe(values, recipe_file.source_location if recipe_file else COMMAND_LINE)
    if recipe_file and recipe_file.needs_alias:
        _require_alias(recipe.scenario.model, recipe_file, settings)
    overridden = {key: values[key] for layer in overrides for key in layer if key in values}
    _reject_unused_lengths(recipe, overridden)
    return Case(
        id=id,
        recipe=recipe,
        source=recipe_file.source if recipe_file else None,
        overrides={join_key(key): node.data for key, node in overridden.items()},
        source_locations=_collect_source_locations(values, recipe),
    )


def apply_overrides(case: Case, overrides: Mapping[str, Node], settings: Settings) -> Case:
    """Return `case` with one more layer, and the same id."""
    document = Node.from_data(case.recipe.model_dump(mode="json", exclude_unset=True), COMMAND_LINE)
    file = RecipeFile("", COMMAND_LINE, build_file_layer(document))
    new_case = build_case("", file, [build_override_layer(overrides)], settings)
    locations = case.source_locations.items()
    return replace(
        case,
        recipe=new_case.recipe,
        overrides={**case.overrides, **new_case.overrides},
        source_locations={key: value for key, value in locations if key not in new_case.overrides},
    )


def _collect_source_locations(values: Layer, recipe: Recipe) -> dict[str, str]:
    """Map each dotted field to its location. An option inherits that of a merged synonym."""
    locations = {join_key(key): node.source_location for key, node in values.items()}
    for key in values.keys() & _OPTION_KEYS.keys():
        if key[-1] not in recipe.llm_api_options.model_fields_set:
            locations.setdefault(join_key(_OPTION_KEYS[key]), values[key].source_location)
    return locations


def _build_layer(entries: Iterable[tuple[KeyPath, Node]]) -> Layer:
    layer: Layer = {}
    for prefix, tree in entries:
        for raw_key, leaf in _iter_leaves(prefix, tree):
            check_depth(len(key := raw_key), format_location(leaf.source_location))
            if len(key) > 1 and key[0] == "scenario" and key[1] in _BENCHMARK_FIELDS:
                key = ("benchmark", *key[1:])
            if key == ("output_check",) and isinstance(leaf.value, bool):
                key = ("output_check", "enabled")
            is_text = isinstance(leaf.value, float) and _TEXT_OPTION.search(key[-1])
            node = leaf.as_text() if is_text or key in _TEXT_KEYS else leaf
            if key in layer and layer[key].data != node.data:
                first_location = layer[key].source_location
                node.raise_error(f"{'.'.join(raw_key)} contradicts {first_location}. Keep one.")
            layer[key] = node
    return layer


def _iter_leaves(key: KeyPath, node: Node) -> Iterator[tuple[KeyPath, Node]]:
    if isinstance(node.value, dict) and node.value:
        for name, child in node.value.items():
            yield from _iter_leaves((*key, name), child)
    elif not _is_empty_section(key, node):
        yield key, node


def _is_empty_section(key: KeyPath, node: Node) -> bool:
    if len(key) == 1:
        return key[0] in NULLABLE_KEYS and node.value in (None, "", {})
    if node.value is not None or len(key) > 2:
        return False
    is_passthrough = key[0] == "llm_api_options" and key[1] not in EngineOptions.model_fields
    return (
        key in _SECTION_KEYS or key[0] == "engine_options" or (is_passthrough and node.text == "")
    )


def apply_layer(layer: Layer, base_layer: Layer) -> Layer:
    """Merge `layer` over `base_layer`, dropping each key's ancestors, descendants and conflicts."""
    targets = {_OPTION_KEYS.get(key, key) for key in layer}
    # `enforce_eager: false` replaces `cuda_graph_config: null`, but keeps the graph sizes.
    subtrees = {
        _OPTION_KEYS.get(key, key)
        for key, node in layer.items()
        if node.value or key != _ENFORCE_EAGER
    }
    parents = {key[:length] for key in targets for length in range(1, len(key))}
    enabled_keys = {key for key, node in layer.items() if node.value}
    exclusive_groups = (group for group in _EXCLUSIVE_GROUPS if not enabled_keys.isdisjoint(group))
    conflicts = parents.union(*exclusive_groups)
    sections = {key[0] for key in layer}

    def is_replaced(key: KeyPath) -> bool:
        target = _OPTION_KEYS.get(key, key)
        return (
            target in conflicts
            or (target in targets and key not in layer)
            or any(target[:length] in subtrees for length in range(1, len(target)))
        )

    inherited = {
        key: node
        for key, node in base_layer.items()
        if key[0] not in sections or not is_replaced(key)
    }
    return inherited | layer


def _resolve_path(name: str, location: str, settings: Settings) -> str:
    """Resolve `name` relative to the file at `location`, the root or the working directory."""
    # pathlib would take a quarter of the time that a long list needs to load.
    file_directory = os.path.dirname(location.rpartition(":")[0])  # noqa: PTH120
    for directory in (file_directory, settings.root, "") if name else ():
        path = os.path.join(directory, os.path.expanduser(name))  # noqa: PTH111, PTH118
        if os.access(path, os.F_OK):
            return os.path.realpath(path)
    return name


def _require_alias(model: str, file: RecipeFile, settings: Settings) -> None:
    node = file.layer.get(_MODEL_KEY)
    if node and model == node.value and "/" not in model and model not in settings.aliases:
        raise CaseSkippedError(
            f"Unknown model {model!r}. Define an alias in pytest's configuration: "
            f"recipebench_models = {model} = HUB_ID_OR_DIRECTORY"
        )


def _reject_unused_lengths(recipe: Recipe, overrides: Layer) -> None:
    for source in LENGTH_SOURCES:
        # Whether a dataset's rows take the target OSL is known only after reading them.
        for name in ("target_isl",) if source == "dataset" else ("target_isl", "target_osl"):
            if getattr(recipe.benchmark, source) and (node := overrides.get(("scenario", name))):
                raise _build_error(node, f"{name} has no effect: the {source} defines the lengths.")


def _build_error(node: Node, message: str) -> InputError:
    return InputError(f"{format_location(node.source_location)}: {message}")


def unflatten_layer(layer: Layer) -> dict[str, Any]:
    tree: dict[str, Any] = {"scenario": {}}
    for key, node in layer.items():
        branch = tree
        for name in key[:-1]:
            if not isinstance(branch := branch.setdefault(name, {}), dict):
                raise _build_error(node, f"{name} is set twice. Keep one.")
        branch[key[-1]] = node.data
    return tree


def _validate_recipe(values: Layer, location: str) -> Recipe:
    tree = unflatten_layer(values)
    for key, node in values.items():
        if is_free_form(key) and DIGEST_PLACEHOLDER.search(str(node.value)):
            raise _build_error(node, f"{join_key(key)}: is a redaction placeholder. Set its value.")
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        lines = [_format_validation_error(details, values, location) for details in error.errors()]
        (allow_list := AllowList()).redact((), tree)
        message = Redactor(allow_list.hidden_values).redact("\n".join(lines[:10]))
        raise InputError(message) from None


def _format_validation_error(details: ErrorDetails, values: Layer, location: str) -> str:
    key = tuple(str(part) for part in details["loc"] if part != "[key]")
    cause = details.get("ctx", {}).get("error")
    value = AllowList().redact(key, details["input"])
    if isinstance(cause, FieldError):
        key, message = (*key, *str(cause.key).split(".")), str(cause)
        if (engine := values.get(("engine",))) and engine.value != "embedded":
            message = message.replace(ENGINE_OPTIONS_PLACEHOLDER, f"engine_options.{engine.value}")
    elif details["type"] == "missing":
        message = "is required."
    elif details["type"] in ("model_type", "dict_type"):
        message = f"should be lines of 'key: value', not {value!r:.60}."
    else:
        rule = str(cause or details["msg"]).removeprefix("Input ").rstrip(".")
        message = f"{rule} (found {value!r:.60})."
        if details["type"].endswith("_parsing") and details["type"] != "bool_parsing":
            message += " Write plain digits, such as 8192 or 0.9."
    key = next((path for path in values if _OPTION_KEYS.get(path) == key), key)
    related_nodes = (node for path, node in values.items() if path[: len(key)] == key[: len(path)])
    location = next(related_nodes, Node(None, location)).source_location
    return f"{format_location(location)}: {'.'.join(key)}: {message}"
