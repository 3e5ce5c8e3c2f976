"""Recommend machine shapes for a model, from a deployment config, a recipe or an estimate."""

import operator
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from harness.devices.inventory import infer_device_kind
from harness.engines.launch import find_package_version
from harness.errors import InputError, format_suggestions
from harness.files import write_text
from harness.planning.bucket_optimizer import round_up
from harness.preparation import prepare_case_offline
from harness.redaction.commands import redact_command
from harness.redaction.values import AllowList
from harness.results.history import History
from harness.sizing.catalog import DeploymentPreset, parse_context_length, parse_flags
from harness.sizing.checkpoint import compute_model_size, get_max_context_length
from harness.sizing.gpus import GPU_SPECS, find_gpu
from harness.sizing.memory import (
    Deployment,
    build_default_deployment,
    compute_loaded_bytes,
    format_gib,
)
from harness.sizing.model_size import ModelSize
from harness.sizing.shapes import (
    CapacityRequirement,
    MachineShape,
    ShapeCandidate,
    choose_deployment,
    describe_shortfall,
    list_context_lengths,
)
from harness.spec.case import Case
from harness.spec.document import parse_yaml
from harness.spec.exporting import export_recipe
from harness.spec.gpus import normalize_gpu_name
from harness.spec.layers import RecipeFile, build_case, build_file_layer
from harness.spec.settings import Settings

REMOTE_CODE_WARNING = "--trust-remote-code runs the model's code on your machine: review it first."
_CHAT_TEMPLATE_TOKENS = 64


