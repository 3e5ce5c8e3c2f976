"""Import perf-sanity files, which list servers and their clients. Each client becomes a recipe."""

import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from harness.errors import CaseSkippedError
from harness.spec.document import Node
from harness.spec.importing.imported import (
    DISAGGREGATED_REASON,
    ImportedRecipe,
    SkippedImport,
    describe_fields,
    pop_fields,
    require_field,
)
from harness.spec.importing.tensorrt.layouts import PARALLEL_SIZE_KEYS
from harness.spec.layers import build_override_layer

SANITY_ID = re.compile(r"(?:perf_sanity|aggr)(?:_upload)?-([^-]+)(?:-(.+))?")
# The older, flat form of a server: the option that each key sets, and its default there.
_FLAT_OPTIONS: dict[str, tuple[str, Any]] = {
    "attention_backend": ("attn_backend", "TRTLLM"),
    "moe_backend": ("moe_config.backend", None),
    "moe_max_num_tokens": ("moe_config.max_num_tokens", None),
    "stream_interval": ("stream_interval", 10),
    "max_num_tokens": ("max_num_tokens", 2048),
    "max_batch_size": ("cuda_graph_config.max_batch_size", 256),
    "enable_padding": ("cuda_graph_config.enable_padding", True),
    "kv_cache_dtype": ("kv_cache_config.dtype", "fp8"),
    "enable_block_reuse": ("kv_cache_config.enable_block_reuse", None),
    "free_gpu_memory_fraction": ("kv_cache_config.free_gpu_memory_fraction", 0.8),
    "attention_dp_balance": ("attention_dp_config.enable_balance", None),
    "batching_wait_iters": ("attention_dp_config.batching_wait_iters", None),
    "timeout_iters": ("attention_dp_config.timeout_iters", None),
}
# Keys of a server that configure TensorRT-LLM's CI, and that the engine would reject.
_CI_ONLY_KEYS = ("gpus", "gpus_per_node", "match_mode", "client_env_var")
_TOP_LEVEL_KEYS = ("metadata", "hardware", "server_configs")
_EXTERNAL_CLIENT_KEYS = ("use_nv_sa_benchmark", "benchmark_client")


def select_recipe_names(id_match: re.Match[str], names: Collection[str]) -> list[str]:
    """Return the imported recipes that a perf-sanity id selects."""
    stem, selected = id_match[1], []
    for choice in (id_match[2] or "").split(","):
        server, _, client = choice.partition(":")
        prefix = "-".join(filter(None, (stem, server, client)))
        matches = [name for name in names if f"{name}-".startswith(f"{prefix}-")]
        if not matches:
            remedy = f"Run `recipebench recipes import` on {stem}.yaml."
            raise CaseSkippedError(f"No recipe {prefix}. {remedy}")
        selected += matches
    return selected


def import_perf_sanity(document: Node, path: Path) -> Iterator[ImportedRecipe | SkippedImport]:
    root, null_node = document.get_mapping("the file"), Node(None, document.source_location)
    if "server_configs" not in root:
        yield SkippedImport(document.source_location, DISAGGREGATED_REASON)
        return
    metadata = root.get("metadata", null_node).get_mapping("metadata")
    gpus = tuple(str(gpu.value) for gpu in metadata.get("supported_gpus", null_node).get_items())
    unused_fields = {key: node for key, node in root.items() if key not in _TOP_LEVEL_KEYS}
    for server in root["server_configs"].get_items():
        prefix = f"{path.stem}-{require_field(server, 'a server', 'name').value}"
        overrides, server_notes = _parse_server(server, metadata.get("model_name"))
        for client in require_field(server, "a server", "client_configs").get_items():
            fields, location = dict(client.get_mapping("a client")), client.source_location
            if any(fields.pop(key, null_node).value for key in _EXTERNAL_CLIENT_KEYS):
                yield SkippedImport(location, "it needs another load generator")
                continue
            name, workload = _pop_workload(fields, location)
            notes = server_notes + describe_fields(unused_fields | fields, "Not applied: ")
            layer = build_override_layer(overrides | workload)
            yield ImportedRecipe(f"{prefix}-{name}", location, layer, notes=notes, gpus=gpus)


def _parse_server(server: Node, model: Node | None) -> tuple[dict[str, Node], tuple[str, ...]]:
    fields = dict(server.get_mapping("a server"))
    del fields["name"]
    fields.pop("client_configs", None)
    model = fields.pop("model_name", model)
    overrides = {"model": model or server.raise_error("a server has no `model_name`.")}
    if variables := fields.pop("server_env_var", None):
        overrides["env"] = _parse_environment(variables)
    notes = describe_fields(pop_fields(fields, _CI_ONLY_KEYS), "Not applied: ")
    if "tp" in fields:
        overrides |= pop_fields(fields, PARALLEL_SIZE_KEYS)
        for key, (option, default) in _FLAT_OPTIONS.items():
            node = fields.pop(key, Node(default, server.source_location))
            if node.value not in (None, ""):
                overrides[f"llm_api_options.{option}"] = node
    overrides["llm_api_options"] = Node(fields, server.source_location)
    speculation = fields["speculative_config"].data if "speculative_config" in fields else None
    if isinstance(speculation, dict) and (draft := speculation.get("speculative_model")):
        notes += (f"speculative_model {draft} is unchanged. Make sure that it exists here.",)
    return overrides, notes


def _parse_environment(variables: Node) -> Node:
    try:
        pairs = (item.split("=", 1) for item in shlex.split(str(variables.value or "")))
        return Node.from_data(dict(pairs), variables.source_location)
    except ValueError:
        variables.raise_error("server_env_var should read NAME=VALUE NAME=VALUE.")


def _pop_workload(fields: dict[str, Node], location: str) -> tuple[str, dict[str, Node]]:
    """Remove the supported keys from a client's `fields`, and return its name and overrides."""

    def pop_value(key: str, default: Any, *other_types: type) -> Any:
        node = fields.pop(key, Node(default, location))
        if type(node.value) not in (type(default), *other_types):
            node.raise_error(f"{key} should be a value such as {default!r}, not {node.data!r:.60}.")
        return node.value

    concurrency, iterations = pop_value("concurrency", 1), pop_value("iterations", 1)
    lengths = {"isl": pop_value("isl", 1024), "osl": pop_value("osl", 1024)}
    workload = lengths | {"scenario.target_concurrency": concurrency}
    workload["num_requests"] = concurrency * iterations
    if ratio := pop_value("random_range_ratio", 0.0, int):
        for key, mean in lengths.items():
            workload[f"{key}_range"] = [max(1, int(mean * (1 - ratio))), int(mean * (1 + ratio))]
    if "chat" in pop_value("backend", "openai"):
        workload["endpoint"] = "chat"
    default_name = "con{}_iter{}_isl{isl}_osl{osl}".format(concurrency, iterations, **lengths)
    name = pop_value("name", default_name, int)
    return str(name), {key: Node.from_data(value, location) for key, value in workload.items()}
