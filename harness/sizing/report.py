"""The memory report of `recipebench fit`. Its keys are those of the `--json` output."""

from dataclasses import asdict
from typing import Any

from harness.sizing import memory
from harness.sizing.checkpoint import get_max_context_length
from harness.sizing.gpus import GpuSpec
from harness.sizing.model_size import ModelSize


def build_memory_report(
    model: str, size: ModelSize, deployment: memory.Deployment, gpu: GpuSpec | None, is_vllm: bool
) -> dict[str, Any]:
    estimate = gpu and memory.estimate_memory(gpu, size, deployment)
    ranks = memory.estimate_rank_memory(size, deployment, gpu)
    rank = estimate.rank if estimate else max(ranks, key=lambda rank: rank.fixed_bytes)
    loaded_bytes = memory.compute_loaded_bytes(size, deployment)
    is_converted = deployment.quantization or deployment.dtype != "auto"
    notes = list(size.notes)
    if not is_converted and loaded_bytes < 0.6 * size.checkpoint_bytes:
        notes.append("The checkpoint is in float32, and is served in 16 bits.")
    if size.formats and deployment.quantization:
        notes.append("The checkpoint is already quantized, so `quantization` is ignored.")
    if deployment.max_model_len > (context_length := get_max_context_length(model, size)):
        notes.append(f"The model's context length is only {context_length:,} tokens.")
    if gpu and gpu.formats and not gpu.formats.issuperset(size.formats):
        notes.append(f"The {gpu.name} may have no kernels for {' and '.join(size.formats)}.")
    is_utilization_high = deployment.utilization > memory.MAX_SAFE_UTILIZATION
    if is_vllm and is_utilization_high and not deployment.graphs_in_budget:
        notes.append("Graphs and warm-up need memory beyond the utilization: startup may fail.")
    shortfall, token_bytes = estimate and estimate.compute_shortfall(), rank.bytes_per_token
    return {
        "model": model,
        "source": size.source,
        "formats": size.formats,
        "gpu": gpu and gpu.name,
        **asdict(deployment),
        "weights_bytes": loaded_bytes if is_converted else size.checkpoint_bytes,
        "gpu_memory_bytes": gpu and gpu.memory_bytes,
        "budget_bytes": estimate and estimate.budget_bytes,
        "gpu_weights_bytes": rank.weight_bytes,
        "activation_bytes": rank.activation_bytes,
        "runtime_bytes": rank.runtime_bytes,
        "kv_pool_bytes": estimate and estimate.kv_pool_bytes,
        "graphs_bytes": 0 if deployment.graphs_in_budget else memory.CUDA_GRAPH_BYTES,
        "kv_bytes_per_token": token_bytes,
        "kv_bytes_per_request": rank.bytes_per_request,
        "kv_tokens": estimate.kv_pool_bytes // token_bytes if estimate and token_bytes else None,
        "max_concurrency": estimate and estimate.max_concurrency,
        "shortfall_bytes": shortfall,
        "fits": False if shortfall else True if estimate and rank.bytes_per_request else None,
        "notes": notes,
    }
