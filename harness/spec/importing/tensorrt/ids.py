"""Parse ids such as `test_perf[qwen3_8b-bench-pytorch-bfloat16-input_output_len:128,128]`."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from harness.errors import CaseSkippedError, InputError
from harness.spec.document import Node
from harness.spec.layers import RecipeFile, build_override_layer
from harness.spec.matrix import MAX_CASES

Labels = dict[str, str]
"""Each label as it is written, such as `maxbs:8`, by its name."""

DISAGGREGATED_MESSAGE = "A disaggregated server is not supported."
_INTEGER = r"[1-9]\d{0,8}"
_FRACTION = r"\d?\.?\d+"
_COUNT_LABELS = ("reqs", "con", "ep", "tp", "pp", "gpus")
# The labels after the model, in their required order: a pattern, and its form in error messages.
_GRAMMAR = {
    "subtype": (r"subtype:.+", "subtype:NAME"),
    "runtime": (r"bench|serve|cpp|cppmanager|disagg_server", "bench or serve"),
    "exe": ("exe", "exe"),
    "backend": (r"pytorch|_autodeploy", "pytorch"),
    "streaming": ("streaming", "streaming"),
    "static_batching": ("static_batching", "static_batching"),
    "mode": (r"plugin|plugin_ifb|ootb|ootb_except_mha", "plugin"),
    "dtype": (r"float(4|8|16|32)|bfloat16", "a data type, such as bfloat16"),
    "gwp": (rf"gwp:{_FRACTION}", "gwp:FRACTION"),
    "mp": ("mp", "mp"),
    "maxbs": (rf"maxbs:{_INTEGER}", "maxbs:N"),
    "maxnt": (rf"maxnt:{_INTEGER}", "maxnt:N"),
    "kv_frac": (rf"kv_frac:{_FRACTION}", "kv_frac:FRACTION"),
    "build_only": ("build_only", "build_only"),
    "bs": (rf"bs:{_INTEGER}(\+{_INTEGER})*", "bs:N or bs:N+N"),
    "input_len": (rf"input_len:{_INTEGER}(\+{_INTEGER})*", "input_len:N"),
    "input_output_len": (
        rf"input_output_len:{_INTEGER},{_INTEGER}(\+{_INTEGER},{_INTEGER})*",
        "input_output_len:ISL,OSL, with + between pairs",
    ),
    "beams": (rf"beams:{_INTEGER}", "beams:N"),
    "loras": (rf"loras:(0|{_INTEGER})", "loras:N"),
    "quant": (r"quant:\w+", "quant:NAME"),
    "kv_cache_dtype": (r"kv_cache_dtype:\w+", "kv_cache_dtype:NAME"),
    **{name: (rf"{name}:{_INTEGER}", f"{name}:N") for name in _COUNT_LABELS},
    "extra": ("extra", "extra"),
}
_DEFAULTS = {"maxbs": "512", "maxnt": "2048", "kv_frac": "0.9", "reqs": "512"}
# TensorRT-LLM's own harness adds options to models with these words in their names.
_SPECIAL_MODEL = re.compile(r"_(eagle\d?|mtp|dspark|image)(_|$)")


def sanitize_id(parameters: str) -> str:
    """Return the id as a case name: `pytest -k` cannot match a comma."""
    return re.sub(r"(?<=\d),(?=\d)", "x", parameters)


def parse_test_id(parameters: str) -> Labels:
    model, *parts = parameters.split("-")
    if "disagg_server" in parts[:2]:
        raise CaseSkippedError(DISAGGREGATED_MESSAGE)
    labels = {"model": model}
    for name, (pattern, _) in _GRAMMAR.items():
        if parts and re.fullmatch(pattern, parts[0]):
            labels[name] = parts.pop(0)
    if parts:
        raise InputError(f"{parts[0]!r} in the test id {_describe_invalid_label(parts[0])}.")
    omits_lengths = labels.keys() & {"build_only", "input_len"}
    for name in ("runtime", "dtype", *(() if omits_lengths else ["input_output_len"])):
        if name not in labels:
            raise InputError(f"The test id {parameters!r} lacks {_GRAMMAR[name][1]}.")
    if "quant" in labels and labels.get("backend") == "pytorch":
        raise InputError(f"{labels['quant']} cannot be used with pytorch. Name a quantized model.")
    return labels


def expand_test_id(parameters: str, location: str) -> Iterator[RecipeFile]:
    """Yield a recipe for each batch size and pair of lengths, named by a single-valued id."""
    labels = parse_test_id(parameters)
    if reason := _find_skip_reason(labels):
        raise CaseSkippedError(reason)
    axes = [
        [(name, f"{name}:{value}") for value in _get_label_value(labels, name).split("+")]
        for name in ("bs", "input_output_len")
        if name in labels
    ]
    for index, point in enumerate(itertools.product(*axes)):
        if index == MAX_CASES:
            raise InputError(f"The test id has more than {MAX_CASES:,} cases. Split it.")
        point_labels = labels | dict(point)
        id = "-".join(point_labels.values())
        overrides = Node.from_data(_build_overrides(point_labels), location)
        layer = build_override_layer(overrides.get_mapping("overrides"))
        yield RecipeFile(f"test_perf[{id}]", location, layer, sanitize_id(id), needs_alias=True)


def _describe_invalid_label(label: str) -> str:
    for name, (pattern, form) in _GRAMMAR.items():
        if re.fullmatch(pattern, label):
            return f"is repeated or out of order. The order is: model, {', '.join(_GRAMMAR)}"
        if name == label.partition(":")[0]:
            return f"should read {form}"
    return f"is unknown. Valid labels after the model: {', '.join(_GRAMMAR)}"


def _get_label_value(labels: Labels, name: str, default: str = "") -> str:
    return labels[name].partition(":")[2] if name in labels else _DEFAULTS.get(name, default)


def _find_skip_reason(labels: Labels) -> str | None:
    special = _SPECIAL_MODEL.search(labels["model"])
    builds_engine = "backend" not in labels
    reasons = {
        f"The {labels['runtime']} runtime is not supported.": "cpp" in labels["runtime"],
        "The AutoDeploy backend is not supported.": labels.get("backend") == "_autodeploy",
        "Building a TensorRT engine is not supported. Add the label pytorch.": builds_engine,
        "build_only has no workload to measure.": "build_only" in labels,
        "Encoder models (input_len) are not supported.": "input_len" in labels,
        "Weight streaming (gwp) is not supported.": "gwp" in labels,
        "Static batching is not supported.": "static_batching" in labels,
        "Beam search (beams) is not supported.": _get_label_value(labels, "beams", "1") != "1",
        "LoRA adapters (loras) are not supported.": _get_label_value(labels, "loras", "0") != "0",
        f"The settings for {special and special[1]} are not in the id. Write a recipe.": special,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _build_overrides(labels: Labels) -> dict[str, Any]:
    def get_int(name: str, default: int = 1) -> int:
        return int(_get_label_value(labels, name) or default)

    isl, osl = map(int, _get_label_value(labels, "input_output_len").split(","))
    batch_size, request_count = get_int("bs", get_int("maxbs")), get_int("reqs")
    tp, pp, gpus = get_int("tp"), get_int("pp"), get_int("gpus")
    options: dict[str, Any] = {
        "tensor_parallel_size": gpus if tp == pp == 1 else tp,
        "max_batch_size": batch_size,
        "max_num_tokens": get_int("maxnt"),
        "kv_cache_config": {"free_gpu_memory_fraction": float(_get_label_value(labels, "kv_frac"))},
        "cuda_graph_config": {"enable_padding": True},
    }
    if labels["runtime"] == "bench":
        options["cuda_graph_config"]["max_batch_size"] = batch_size
    if isl > get_int("maxnt"):
        options["enable_chunked_prefill"] = True
    if "kv_cache_dtype" in labels:
        options["kv_cache_config"]["dtype"] = _get_label_value(labels, "kv_cache_dtype")
    for label, option in (("ep", "moe_expert_parallel_size"), ("pp", "pipeline_parallel_size")):
        if label in labels:
            options[option] = get_int(label)
    return {
        "engine": "trtllm",
        "scenario": {
            "model": labels["model"],
            "target_isl": isl,
            "target_osl": osl,
            "target_concurrency": min(request_count, get_int("con", request_count)),
            # TensorRT-LLM lets tp overwrite gpus, and checks gpus against pp alone.
            **({"num_gpus": gpus} if tp == 1 < gpus else {}),
        },
        "num_requests": request_count,
        "llm_api_options": options,
    }
