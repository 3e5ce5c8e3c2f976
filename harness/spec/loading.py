"""Build one case outside a test list, from a recipe and overrides."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from harness.errors import InputError
from harness.redaction.text import redact_patterns
from harness.spec.case import COMMAND_LINE, Case
from harness.spec.database import RecipeDatabase
from harness.spec.document import Node, join_key
from harness.spec.layers import RecipeFile, build_case, build_file_layer, build_override_layer
from harness.spec.matrix import format_case_id
from harness.spec.settings import Settings


def load_case(
    recipe: str | Node | None,
    overrides: Mapping[str, Node],
    settings: Settings,
    defaults: Mapping[str, Node] | None = None,
) -> Case:
    """`recipe` is a name, a path or a document. Without one, `defaults` underlie `overrides`."""
    file = None
    if isinstance(recipe, Node):
        file = RecipeFile("", recipe.source_location, build_file_layer(recipe))
    elif recipe is not None:
        file = RecipeDatabase(settings).read_recipe(recipe)
    elif not overrides.keys() & {"model", "scenario.model"}:
        raise InputError("Give --recipe, or --model with --isl, --osl and --concurrency.")
    layers = [build_override_layer({} if file else defaults or {}), build_override_layer(overrides)]
    case = build_case("", file, layers, settings)
    if file and not file.source:  # With no file to name, the reproduce command sets every field.
        values = {join_key(key): node.data for key, node in file.layer.items()}
        values = {key: value for key, value in values.items() if key in case.source_locations}
        case = replace(case, overrides=values | {**case.overrides})

    labels = {key: overrides[key] for key in ("isl", "osl", "concurrency") if key in overrides}
    file_mode = file.layer.get(("benchmark", "mode")) if file else None
    if (mode := case.recipe.benchmark.mode) != (file_mode.value if file_mode else "throughput"):
        labels = {"mode": Node(mode, COMMAND_LINE)} | labels
    model = case.recipe.scenario.model
    case_id, unredacted_id = (
        format_case_id(file.name if file and file.name else Path(name).name, labels, None)
        for name in (redact_patterns(model), model)
    )
    return replace(case, id=case_id, unredacted_id=unredacted_id)
