"""Import a recipe in any of the draft layouts of TensorRT-LLM's recipe system."""

from collections.abc import Iterator
from pathlib import Path

from harness.spec.document import Node
from harness.spec.importing.imported import ImportedRecipe, describe_fields, pop_fields
from harness.spec.layers import Layer, apply_layer, build_file_layer, build_override_layer

_LEGACY_OPTION_KEYS = ("config", "llm_api_config", "overrides")
PARALLEL_SIZE_KEYS = {
    "tp": "llm_api_options.tensor_parallel_size",
    "ep": "llm_api_options.moe_expert_parallel_size",
    "pp": "llm_api_options.pipeline_parallel_size",
}
_SIZE_KEYS = {f"{name}_size": key for name, key in PARALLEL_SIZE_KEYS.items()}
_METADATA_KEYS = ("profile", "streaming")
_DEFAULT_REQUESTS = 512


def is_legacy_layout(document: Node) -> bool:
    """Return whether a recipe has keys that only the importer reads."""
    if not (isinstance(root := document.value, dict) and "scenario" in root):
        return False
    scenario = root["scenario"].value
    scenario_keys = scenario.keys() if isinstance(scenario, dict) else set()
    return bool(root.keys() & _LEGACY_OPTION_KEYS or scenario_keys & {*_METADATA_KEYS, *_SIZE_KEYS})


def import_recipe(document: Node, path: Path) -> Iterator[ImportedRecipe]:
    root, location = dict(document.get_mapping("a recipe")), document.source_location
    scenario = dict(root["scenario"].get_mapping("scenario"))
    root["scenario"] = Node(scenario, root["scenario"].source_location)
    metadata = describe_fields(pop_fields(scenario, _METADATA_KEYS))
    options = pop_fields(root, _LEGACY_OPTION_KEYS).values()
    layer: Layer = {("benchmark", "num_requests"): Node(_DEFAULT_REQUESTS, location)}
    for next_layer in (
        build_override_layer(pop_fields(scenario, _SIZE_KEYS)),
        build_file_layer(Node(root, location)),
        *(build_override_layer({"llm_api_options": section}) for section in options),
    ):
        layer = apply_layer(next_layer, layer)
    gpus = layer.get(("scenario", "num_gpus"))
    notes: tuple[str, ...] = ()
    if gpus and gpus.value != 1 and ("llm_api_options", "tensor_parallel_size") not in layer:
        notes = ("num_gpus sets the tensor parallel size, which the source left at 1.",)
    yield ImportedRecipe(path.stem, location, layer, metadata, notes)
