"""Estimate a model's memory use per GPU, and the number of requests that fit in the KV pool.

The formula is vLLM's: KV pool = memory x utilization - weights - activations - runtime.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from harness.devices.inventory import infer_device_kind
from harness.devices.machine import GIB
from harness.errors import InputError
from harness.planning.bucket_optimizer import round_up
from harness.sizing.checkpoint import DTYPE_BYTES
from harness.sizing.gpus import GpuSpec
from harness.sizing.model_size import PROJECTION_ROLES, LayerCache, ModelSize, TensorGroup
from harness.sizing.quantization import LOAD_TIME_FORMATS
from harness.versions import is_older_version

DEFAULT_UTILIZATION = 0.92
"""vLLM's default from 0.20 on, wherever its KV cache is not extensible."""
MAX_SAFE_UTILIZATION = 0.92
# Calibrated on vLLM 0.19 logs of one model; benchmarks/sizing_accuracy.py validates on the others.
SAMPLER_BYTES_PER_LOGIT = 14.4
"""Per request of a full batch and per vocabulary entry."""
RUNTIME_BYTES = round(0.25 * GIB)
TENSOR_PARALLEL_RUNTIME_BYTES = round(2.1 * GIB)
CUDA_GRAPH_BYTES = round(0.9 * GIB)
"""A typical size of the CUDA graphs."""

_BLOCK_TOKENS = 16
_VOCABULARY_MULTIPLE = 64


@dataclass(frozen=True)
class Deployment:
    max_model_len: int
    tp: int = 1
    pp: int = 1
    ep: int = 1
    attention_dp: bool = False
    """Whether each rank replicates all but the experts and serves separate requests."""
    utilization: float = DEFAULT_UTILIZATION
    dtype: str = "auto"
    quantization: str | None = None
    kv_dtype: str = "auto"
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    graphs_in_budget: bool = False
    """Whether CUDA graphs count towards `utilization`, instead of using memory beyond it."""

    @property
    def attention_rank_count(self) -> int:
        return 1 if self.attention_dp else self.tp


@dataclass(frozen=True)
class RankMemory:
    """The memory use of one GPU. The cache sizes are None if unknown."""

    weight_bytes: int
    activation_bytes: int
    runtime_bytes: int
    bytes_per_token: int | None
    bytes_per_request: int | None
    """The KV cache and recurrent state of one request of `max_model_len` tokens."""

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.activation_bytes + self.runtime_bytes


@dataclass(frozen=True)
class MemoryEstimate:
    rank: RankMemory
    """The rank whose KV pool fits the fewest requests."""
    budget_bytes: int
    replica_count: int

    @property
    def kv_pool_bytes(self) -> int:
        return max(0, self.budget_bytes - self.rank.fixed_bytes)

    @property
    def max_concurrency(self) -> int | None:
        request_bytes = self.rank.bytes_per_request
        return self.kv_pool_bytes // request_bytes * self.replica_count if request_bytes else None

    def compute_shortfall(self, request_count: int = 1) -> int:
        """Return the bytes per GPU by which `request_count` requests exceed the budget, or 0."""
        requests_per_replica = math.ceil(request_count / self.replica_count)
        cache_bytes = requests_per_replica * (self.rank.bytes_per_request or 0)
        return max(0, self.rank.fixed_bytes + cache_bytes - self.budget_bytes)


def get_vllm_utilization(version: str | None, *, on_gaudi: bool = False) -> float:
    """Return vLLM's default `gpu_memory_utilization`. `version` is None if it is unknown."""
    if is_older_version(version, 0, 20):
        return 0.9
    has_extensible_cache = version and not on_gaudi and not is_older_version(version, 0, 34)
    return 1.0 if has_extensible_cache else DEFAULT_UTILIZATION


def is_vllm_budgeting_graphs(version: str | None) -> bool:
    return version is not None and not is_older_version(version, 0, 20)


def build_default_deployment(
    max_model_len: int, gpu: GpuSpec | None, vllm_version: str | None
) -> Deployment:
    on_gaudi = gpu is not None and infer_device_kind(gpu.name) == "hpu"
    utilization = get_vllm_utilization(vllm_version, on_gaudi=on_gaudi)
    graphs_in_budget = not on_gaudi and is_vllm_budgeting_graphs(vllm_version)
    return Deployment(max_model_len, utilization=utilization, graphs_in_budget=graphs_in_budget)


