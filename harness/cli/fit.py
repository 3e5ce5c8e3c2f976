"""`recipebench fit`: a model's memory use per GPU."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from harness.cli.common import JsonOption
from harness.errors import InputError
from harness.spec.section import MAX_CONCURRENCY, MAX_TOKENS
from harness.spec.settings import Settings

if TYPE_CHECKING:
    from harness.sizing.gpus import GpuSpec
    from harness.sizing.memory import Deployment
    from harness.sizing.model_size import ModelSize
    from harness.spec.recipe import Recipe

_MAX_RANKS = 1024

MODEL_HELP = "A hub id, a directory, a config.json or an alias."
MaxModelLenOption = Annotated[
    int | None, Option(min=1, max=MAX_TOKENS, help="Context length. Default: the model's.")
]
UtilizationOption = Annotated[
    float | None, Option(help="The engine's fraction of each GPU's memory. Default: vLLM's.")
]
QuantizationOption = Annotated[str | None, Option(help="fp8 or bitsandbytes, applied on load.")]
KvDtypeOption = Annotated[str | None, Option(help="auto or fp8.")]


def _build_parallelism_option(kind: str) -> Any:
    return Option(min=1, max=_MAX_RANKS, help=f"{kind} parallelism. Default: 1.")


def run_command(
    model: Annotated[str | None, Argument(help=MODEL_HELP)] = None,
    recipe: Annotated[str | None, Option(help="Size this recipe instead of MODEL.")] = None,
    gpu: Annotated[str | None, Option(help="Default: the recipe's, or this machine's.")] = None,
    gpu_memory: Annotated[float | None, Option(metavar="GIB", help="Memory of each GPU.")] = None,
    tp: Annotated[int | None, _build_parallelism_option("Tensor")] = None,
    pp: Annotated[int | None, _build_parallelism_option("Pipeline")] = None,
    ep: Annotated[int | None, _build_parallelism_option("Expert")] = None,
    max_model_len: MaxModelLenOption = None,
    gpu_memory_utilization: UtilizationOption = None,
    dtype: Annotated[str | None, Option(help="auto, bfloat16, float16 or float32.")] = None,
    quantization: QuantizationOption = None,
    kv_cache_dtype: KvDtypeOption = None,
    max_num_seqs: Annotated[
        int | None, Option(min=1, max=MAX_CONCURRENCY, help="Batch limit. Default: vLLM's.")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(min=1, max=MAX_TOKENS, help="Token budget. Default: vLLM's.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate a model's memory use per GPU, and the number of requests that fit.

    It downloads no weights and runs no remote code. The exit status is 1 if it does not fit.

    Example: recipebench fit Qwen/Qwen3-32B --gpu H100 --tp 2 --max-model-len 8192
    """
    from harness.models.references import get_model_reference
    from harness.sizing.checkpoint import compute_model_size
    from harness.sizing.memory import find_parallelism_error
    from harness.sizing.report import build_memory_report
    from harness.spec.database import RecipeDatabase
    from harness.spec.layers import build_case

    if (model is None) == (recipe is None):
        raise InputError("Pass either MODEL or --recipe.")
    settings = Settings.from_cwd()
    overrides = collect_deployment_overrides(
        utilization=gpu_memory_utilization,
        max_model_len=max_model_len,
        tp=tp or (None if recipe else ep),
        pp=pp,
        ep=ep,
        dtype=dtype,
        quantization=quantization,
        kv_dtype=kv_cache_dtype,
        max_batch_size=max_num_seqs,
        max_num_tokens=max_num_batched_tokens,
    )
    loaded_recipe = None
    if recipe is not None:
        recipe_file = RecipeDatabase(settings).read_recipe(recipe)
        loaded_recipe = build_case("", recipe_file, [], settings).recipe
        model, gpu = get_model_reference(loaded_recipe), gpu or loaded_recipe.scenario.gpu
    else:
        model = resolve_model_name(str(model), settings)
    device = _resolve_gpu(gpu, gpu_memory, settings)
    size = compute_model_size(model)
    deployment = _build_deployment(model, size, loaded_recipe, device, settings)
    deployment = replace(deployment, **overrides)
    if reason := find_parallelism_error(size, deployment):
        raise InputError(f"{model} cannot be sharded: {reason}. Change --tp, --pp or --ep.")
    is_vllm = loaded_recipe is None or loaded_recipe.engine == "vllm"
    report = build_memory_report(model, size, deployment, device, is_vllm)
    print(json.dumps(report, indent=2) if as_json else _format_memory_report(report))
    if report["fits"] is False:
        raise Exit(1)


