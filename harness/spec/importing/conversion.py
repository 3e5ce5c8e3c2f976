"""Convert the entries of a file to recipe YAML, and apply the command's flags to them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.redaction.values import KeyPath
from harness.spec.case import COMMAND_LINE
from harness.spec.document import Node, dump_yaml
from harness.spec.gpus import normalize_gpu_name
from harness.spec.importing.formats import (
    FORMATS,
    TRTLLM_OPTIONS,
    detect_format,
    is_ambiguous,
    read_document,
)
from harness.spec.importing.imported import ImportedRecipe, SkippedImport
from harness.spec.layers import Layer, RecipeFile, build_case, unflatten_layer
from harness.spec.options import CudaGraphConfig, EngineOptions, KvCacheConfig
from harness.spec.recipe import Recipe
from harness.spec.search import normalize_field
from harness.spec.section import PassthroughSection
from harness.spec.settings import Settings

# For each flag, its key in a scenario and its label in a recipe's name.
_FLAGS = {
    "model": ("model", None),
    "isl": ("target_isl", "isl"),
    "osl": ("target_osl", "osl"),
    "concurrency": ("target_concurrency", "c"),
}
# The key of `benchmark` with which a recipe does not need the flag.
_REPLACING_KEYS = {"isl": "dataset", "osl": "dataset", "concurrency": "rate"}
_SECTIONS: Mapping[KeyPath, type[PassthroughSection]] = {
    ("llm_api_options",): EngineOptions,
    ("llm_api_options", "kv_cache_config"): KvCacheConfig,
    ("llm_api_options", "cuda_graph_config"): CudaGraphConfig,
}
_AMBIGUOUS_NOTE = "vLLM has these options too. If the file is vLLM's, pass --engine vllm."
_NOT_SELECTED_REASON = "the flags select another scenario"


class ConvertedRecipe(NamedTuple):
    name: str
    source_location: str
    text: str
    notes: tuple[str, ...]
    engine: str


def convert_file(
    path: Path, flags: Mapping[str, Any], settings: Settings, engine: str | None = None
) -> Iterator[ConvertedRecipe | SkippedImport]:
    """Convert each entry. A flag sets a field that an entry omits, and filters the others."""
    document = read_document(path)
    file_format = detect_format(document, engine) or document.raise_error(
        f"this is none of: {'; '.join(known.description for known in FORMATS)}. For a flat file "
        "of options, pass --engine. A test list needs no import: pass it to --test-list."
    )
    if engine not in (None, file_format.engine):
        document.raise_error(f"this is {file_format.description}. Remove --engine {engine}.")
    is_guess = not engine and file_format is TRTLLM_OPTIONS and is_ambiguous(document)
    for entry in file_format.importer(document, path):
        if isinstance(entry, SkippedImport):
            yield entry
        elif _is_selected(entry, flags, settings):
            noted_entry = (
                replace(entry, notes=(*entry.notes, _AMBIGUOUS_NOTE)) if is_guess else entry
            )
            yield _convert_entry(noted_entry, file_format.engine, path, flags, settings)
        else:
            yield SkippedImport(entry.source_location, _NOT_SELECTED_REASON)


def _is_selected(entry: ImportedRecipe, flags: Mapping[str, Any], settings: Settings) -> bool:
    def get_values(key: str) -> list[Any]:
        return [node.value] if (node := entry.layer.get(("scenario", key))) else []

    choices = {flag: get_values(key) for flag, (key, _) in _FLAGS.items()}
    choices["gpu"] = [*entry.gpus, *get_values("gpu")]
    return all(
        normalize_field(flag, value, settings)
        in [normalize_field(flag, choice, settings) for choice in choices[flag]]
        for flag, value in flags.items()
        if choices[flag]
    )


def _convert_entry(
    entry: ImportedRecipe, engine: str, path: Path, flags: Mapping[str, Any], settings: Settings
) -> ConvertedRecipe:
    name, layer = _complete_scenario(entry, flags)
    notes = entry.notes
    if defaults := [f"--{k} {v}" for k, v in entry.defaults.items() if k not in flags]:
        notes += (f"The source has no benchmark, so the recipe assumes {' '.join(defaults)}.",)
    for key in [key for key in layer if _is_unknown_option(key)]:
        layer["engine_options", "trtllm", *key[1:]] = layer.pop(key)
        notes += (f"{'.'.join(key[1:])} is unknown, and is kept under engine_options.trtllm.",)
    model = str(layer["scenario", "model"].value)
    if engine == "trtllm" and "/" not in model and model not in settings.aliases:
        notes += (f"{model} is not a known alias. Add it to recipebench_models.",)
    description = layer.get(("description",))
    summary = str(description.value) if description else f"Imported from {path.name}."
    gpus = [f"For {', '.join(entry.gpus)}."] if len(entry.gpus) > 1 else []
    sentences = [summary, *gpus, *entry.metadata, *notes]
    layer[("description",)] = Node(" ".join(sentences), entry.source_location)
    layer.setdefault(("engine",), Node(engine, entry.source_location))

    recipe = build_case(name, RecipeFile(name, entry.source_location, layer), [], settings).recipe
    tree = unflatten_layer(layer)
    if model not in settings.aliases:
        tree["scenario"]["model"] = recipe.scenario.model  # Makes a local path absolute.
    text = dump_yaml({key: tree[key] for key in Recipe.model_fields if key in tree})
    file_name = re.sub(r"[^\w.-]+|^\.", "_", name)
    return ConvertedRecipe(file_name, entry.source_location, text, notes, engine)


def _is_unknown_option(key: KeyPath) -> bool:
    """Return whether `key` is an unlisted option, such as one of a newer TensorRT-LLM."""
    return any(
        key[: len(path)] == path
        and name not in section.model_fields.keys() | section.passthrough_keys
        for path, section in _SECTIONS.items()
        for name in key[len(path) : len(path) + 1]
    )


def _complete_scenario(entry: ImportedRecipe, flags: Mapping[str, Any]) -> tuple[str, Layer]:
    name, layer = entry.name, dict(entry.layer)
    if len(entry.gpus) == 1:
        layer["scenario", "gpu"] = Node(entry.gpus[0], entry.source_location)
    elif "gpu" in flags and ("scenario", "gpu") not in layer:
        layer["scenario", "gpu"] = Node(flags["gpu"], COMMAND_LINE)
        name += f"-{normalize_gpu_name(flags['gpu'])}"
    unset = {
        flag: (key, label)
        for flag, (key, label) in _FLAGS.items()
        if ("scenario", key) not in layer and ("benchmark", _REPLACING_KEYS.get(flag)) not in layer
    }
    flags = {**entry.defaults, **flags}
    if missing := ", ".join(f"--{flag}" for flag in unset if flag not in flags):
        raise InputError(f"{entry.source_location}: the scenario is incomplete. Pass {missing}.")
    for flag, (key, label) in unset.items():
        layer["scenario", key] = Node(flags[flag], COMMAND_LINE)
        name += f"-{label}{flags[flag]}" if label else ""
    return name, layer