class TargetLoad(NamedTuple):
    isl: int
    osl: int
    concurrency: int

    def to_scenario_fields(self) -> dict[str, int]:
        return {f"target_{name}": value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class Recommendation:
    name: str
    shape: MachineShape | None
    """None if a deployment config names a shape that is not in the catalog."""
    source: str
    params: str
    description: str
    env: Mapping[str, str] = field(default_factory=dict)
    concurrency: int | None = None
    sizes_gb: Mapping[str, float] | None = None
    checkpoint_format: str | None = None
    multi_model_configs: tuple[DeploymentPreset, ...] = ()
    case: Case | None = None

    @property
    def max_model_len(self) -> int | None:
        return parse_context_length(parse_flags(self.params))

    def redact_secrets(self) -> Self:
        """Return a copy whose flags and variables may be printed."""
        allow_list = AllowList(self.case.recipe.public_names if self.case else ())

        def redact_settings(item: Recommendation | DeploymentPreset) -> dict[str, Any]:
            allow_list.redact(("engine_options",), parse_flags(item.params))  # Finds list items.
            params = redact_command(item.params, allow_list)
            return {"params": params, "env": allow_list.redact(("env",), item.env)}

        presets = (item._replace(**redact_settings(item)) for item in self.multi_model_configs)
        return replace(self, multi_model_configs=tuple(presets), **redact_settings(self))


_Item = TypeVar("_Item", MachineShape, Recommendation)


def filter_shapes(items: Sequence[_Item], name: str | None, gpu: str | None) -> list[_Item]:
    """Return the shapes or recommendations that match `name` and `gpu`; InputError if none do."""
    shapes = [item.shape if isinstance(item, Recommendation) else item for item in items]
    matches = [
        item
        for item, shape in zip(items, shapes, strict=True)
        if item.name.casefold() == (name or item.name).casefold()
        and (not gpu or (shape and shape.gpu.key == normalize_gpu_name(gpu)))
    ]
    if not matches:
        gpu_names = [shape.gpu.name for shape in shapes if shape]
        names = list(dict.fromkeys([item.name for item in items] if name else gpu_names))
        hint = format_suggestions(str(name or gpu), names) or f" Choices: {', '.join(names[:50])}."
        raise InputError(f"No shape matches {' and '.join(filter(None, (name, gpu)))}.{hint}")
    return matches


def drop_oversized_shapes(results: Sequence[Recommendation]) -> list[Recommendation]:
    """Keep a larger shape of the same GPU only if it adds context or precision, or has a recipe."""
    smallest: dict[tuple[Any, ...], Recommendation] = {}
    for result in results:
        key = (result.max_model_len, "--quantization" in result.params, result.case and result.name)
        smallest.setdefault((result.shape and result.shape.gpu, *key), result)
    return list(smallest.values())


def recommend_from_config(
    presets: Mapping[str, DeploymentPreset], shapes: Sequence[MachineShape]
) -> list[Recommendation]:
    """Return one recommendation per preset, in the order of `shapes`; unknown shapes come last."""
    shapes_by_name, results = {shape.name.casefold(): shape for shape in shapes}, []
    for name, preset in presets.items():
        shape = shapes_by_name.get(name.casefold())
        description = "Pre-defined by the deployment config; the fit is not checked."
        if not preset.supports_single_model:
            description += " The config's `shape` list omits this shape."
        name = shape.name if shape else name
        result = Recommendation(name, shape, "pre-defined", preset.params, description, preset.env)
        results.append(replace(result, multi_model_configs=preset.multi_model_presets))
    indices = {shape.name: index for index, shape in enumerate(shapes)}
    return sorted(results, key=lambda result: indices.get(result.name, len(indices)))


def recommend_shapes(
    model: str,
    shapes: Sequence[MachineShape],
    cases: Sequence[Case],
    load: TargetLoad | None,
    concurrency: int,
    overrides: Mapping[str, Any],
    settings: Settings,
) -> tuple[list[Recommendation], str | None, list[str]]:
    """Return a recipe or else an estimate per shape, the shortfall if nothing fits, and notes."""
    cases = [case for case in cases if case.recipe.scenario.model == model]
    results = [_recommend_recipe(shape, cases, load, concurrency, settings) for shape in shapes]
    try:
        size = compute_model_size(model)
        if size.dimensions.caches is None:
            raise InputError(
                f"{model} has an unsupported KV cache type, so the context length that fits is "
                "unknown. `recipebench fit` reports the size of its weights."
            )
    except InputError as error:
        if not any(results):
            raise
        return list(filter(None, results)), "", [f"Only recipes are shown. {error}"]
    max_length = get_max_context_length(model, size)
    lengths = _choose_context_lengths(max_length, overrides.get("max_model_len"), load)
    requirement = CapacityRequirement(lengths, concurrency)
    vllm_version = find_package_version("vllm", settings)

    def build_base(shape: MachineShape) -> Deployment:
        return replace(build_default_deployment(lengths[-1], shape.gpu, vllm_version), **overrides)

    # Reject an invalid quantization, which no shape would list.
    compute_loaded_bytes(size, build_base(shapes[0]))
    for index, shape in enumerate(shapes):
        base = build_base(shape)
        if not results[index] and (candidate := choose_deployment(shape, size, requirement, base)):
            results[index] = _recommend_estimate(candidate, size, concurrency, overrides)
    shortfall = "" if any(results) else describe_shortfall(shapes, size, requirement, build_base)
    return list(filter(None, results)), shortfall, list(size.notes)


def _choose_context_lengths(
    max_length: int, configured_length: int | None, load: TargetLoad | None
) -> tuple[int, ...]:
    load_length = load.isl + load.osl if load else 0
    required_length = max(load_length, configured_length or 0)
    if required_length > (limit := min(max_length, configured_length or max_length)):
        raise InputError(
            f"Requests of {required_length:,} tokens exceed the context length of {limit:,}. "
            "Lower --isl and --osl, or change --max-model-len."
        )
    if configured_length:
        return (configured_length,)
    if load:
        return (min(max_length, round_up(load_length + _CHAT_TEMPLATE_TOKENS, 256)),)
    return list_context_lengths(max_length)


def _recommend_estimate(
    candidate: ShapeCandidate, size: ModelSize, request_count: int, overrides: Mapping[str, Any]
) -> Recommendation:
    shape, deployment, estimate = candidate
    flags = {
        "tensor-parallel-size": deployment.tp > 1 and deployment.tp,
        "pipeline-parallel-size": deployment.pp > 1 and deployment.pp,
        "enable-expert-parallel": deployment.ep > 1,
        "max-model-len": deployment.max_model_len,
        "gpu-memory-utilization": overrides.get("utilization"),
        "quantization": not size.formats and deployment.quantization,
        "kv-cache-dtype": deployment.kv_dtype != "auto" and deployment.kv_dtype,
        "trust-remote-code": size.needs_remote_code,
    }
    arguments = (f"--{k}" if v is True else f"--{k} {v}" for k, v in flags.items() if v)
    description = f"Estimated: a KV pool of {format_gib(estimate.kv_pool_bytes)} on each GPU."
    if flags["quantization"]:
        description += f" The weights are quantized to {deployment.quantization} at load time."
    if deployment.quantization == "bitsandbytes":
        description += " vLLM 0.36 does not have bitsandbytes built in."
    weight_bytes = compute_loaded_bytes(size, deployment)
    cache_bytes = (estimate.rank.bytes_per_request or 0) * shape.gpu_count * request_count
    sizes = {"model_size": weight_bytes, "kv_cache_size": cache_bytes}
    sizes["total_model"] = weight_bytes + cache_bytes
    return Recommendation(
        shape.name,
        shape,
        "estimate",
        " ".join(arguments),
        description,
        concurrency=estimate.max_concurrency,
        sizes_gb={f"{name}_gb": round(byte_count / 1e9, 2) for name, byte_count in sizes.items()},
        checkpoint_format="+".join(size.formats) or None,
    )


def _recommend_recipe(
    shape: MachineShape,
    cases: Sequence[Case],
    load: TargetLoad | None,
    concurrency: int,
    settings: Settings,
) -> Recommendation | None:
    """Recommend the recipe for `shape` with the smallest target load that covers `load`."""
    candidates = [
        (recipe_load, case)
        for case in cases
        if _matches_shape(shape, case.recipe.scenario.gpu or "", case.recipe.num_gpus)
        and (recipe_load := _parse_target_load(case.recipe.dump_resolved()["scenario"]))
        and all(map(operator.ge, recipe_load, load or recipe_load))
    ]
    if not candidates:
        return None
    recipe_load, case = min(candidates, key=lambda candidate: candidate[0])
    if recipe_load.concurrency < concurrency:
        return None
    recipe, source = case.recipe, f"recipe {case.source}"
    config = prepare_case_offline(case, settings, infer_device_kind(shape.gpu.name)).launch_config
    params = shlex.join(_extract_engine_flags(config.redact_command(recipe)))
    description = (
        f"Recipe for {recipe.engine} at {recipe_load.isl}/{recipe_load.osl} tokens. To start it "
        f"with all its options, run `recipebench serve --recipe {case.source}`."
    )
    result = Recommendation(shape.name, shape, source, params, description, recipe.env)
    return replace(result, concurrency=recipe_load.concurrency, case=case)


def _extract_engine_flags(command: Sequence[str]) -> Iterator[str]:
    """Omit the executable, the host and port, and flags with paths that exist only in a run."""
    starts = [index for index, argument in enumerate(command) if argument.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(command)], strict=True):
        if command[start] not in ("--host", "--port") and "<" not in "".join(command[start:end]):
            yield from command[start:end]


