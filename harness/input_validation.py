"""The pre-launch checks that stop a whole run. Collection runs them, so they import little."""

from collections.abc import Iterable

from harness.engines.commits import get_configured_commit
from harness.errors import InputError
from harness.results.gate import validate_gate
from harness.sizing.overrides import parse_memory_override
from harness.spec.case import Case, ListEntry
from harness.spec.recipe import BUILTIN_ENGINES, Recipe
from harness.spec.settings import Settings


def validate_entries(entries: Iterable[ListEntry], settings: Settings) -> None:
    """Raise InputError for a mistake that should prevent a whole run, before it starts."""
    get_configured_commit()
    for name in settings.engines:
        _validate_engine_name(name, settings, "recipebench_engines")
    for name in settings.memory:
        _validate_engine_name(name, settings, "recipebench_memory")
        parse_memory_override(name, settings)
    for case in (entry for entry in entries if isinstance(entry, Case)):
        try:
            validate_recipe(case.recipe, settings)
        except InputError as error:
            raise InputError(case.add_source_location(error)) from None


def validate_recipe(recipe: Recipe, settings: Settings) -> None:
    """Check the names that the recipe's schema cannot: engines and gated metrics."""
    _validate_engine_name(recipe.engine, settings, "engine")
    for name in recipe.engine_options:
        _validate_engine_name(name, settings, f"engine_options.{name}")
    validate_gate(recipe)


def _validate_engine_name(name: str, settings: Settings, field_path: str) -> None:
    if name not in BUILTIN_ENGINES:
        from harness.engines.registry import get_adapter

        get_adapter(name, settings, field_path)
