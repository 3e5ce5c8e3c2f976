"""Find the recipe for a scenario."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from harness.errors import InputError
from harness.spec.case import Case
from harness.spec.gpus import normalize_gpu_name
from harness.spec.settings import Settings

_MAX_SUGGESTIONS = 5
# A different model outweighs a different GPU, which outweighs a factor of 2 in a numeric field.
_MODEL_DISTANCE = 100
_NAME_DISTANCE = 2


def get_scenario_key(case: Case) -> dict[str, Any]:
    scenario = case.recipe.scenario
    return {
        "engine": case.recipe.engine,
        "model": scenario.model,
        "gpu": scenario.gpu,
        "num_gpus": case.recipe.num_gpus,
        "isl": scenario.target_isl,
        "osl": scenario.target_osl,
        "concurrency": scenario.target_concurrency,
    }


def normalize_field(field: str, value: Any, settings: Settings) -> Any:
    if field == "model":
        return settings.aliases.get(str(value), str(value)).lower()
    return normalize_gpu_name(str(value)) if field == "gpu" else value


def find_matching_case(cases: Sequence[Case], query: Mapping[str, Any], settings: Settings) -> Case:
    """Return the only case that matches `query`. A GPU-specific recipe outranks a generic one."""
    keys = {case.id: get_scenario_key(case) for case in cases}
    distances = {id: _compute_distances(key, query, settings) for id, key in keys.items()}
    matches = [case for case in cases if not distances[case.id]]
    if "gpu" in query:
        matches = [case for case in matches if case.recipe.scenario.gpu] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        lines = [f"{len(matches)} recipes match. Narrow the search, or select one by name:"]
        fields = keys[matches[0].id]
        differing = [name for name in fields if len({keys[case.id][name] for case in matches}) > 1]
        for case in matches:
            values = ", ".join(f"{name} {keys[case.id][name]}" for name in differing)
            lines.append(f"{case.id}: {values or 'the same scenario'}")
    else:
        lines = ["No recipe matches. The nearest:"]
        for id in sorted(keys, key=lambda id: sum(distances[id].values()))[:_MAX_SUGGESTIONS]:
            differences = (f"{name} {keys[id][name]}, not {query[name]}" for name in distances[id])
            lines.append(f"{id}: {'; '.join(differences)}")
    raise InputError("\n  ".join(lines))


def _compute_distances(
    key: Mapping[str, Any], query: Mapping[str, Any], settings: Settings
) -> dict[str, float]:
    """Return a distance for each field in which `key` differs from `query`."""
    distances: dict[str, float] = {}
    for field in query:
        actual, requested = (normalize_field(field, side[field], settings) for side in (key, query))
        if actual == requested or (field == "gpu" and not key[field]):
            continue
        if field == "model":
            similarity = difflib.SequenceMatcher(None, actual, requested).ratio()
            distances[field] = _MODEL_DISTANCE * (2 - similarity)
        else:
            is_numeric = isinstance(actual, int)
            distances[field] = abs(math.log2(actual / requested)) if is_numeric else _NAME_DISTANCE
    return distances