def estimate_memory(gpu: GpuSpec, size: ModelSize, deployment: Deployment) -> MemoryEstimate:
    budget = int(gpu.memory_bytes * deployment.utilization)
    ranks = estimate_rank_memory(size, deployment, gpu)
    rank = min(ranks, key=lambda rank: (budget - rank.fixed_bytes) / (rank.bytes_per_request or 1))
    return MemoryEstimate(rank, budget, deployment.tp // deployment.attention_rank_count)


def estimate_rank_memory(
    size: ModelSize, deployment: Deployment, gpu: GpuSpec | None = None
) -> list[RankMemory]:
    """Return the memory use of one rank in each pipeline stage."""
    dims, dtype_bytes = size.dimensions, get_dtype_bytes(deployment)
    # vLLM's default limits are higher on large GPUs.
    is_large_gpu = gpu is not None and gpu.memory_bytes >= 70 * GIB and gpu.key != "a100"
    batch_size = deployment.max_batch_size or (1024 if is_large_gpu else 256)
    token_budget = deployment.max_num_tokens or (8192 if is_large_gpu else 2048)
    mlp_bytes = token_budget * (3 * dims.intermediate_size + 4 * dims.hidden_size) * dtype_bytes
    sampler_bytes = batch_size * dims.vocab_size * SAMPLER_BYTES_PER_LOGIT
    sampler_bytes += token_budget * 2 * dims.hidden_size * dtype_bytes
    runtime_bytes = TENSOR_PARALLEL_RUNTIME_BYTES if deployment.tp > 1 else RUNTIME_BYTES
    runtime_bytes += CUDA_GRAPH_BYTES if deployment.graphs_in_budget else 0
    stages, ranks = _partition_layers(dims.layer_count, deployment.pp), []
    for stage in stages:
        weight_bytes = _compute_stage_weight_bytes(size, deployment, stage)
        weight_bytes += dims.rotary_elements * dtype_bytes
        # Activations peak in a layer's MLP or in the sampler, which only the last stage runs.
        activation_bytes = round(max(mlp_bytes, sampler_bytes if stage == stages[-1] else 0))
        caches = dims.caches and dims.caches[stage.start : stage.stop]
        cache_bytes = _compute_cache_bytes(caches, size, deployment, token_budget)
        ranks.append(RankMemory(weight_bytes, activation_bytes, runtime_bytes, *cache_bytes))
    return ranks


def compute_loaded_bytes(size: ModelSize, deployment: Deployment) -> int:
    """Return the size of all weights in the served precision."""
    return round(sum(_compute_group_bytes(group, size, deployment) for group in size.tensor_groups))


def get_dtype_bytes(deployment: Deployment) -> int:
    """Return the bytes per element. `auto` uses 16 bits, also for a float32 checkpoint."""
    if deployment.dtype not in ("auto", *DTYPE_BYTES):
        raise InputError(f"dtype {deployment.dtype!r} should be auto, {', '.join(DTYPE_BYTES)}.")
    return DTYPE_BYTES.get(deployment.dtype, 2)


def find_parallelism_error(size: ModelSize, deployment: Deployment) -> str | None:
    """Return the reason that engines would reject the deployment's tp, pp and ep, or None."""
    dims, tp, pp, ep = size.dimensions, deployment.tp, deployment.pp, deployment.ep
    if pp > dims.layer_count:
        return f"it has only {dims.layer_count} layers for {pp} pipeline stages"
    if ep > max(1, dims.expert_count):
        return f"it has {dims.expert_count or 'no'} experts for {ep} expert-parallel ranks"
    if tp % ep:
        return f"expert parallelism {ep} does not divide tensor parallelism {tp}"
    rank_count = deployment.attention_rank_count
    mlp_width = dims.expert_width or dims.intermediate_size
    mlp_rank_count = tp // ep if dims.expert_count else rank_count
    kv_head_counts = (cache.head_count or 1 for cache in dims.caches or ())
    for count, description, divisor in (
        (dims.head_count, "attention heads", rank_count),
        *((count, "KV heads", rank_count) for count in kv_head_counts if rank_count % count),
        (round_up(dims.vocab_size, _VOCABULARY_MULTIPLE), "vocabulary entries", rank_count),
        (mlp_width, "MLP columns", mlp_rank_count),
    ):
        if count % divisor:
            return f"its {count} {description} are not divisible by {divisor} ranks"
    if mlp_rank_count > 1 and mlp_width // mlp_rank_count % size.shard_alignment:
        return (
            f"{mlp_width} MLP columns on {mlp_rank_count} ranks split its quantization groups of "
            f"{size.shard_alignment}"
        )
    return None


def _partition_layers(layer_count: int, stage_count: int) -> list[range]:
    """Assign remainder layers to the stages before the last, which also runs the sampler."""
    quotient, remainder = divmod(layer_count, stage_count)
    sizes = [quotient] * (stage_count - 1 - remainder) + [quotient + 1] * remainder + [quotient]
    return [range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(stage_count)]


def _compute_group_bytes(group: TensorGroup, size: ModelSize, deployment: Deployment) -> float:
    method = None if size.formats else deployment.quantization
    if method and method not in LOAD_TIME_FORMATS:
        raise InputError(
            f"quantization={method!r} requires a pre-quantized checkpoint. Methods supported at "
            f"load time: {', '.join(LOAD_TIME_FORMATS)}."
        )
    if method and group.role in PROJECTION_ROLES:
        return LOAD_TIME_FORMATS[method].compute_bytes([group.float_count]) + group.quantized_bytes
    return group.float_count * get_dtype_bytes(deployment) + group.quantized_bytes


def _compute_stage_weight_bytes(size: ModelSize, deployment: Deployment, stage: range) -> int:
    dims, rank_count, ep = size.dimensions, deployment.attention_rank_count, deployment.ep
    is_first, is_last = stage.start == 0, stage.stop == dims.layer_count
    is_tied = all(group.role != "head" for group in size.tensor_groups)
    has_embedding = is_first or (is_last and is_tied)
    has_role = {"embedding": has_embedding, "head": is_last, "tower": is_first, "small": is_last}
    kv_head_count = max((cache.head_count for cache in dims.caches or ()), default=0) or rank_count
    expert_count = dims.expert_count or ep
    fractions = {
        "small": 1,
        "latent": 1,
        "kv": 1 / min(rank_count, kv_head_count),
        "experts": math.ceil(expert_count / ep) / expert_count * ep / deployment.tp,
    }
    shard_bytes = (
        _compute_group_bytes(group, size, deployment) * fractions.get(group.role, 1 / rank_count)
        for group in size.tensor_groups
        if (has_role[group.role] if group.layer_index is None else group.layer_index in stage)
    )
    return round(sum(shard_bytes))


def _compute_cache_bytes(
    caches: Sequence[LayerCache] | None, size: ModelSize, deployment: Deployment, token_budget: int
) -> tuple[int | None, int | None]:
    """Return the bytes per token and per request on one rank; None if `caches` is unknown."""
    if not caches:
        return None, None
    kv_dtype, rank_count = deployment.kv_dtype, deployment.attention_rank_count
    if kv_dtype.startswith(("fp8", "int8")) or (kv_dtype == "auto" and size.uses_fp8_cache):
        dtype_bytes = 1
    elif kv_dtype in ("auto", *DTYPE_BYTES):
        dtype_bytes = DTYPE_BYTES.get(kv_dtype) or get_dtype_bytes(deployment)
    else:
        raise InputError(f"KV cache dtype {kv_dtype!r} should be auto, fp8, bfloat16 or float16.")
    counts = Counter(cache._replace(state_bytes=0) for cache in caches if cache.elements_per_head)
    # vLLM pages layers in groups of equal size, and pads the last group of each cache type.
    min_count, max_count = min(counts.values(), default=1), max(counts.values(), default=1)
    group_size = max_count if max_count < 1.25 * min_count else min_count
    token_bytes, request_bytes = 0, sum(cache.state_bytes for cache in caches) // rank_count
    for cache, count in counts.items():
        slot_size = math.ceil(cache.head_count / rank_count) * cache.elements_per_head * dtype_bytes
        # A windowed layer also stores the tokens of the current step.
        length = min(deployment.max_model_len, (cache.window_tokens or 2**40) + token_budget)
        token_bytes += slot_size * count
        request_bytes += slot_size * round_up(count, group_size) * round_up(length, _BLOCK_TOKENS)
    return token_bytes, request_bytes


def format_gib(byte_count: float) -> str:
    return f"{byte_count / GIB:,.2f} GiB"
