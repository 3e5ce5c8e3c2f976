"""Compare an output with its file in tests/compatibility/expected.

After an intended change, run the test with RECIPEBENCH_UPDATE_GOLDEN=1 and review the diff.
An added key is compatible. A renamed or removed key breaks users' scripts and stored histories.
"""

import difflib
import json
import os
from pathlib import Path

import pytest
import yaml

EXPECTED_DIRECTORY = Path(__file__).parent / "compatibility/expected"
PROSE_KEYS = {
    "changes",
    "description",
    "error",
    "notes",
    "reason",
    "recommendation",
    "troubleshoot",
    "uncovered",
}


def assert_matches_golden(name, data, *, updatable=True):
    """Ignore the order of keys, and the digits of a float after the sixth."""
    path = EXPECTED_DIRECTORY / f"{name}.yaml"
    data = json.loads(json.dumps(data), parse_float=lambda text: float(f"{float(text):.6g}"))
    actual = _format_yaml(data)
    if updatable and os.environ.get("RECIPEBENCH_UPDATE_GOLDEN"):
        path.write_text(actual)
    expected = _format_yaml(yaml.safe_load(path.read_text()))
    if actual != expected:
        diff = difflib.unified_diff(
            expected.splitlines(), actual.splitlines(), path.name, "actual", lineterm=""
        )
        pytest.fail("\n".join([*diff, "", __doc__ if updatable else ""]), pytrace=False)


def describe_types(data):
    """Replace each scalar by its type, and each list by the distinct types of its items."""
    if isinstance(data, dict):
        return {key: describe_types(value) for key, value in data.items()}
    if isinstance(data, list):
        items = [describe_types(item) for item in data]
        return [item for index, item in enumerate(items) if item not in items[:index]]
    return None if data is None else f"<{type(data).__name__}>"


def group_keys_by_type(mapping):
    """Return a shorter form of `describe_types` for a flat mapping."""
    groups = {}
    for key, value in sorted(mapping.items()):
        groups.setdefault(f"<{type(value).__name__}>", []).append(key)
    return groups


def mask_values(data, *keys):
    """Apply `describe_types` to the values of `keys` and `PROSE_KEYS`, at any depth."""
    if isinstance(data, list):
        return [mask_values(item, *keys) for item in data]
    if not isinstance(data, dict):
        return data
    masked = {}
    for key, value in data.items():
        if key in PROSE_KEYS and isinstance(value, list):
            masked[key] = "<list>"  # The number of messages varies too.
        elif key in PROSE_KEYS or key in keys:
            masked[key] = describe_types(value)
        else:
            masked[key] = mask_values(value, *keys)
    return masked


def _format_yaml(data):
    return yaml.safe_dump(data, default_flow_style=None, width=96, allow_unicode=True)
