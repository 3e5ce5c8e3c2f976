"""Write a generated recipe without its hidden values."""

from copy import deepcopy
from typing import Any, NamedTuple

from harness.redaction.values import AllowList, iterate_leaves, redact_recipe
from harness.spec.document import dump_yaml, join_key


class ExportedRecipe(NamedTuple):
    text: str
    omission_note: str
    """Names the omitted fields; empty if there are none. It is also the first line of `text`."""


def export_recipe(recipe: dict[str, Any]) -> ExportedRecipe:
    """Omit each hidden value, because the engine would receive a placeholder as a value."""
    allow_list, data = AllowList(recipe.get("public_names", ())), deepcopy(recipe)
    if "description" in data:
        data["description"] = redact_recipe(recipe)["description"]
    omitted_keys = [
        path for path, value in iterate_leaves(data) if allow_list.redact(path, value) != value
    ]
    for *parents, name in omitted_keys:
        section = data
        for parent in parents:
            section = section[parent]
        del section[name]
    if not omitted_keys:
        return ExportedRecipe(dump_yaml(data), "")
    note = (
        f"Omitted because they may be secret: {', '.join(map(join_key, omitted_keys))}. "
        "Add them to the file, or export the env ones. Names in public_names are written."
    )
    return ExportedRecipe(f"# {note}\n{dump_yaml(data)}", note)
