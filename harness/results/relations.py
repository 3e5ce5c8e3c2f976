"""Decide whether the results of two series measure the same thing."""

from pathlib import Path
from typing import Any

from harness.results.result import Result
from harness.results.series import NON_WORKLOAD_FIELDS

_SAMPLING_FIELDS = ("seed", "num_requests", "duration_s", "warmup")
_IGNORED_FIELDS = {*_SAMPLING_FIELDS, *NON_WORKLOAD_FIELDS} - {"concurrency"}
_PATH_FIELDS = {"model", "tokenizer", "dataset", "trace"}


def has_same_target(earlier: Result, result: Result) -> bool:
    """A workload key has only a model directory's name, and many are named `final` or `hf`."""
    if earlier.server and result.server and earlier.server != result.server:
        return False
    path = Path(result.recipe["scenario"]["model"])
    earlier_path = Path(earlier.recipe.get("scenario", {}).get("model", path))
    is_checkable = path.is_absolute() and earlier_path.exists()
    return not is_checkable or earlier_path.resolve() == path.resolve()


def differs_only_in_sampling(earlier: Result, result: Result) -> bool:
    """Return whether the workloads differ in seed, request count, duration or warm-up alone."""
    if not earlier.recipe:  # An imported result does not record its workload.
        return False
    old, new = _describe_workload(earlier), _describe_workload(result)
    # A field that only one release stores is not a difference.
    changed_fields = {name for name in old.keys() & new.keys() if old[name] != new[name]}
    return changed_fields <= _IGNORED_FIELDS and not changed_fields.isdisjoint(_SAMPLING_FIELDS)


def _describe_workload(result: Result) -> dict[str, Any]:
    fields = {**result.recipe["scenario"], **result.recipe["benchmark"]}
    for name in _PATH_FIELDS:
        if (path := Path(fields.get(name) or "")).is_absolute():  # It differs between checkouts.
            fields[name] = path.name
    return fields | {
        "gpu": result.device,
        "shared_node": result.shared_node,
        "server": (result.server, result.engine_info.command is None),
    }