def find_throughput(
    history: History, model: str, shape: MachineShape | None, load: TargetLoad | None
) -> dict[str, Any] | None:
    """Return the latest valid throughput of `model` on `shape`, at `load` unless that is None."""
    if shape is None:
        return None
    latest = {record.entry.series: record for record in history.records if record.is_comparable}
    for record in sorted(latest.values(), key=lambda record: record.entry.started, reverse=True):
        count, _, gpu_name = record.entry.device.rpartition(" x ")
        if not _matches_shape(shape, gpu_name, int(count) if count.isdecimal() else 1):
            continue
        scenario = record.read_result().recipe.get("scenario", {})
        throughput, run_load = record.get_metric("output_tok_s"), _parse_target_load(scenario)
        if scenario.get("model") == model and throughput and run_load and load in (None, run_load):
            origin = {"engine": record.entry.engine, "run": record.run.info.id}
            return {"output_tok_s": throughput, **run_load._asdict(), **origin}
    return None


def _parse_target_load(scenario: Mapping[str, Any]) -> TargetLoad | None:
    values = [scenario.get(f"target_{name}") or 0 for name in TargetLoad._fields]
    return TargetLoad(*values) if all(values) else None


def _matches_shape(shape: MachineShape, gpu_name: str, gpu_count: int) -> bool:
    if shape.gpu in GPU_SPECS:
        return gpu_count == shape.gpu_count and find_gpu(gpu_name) == shape.gpu
    return gpu_count == shape.gpu_count and normalize_gpu_name(gpu_name) == shape.gpu.key


