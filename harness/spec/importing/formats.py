"""The formats that can be imported, and how each is recognized."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError
from harness.files import read_text
from harness.spec.document import Node, read_yaml
from harness.spec.importing.imported import ImportedRecipe, SkippedImport
from harness.spec.importing.shell.evaluation import MAX_SCRIPT_MIB
from harness.spec.importing.tensorrt.layouts import import_recipe
from harness.spec.importing.tensorrt.lookup import import_lookup, import_options
from harness.spec.importing.tensorrt.sanity import import_perf_sanity
from harness.spec.importing.vllm.invocations import PROGRAM_PATTERN
from harness.spec.importing.vllm.recipes import import_config, import_script
from harness.spec.importing.vllm.serving_tests import import_serving_tests, is_serving_tests
from harness.spec.options import EngineOptions
from harness.spec.vllm_names import COMMON_FLAGS, SHARED_FLAGS

_OPTION_NAMES = EngineOptions.model_fields.keys() | EngineOptions.passthrough_keys
_VLLM_NAMES = {name.replace("-", "_") for name in COMMON_FLAGS | SHARED_FLAGS}
_TRTLLM_ONLY_NAMES = _OPTION_NAMES - _VLLM_NAMES
_SHARED_NAMES = {name.replace("-", "_") for name in SHARED_FLAGS}


class Format(NamedTuple):
    description: str
    engine: str
    matches: Callable[[Node], bool]
    importer: Callable[[Node, Path], Iterator[ImportedRecipe | SkippedImport]]


def _get_keys(document: Node) -> set[str]:
    return set(document.value) if isinstance(document.value, dict) else set()


def _is_lookup(document: Node) -> bool:
    items = document.value if isinstance(document.value, list) else []
    return any("config_path" in _get_keys(item) for item in items)


def _is_script(document: Node) -> bool:
    return isinstance(document.value, str) and document.value.endswith("\n")


def _is_vllm_config(document: Node) -> bool:
    keys = _get_keys(document)
    names = {key.lstrip("-").replace("-", "_").removeprefix("no_") for key in keys - _SHARED_NAMES}
    speculation = (
        document.value.get("speculative_config") if isinstance(document.value, dict) else None
    )
    has_vllm_speculation = speculation and "num_speculative_tokens" in str(speculation.data)
    return bool(names & _VLLM_NAMES or has_vllm_speculation) and not keys & _TRTLLM_ONLY_NAMES


def is_ambiguous(document: Node) -> bool:
    """Return whether a file of options has only keys that both engines may have."""
    return not _get_keys(document) & _TRTLLM_ONLY_NAMES


RECIPE = Format(
    "a TensorRT-LLM draft recipe", "trtllm", lambda d: "scenario" in _get_keys(d), import_recipe
)
VLLM_CONFIG = Format("a `vllm serve --config` file", "vllm", _is_vllm_config, import_config)
TRTLLM_OPTIONS = Format(
    "a file of TensorRT-LLM options",
    "trtllm",
    lambda d: bool(_get_keys(d) & _OPTION_NAMES),
    import_options,
)
FORMATS = (
    Format("a shell script with vllm commands", "vllm", _is_script, import_script),
    Format("vLLM's serving-tests.json", "vllm", is_serving_tests, import_serving_tests),
    Format("TensorRT-LLM's lookup.yaml", "trtllm", _is_lookup, import_lookup),
    Format(
        "a TensorRT-LLM perf-sanity file",
        "trtllm",
        lambda document: bool(_get_keys(document) & {"server_configs", "worker_config"}),
        import_perf_sanity,
    ),
    RECIPE,
    VLLM_CONFIG,
    TRTLLM_OPTIONS,
)
"""The first format that matches applies."""


def read_document(path: Path) -> Node:
    """Parse a YAML or JSON file. The document of a shell script is its text."""
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        text = read_text(path, MAX_SCRIPT_MIB)
        if match := re.search("[\0-\2]", text):
            line = text.count("\n", 0, match.start()) + 1
            raise InputError(f"{path}:{line}: contains control characters. Save it as UTF-8 text.")
        if path.suffix == ".sh" or text.startswith("#!") or PROGRAM_PATTERN.search(text):
            return Node(f"{text}\n", f"{path}:1")
    return read_yaml(path)


def detect_format(document: Node, engine: str | None = None) -> Format | None:
    """Return the format of `document`. `engine` decides for a flat file of options."""
    detected = next((candidate for candidate in FORMATS if candidate.matches(document)), None)
    if engine and _get_keys(document) and detected in (None, VLLM_CONFIG, TRTLLM_OPTIONS):
        return VLLM_CONFIG if engine == VLLM_CONFIG.engine else TRTLLM_OPTIONS
    return detected