def collect_deployment_overrides(utilization: float | None, **flags: Any) -> dict[str, Any]:
    if utilization is not None and not 0 < utilization <= 1:
        raise InputError(f"--gpu-memory-utilization: {utilization:g} must be in (0, 1], as in 0.9.")
    overrides = flags | {"utilization": utilization}
    return {name: value for name, value in overrides.items() if value is not None}


def resolve_model_name(name: str, settings: Settings) -> str:
    alias_target = settings.aliases.get(name)
    path = (settings.root if alias_target else Path()) / Path(alias_target or name).expanduser()
    return str(path.resolve()) if name and path.exists() else alias_target or name


def _build_deployment(
    model: str,
    size: "ModelSize",
    recipe: "Recipe | None",
    gpu: "GpuSpec | None",
    settings: Settings,
) -> "Deployment":
    from harness.devices.inventory import infer_device_kind
    from harness.engines.launch import find_package_version
    from harness.engines.registry import get_adapter
    from harness.planning.planner import build_plan
    from harness.sizing.checkpoint import get_max_context_length
    from harness.sizing.memory import build_default_deployment
    from harness.sizing.preflight import can_estimate_memory, predict_deployment
    from harness.workload.lengths import compute_length_distributions

    context_length = get_max_context_length(model, size)
    version = find_package_version(recipe.engine if recipe else "vllm", settings)
    if recipe is None:
        return build_default_deployment(context_length, gpu, version)
    if not can_estimate_memory(recipe):
        raise InputError(
            "The recipe offloads the model, or loads a GGUF file or a modified config. Pass MODEL "
            "instead of --recipe to size the unmodified checkpoint."
        )
    distributions = compute_length_distributions(recipe)
    capabilities = get_adapter(recipe.engine, settings).capabilities
    device_kind = infer_device_kind(gpu.name) if gpu else "cuda"
    plan = build_plan(
        recipe, distributions, capabilities, device_kind, context_limit=context_length
    )
    return predict_deployment(plan, size, gpu, version)


def _resolve_gpu(name: str | None, gib: float | None, settings: Settings) -> "GpuSpec | None":
    from harness.devices.inventory import detect_machine
    from harness.devices.machine import GIB
    from harness.sizing.gpus import GpuSpec, require_gpu
    from harness.sizing.preflight import find_smallest_gpu

    if gib is not None:
        if not 0 < gib < 10**4:
            raise InputError(f"--gpu-memory: {gib:g} should be one GPU's GiB, as in 23.5.")
        return GpuSpec(name or "GPU", gib, round(gib * GIB))
    return require_gpu(name) if name else find_smallest_gpu(detect_machine(settings.devices))


def _format_memory_report(report: dict[str, Any]) -> str:
    from harness.sizing.memory import format_gib

    length = f"{report['max_model_len']:,} tokens"
    runtime_label = "  runtime and CUDA graphs" if report["graphs_in_budget"] else "  runtime"
    labels = {
        "gpu_memory_bytes": "Memory",
        "budget_bytes": f"Budget at utilization {report['utilization']:g}",
        "gpu_weights_bytes": "  weights",
        "activation_bytes": "  activations",
        "runtime_bytes": runtime_label,
        "kv_pool_bytes": "  KV pool",
        "graphs_bytes": "CUDA graphs, outside the budget",
        "kv_bytes_per_request": f"One request of {length}",
    }
    parallelism = ", ".join(f"{key.upper()} {report[key]}" for key in ("tp", "pp", "ep"))
    weights = f"{format_gib(report['weights_bytes'])} of weights, from {report['source']}"
    lines = [f"{report['model']}: {weights}", f"\nOn each {report['gpu'] or 'GPU'} ({parallelism})"]
    for key, label in labels.items():
        if report[key] is not None:
            lines.append(f"  {label:<36}{format_gib(report[key]):>14}")
    if token_bytes := report["kv_bytes_per_token"]:
        lines.append(f"  {'One token':<36}{token_bytes / 1024:>10,.2f} KiB")
    if report["fits"]:
        verdict = f"It fits. Concurrent requests of {length}: {report['max_concurrency']:,}."
    elif report["shortfall_bytes"]:
        shortfall = format_gib(report["shortfall_bytes"])
        verdict = f"It does not fit: each GPU needs {shortfall} more. See `recipebench shapes`."
    else:
        verdict = "The weights fit." if report["gpu"] else "Pass --gpu for the KV pool."
    return "\n".join([*lines, "", verdict, *(f"Note: {note}" for note in report["notes"])])