def write_recipe(
    path: Path, result: Recommendation, model: str, load: TargetLoad | None, settings: Settings
) -> str:
    """Validate and write `result` as a recipe. Return a note that names any omitted fields."""
    if path.exists():
        raise InputError(f"{path} already exists. Remove it, or pass another path to --write.")
    if not (shape := result.shape):
        raise InputError(f"The GPUs of {result.name} are unknown. Pass a --catalogue that has it.")
    data = _build_recipe_data(result, shape, model, load)
    text, omission_note = export_recipe({key: value for key, value in data.items() if value})
    recipe_file = RecipeFile(str(path), str(path), build_file_layer(parse_yaml(text, str(path))))
    case = build_case("", recipe_file, [], settings)
    prepare_case_offline(case, settings, infer_device_kind(shape.gpu.name)).plan.check_coverage()
    write_text(path, text)
    return omission_note


def _build_recipe_data(
    result: Recommendation, shape: MachineShape, model: str, load: TargetLoad | None
) -> dict[str, Any]:
    if result.case:
        data = result.case.recipe.model_dump(mode="json", exclude_unset=True, exclude={"evidence"})
        if load:
            data["scenario"] |= load.to_scenario_fields()
        return data
    flags, length = parse_flags(result.params), result.max_model_len or 2048
    isl, osl = max(1, min(1024, length // 2)), max(1, min(256, length // 4))
    load = load or TargetLoad(isl, osl, min(32, result.concurrency or 32))
    pp = flags.pop("pipeline-parallel-size", None) or flags.pop("pp", None)
    options = {
        "tensor_parallel_size": flags.pop("tensor-parallel-size", None) or flags.pop("tp", None),
        "pipeline_parallel_size": pp,
        "max_seq_len": flags.pop("max-model-len", None) and result.max_model_len,
        "max_batch_size": flags.pop("max-num-seqs", None),
        "quantization": flags.pop("quantization", None),
        "trust_remote_code": flags.pop("trust-remote-code", None),
    }
    options = {name: _parse_number(value) for name, value in options.items() if value}
    flags = {name: _parse_number(value) for name, value in flags.items()}
    # Oracle's container uses every GPU of a shape unless its flags set the tensor parallelism.
    gpu_count = {} if "tensor_parallel_size" in options else {"num_gpus": shape.gpu_count}
    return {
        "description": f"For {result.name}, from `recipebench shapes` ({result.source}).",
        "scenario": {"model": model, "gpu": shape.gpu.name} | gpu_count | load.to_scenario_fields(),
        "engine": "vllm",
        "env": dict(result.env),
        "llm_api_options": options,
        "engine_options": {"vllm": flags} if flags else {},
    }


def _parse_number(value: Any) -> Any:
    if isinstance(value, str) and value.replace(".", "", 1).isdecimal():
        return float(value) if "." in value else int(value)
    return value
