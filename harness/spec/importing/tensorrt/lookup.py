"""Import `lookup.yaml`, whose entries each name a scenario and a flat file of engine options."""

from collections.abc import Iterator
from pathlib import Path

from harness.spec.document import Node, read_yaml
from harness.spec.gpus import normalize_gpu_name
from harness.spec.importing.imported import (
    DISAGGREGATED_REASON,
    ImportedRecipe,
    SkippedImport,
    describe_fields,
    pop_fields,
    require_field,
)
from harness.spec.layers import build_override_layer

_SCENARIO_KEYS = {
    "model": "scenario.model",
    "num_gpus": "scenario.num_gpus",
    "isl": "scenario.target_isl",
    "osl": "scenario.target_osl",
    "concurrency": "scenario.target_concurrency",
}


def import_lookup(document: Node, path: Path) -> Iterator[ImportedRecipe | SkippedImport]:
    for entry in document.get_items():
        fields = dict(entry.get_mapping("an entry"))
        config = _find_config_file(require_field(entry, "an entry", "config_path"), path)
        if "disagg" in fields and fields.pop("disagg").value:
            yield SkippedImport(entry.source_location, DISAGGREGATED_REASON)
        elif config is None:
            yield SkippedImport(entry.source_location, "the file that config_path names is missing")
        else:
            name, gpus = _build_recipe_name(entry, config), _pop_gpu_names(fields)
            scenario = pop_fields(fields, _SCENARIO_KEYS)
            layer = build_override_layer(scenario | {"llm_api_options": read_yaml(config)})
            metadata = describe_fields(fields)
            yield ImportedRecipe(name, entry.source_location, layer, metadata, gpus=gpus)


def import_options(document: Node, path: Path) -> Iterator[ImportedRecipe]:
    layer = build_override_layer({"llm_api_options": document})
    yield ImportedRecipe(path.stem, document.source_location, layer)


def _find_config_file(node: Node, lookup: Path) -> Path | None:
    """Resolve `config_path` against the repository root, which is an ancestor of `lookup`."""
    path = Path(str(node.value))
    if path.is_absolute() or ".." in path.parts:
        node.raise_error(f"config_path {path} should be relative to the repository, without '..'.")
    return next(filter(Path.is_file, (root / path for root in lookup.resolve().parents)), None)


def _pop_gpu_names(fields: dict[str, Node]) -> tuple[str, ...]:
    node = fields.pop("gpu", None) or fields.pop("gpu_compatibility", None)
    names = [name.strip() for name in str((node and node.value) or "Any").split(",")]
    return () if names == ["Any"] else tuple(names)


def _build_recipe_name(entry: Node, config: Path) -> str:
    model = str(require_field(entry, "an entry", "model").value).rpartition("/")[2].lower()
    fields = entry.data
    if not fields.keys() >= {"gpu", *_SCENARIO_KEYS}:
        return f"{model}-{config.stem}"
    name = "{}-{num_gpus}x{}-isl{isl}-osl{osl}-c{concurrency}"
    profile = f"-{fields['profile']}" if fields.get("profile") else ""
    return name.format(model, normalize_gpu_name(str(fields["gpu"])), **fields) + profile
