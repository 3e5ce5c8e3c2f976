"""Parsers of Oracle's shape catalog and deployment config formats."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harness.sizing.gpus import find_gpu
from harness.sizing.shapes import MachineShape
from harness.spec.document import Node, read_yaml

MAX_GPUS = 1024
_REQUIRED_KEYS = ("gpu_type", "gpu_count")
_OPTIONAL_KEYS = ("gpu_memory_in_gbs", "quantization", "cpu_count", "cpu_memory_in_gbs", "ranking")
_CONTEXT_LENGTH_FLAGS = ("max-model-len", "max-seq-len", "context-length")


class DeploymentPreset(NamedTuple):
    """The flags and environment that a model's publisher recommends for one shape."""

    params: str
    env: Mapping[str, str]
    gpu_count: int | None = None
    """Set only in a multi-model deployment."""
    multi_model_presets: tuple["DeploymentPreset", ...] = ()
    supports_single_model: bool = True
    """Whether the config lists the shape for a single-model deployment."""


def read_catalog(path: Path) -> list[MachineShape]:
    document = read_yaml(path)
    entries = document.get_mapping("a catalog").get("shapes")
    if entries is None or not entries.get_mapping("shapes"):
        document.raise_error("has no shapes. Add 'shapes: {NAME: {gpu_type: H100, gpu_count: 8}}'.")
    return [_parse_shape(name, entry) for name, entry in entries.get_mapping("shapes").items()]


def _parse_shape(name: str, entry: Node) -> MachineShape:
    fields = entry.get_fields(f"shape {name}", (*_REQUIRED_KEYS, *_OPTIONAL_KEYS))
    for key in _REQUIRED_KEYS:
        if key not in fields:
            entry.raise_error(f"shape {name} has no {key}. Add it.")
    gpu_count, gb_per_gpu = _parse_gpu_count(fields["gpu_count"]), None
    if node := fields.get("gpu_memory_in_gbs"):
        if type(node.value) not in (int, float) or not 0 < node.data < 10**6:
            node.raise_error(f"gpu_memory_in_gbs: {node.data!r} must be the total GB, unquoted.")
        gb_per_gpu = node.data / gpu_count
    gpu_type = str(fields["gpu_type"].data)
    if not (gpu := find_gpu(gpu_type, gb_per_gpu)):
        entry.raise_error(f"shape {name}: unknown gpu_type {gpu_type!r}. Add gpu_memory_in_gbs.")
    format_nodes = fields["quantization"].get_items() if "quantization" in fields else []
    formats = frozenset(str(node.data).lower() for node in format_nodes)
    return MachineShape(name, gpu, gpu_count, formats, entry.data)


def _parse_gpu_count(node: Node) -> int:
    if type(node.value) is not int or not 1 <= node.value <= MAX_GPUS:
        node.raise_error(f"gpu_count: {node.data!r} must be an unquoted integer, 1 to {MAX_GPUS}.")
    return node.value


def read_deployment_config(path: Path) -> dict[str, DeploymentPreset]:
    """Return presets by shape name. A shape that is listed but not configured has an empty one."""
    document = read_yaml(path)
    sections = document.get_mapping("a deployment config")
    listed_names = [str(node.data) for node in _get_child_node(document, "shape").get_items()]
    entries = _get_child_node(document, "configuration").get_mapping("configuration")
    if not (listed_names or entries):
        keys = ", ".join(list(sections)[:5]) or "none"
        document.raise_error(f"has no shape under 'shape' or 'configuration' (keys: {keys}).")
    configured_names = {name.casefold() for name in entries}
    single_model_names = {name.casefold() for name in listed_names} or configured_names
    unconfigured_names = [name for name in listed_names if name.casefold() not in configured_names]
    return dict.fromkeys(unconfigured_names, DeploymentPreset("", {})) | {
        name: _parse_preset(entry, name.casefold() in single_model_names)
        for name, entry in entries.items()
    }


def _parse_preset(entry: Node, supports_single_model: bool = True) -> DeploymentPreset:
    params = _get_child_node(entry, "parameters", "VLLM_PARAMS")
    try:
        shlex.split(text := str(params.data or ""))
    except ValueError as error:
        params.raise_error(f"VLLM_PARAMS: {error}. Check its quotes.")
    env_nodes = _get_child_node(entry, "env", "VLLM").get_mapping("env.VLLM")
    env = {name: str(node.data) for name, node in env_nodes.items()}
    count_node = _get_child_node(entry, "gpu_count")
    gpu_count = None if count_node.value is None else _parse_gpu_count(count_node)
    presets = map(_parse_preset, _get_child_node(entry, "multi_model_deployment").get_items())
    return DeploymentPreset(text, env, gpu_count, tuple(presets), supports_single_model)


def _get_child_node(node: Node, *keys: str) -> Node:
    for key in keys:
        node = node.get_mapping(f"the parent of {key}").get(key, Node(None, node.source_location))
    return node


def parse_flags(params: str) -> dict[str, Any]:
    """Return each flag's value: True if it has none, and a list if it has several."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for argument in shlex.split(params):
        if argument.startswith("--") or (argument[:1] == "-" and argument[1:2].isalpha()):
            name, equals, value = argument.lstrip("-").partition("=")
            values = flags[name.replace("_", "-")] = [value] if equals else []
        else:
            values.append(argument)
    return {name: items[0] if len(items) == 1 else items or True for name, items in flags.items()}


def parse_context_length(flags: Mapping[str, Any]) -> int | None:
    """Return the context length in `flags`, or None. As in vLLM, 32k is 32,000 and 32K 32,768."""
    text = next((str(flags[name]) for name in _CONTEXT_LENGTH_FLAGS if name in flags), "")
    scale = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get(text[-1:])
    digits = text[:-1] if scale else text
    return int(float(digits) * (scale or 1)) if digits.replace(".", "", 1).isdecimal() else None
