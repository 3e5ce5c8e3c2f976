"""Memory models: how an engine's memory fraction flag and its default determine its usage."""

from dataclasses import dataclass

from harness.errors import InputError
from harness.planning.plan import Plan
from harness.sizing.gpus import GpuSpec
from harness.sizing.memory import RankMemory, format_gib
from harness.spec.synonyms import FREE_FRACTION

_DEFAULT_FREE_FRACTION = 0.9


@dataclass(frozen=True)
class MemoryModel:
    """An engine that loads the checkpoint, and whose flag is a fraction of the free memory.

    An engine whose flag has another base overrides the methods. In them, `version` is the
    engine's, or None if it is unknown.
    """

    requires_full_context_cache: bool = False
    """Whether the engine starts only if the KV cache holds a request of `max_seq_len` tokens."""
    limits_cache_to_batch: bool = False
    """Whether the KV cache is at most `max_batch_size` requests of `max_seq_len` tokens."""
    cpu_process_bytes: int | None = None
    """The memory of its process on a CPU, without a model. None disables prediction there."""

    def convert_fraction(self, plan: Plan, gpu: GpuSpec, rank: RankMemory | None) -> float | None:
        """Return the flag's value for the recipe's fraction, or None if it stays unconverted."""
        if not (rank and plan.utilization) or rank.fixed_bytes >= gpu.memory_bytes:
            return None
        pool_bytes = compute_pool_bytes(plan.utilization, gpu, rank)
        # TensorRT-LLM rejects 0 and 1.
        return min(max(round(pool_bytes / (gpu.memory_bytes - rank.fixed_bytes), 3), 0.001), 0.999)

    def predict_utilization(
        self, plan: Plan, gpu: GpuSpec, rank: RankMemory, version: str | None
    ) -> float:
        """Return the fraction of the device that the engine takes for `rank` and the KV cache."""
        convert_to_engine_fraction(plan, gpu, rank)  # Rejects a utilization that is too low.
        free_fraction = plan.free_memory_fraction or _DEFAULT_FREE_FRACTION
        return plan.utilization or compute_utilization(free_fraction, gpu, rank)

    def is_budgeting_graphs(self, gpu: GpuSpec, version: str | None) -> bool:
        """Return whether CUDA graphs count against the utilization."""
        return False


def get_memory_model(plan: Plan) -> MemoryModel | None:
    model = plan.capabilities.memory_model  # Untyped there: planning cannot import sizing.
    assert model is None or isinstance(model, MemoryModel), f"memory_model={model!r} is invalid"
    return model


def convert_to_engine_fraction(plan: Plan, gpu: GpuSpec, rank: RankMemory | None) -> float | None:
    """Return the recipe's memory fraction as a value of the engine's flag.

    None means that there is nothing to convert, or that the conversion needs `rank`.
    """
    model, fraction = get_memory_model(plan), plan.utilization or plan.free_memory_fraction
    if not (model and fraction) or FREE_FRACTION in plan.flag_values:
        return None
    return model.convert_fraction(plan, gpu, rank)


def compute_utilization(free_fraction: float, gpu: GpuSpec, rank: RankMemory) -> float:
    """Return the device fraction in use if the KV cache takes `free_fraction` of the remainder."""
    used_bytes = rank.fixed_bytes + free_fraction * (gpu.memory_bytes - rank.fixed_bytes)
    return min(1, round(used_bytes / gpu.memory_bytes, 3))


def compute_pool_bytes(utilization: float, gpu: GpuSpec, rank: RankMemory) -> float:
    budget, field = utilization * gpu.memory_bytes, "llm_api_options.gpu_memory_utilization"
    if budget <= rank.fixed_bytes < gpu.memory_bytes:
        raise InputError(
            f"{field}: {utilization:g} of the {gpu.name} is {format_gib(budget)}, but weights and "
            f"activations need {format_gib(rank.fixed_bytes)}. Raise it above "
            f"{rank.fixed_bytes / gpu.memory_bytes:.2f}.",
            field,
        )
    return max(0, budget - rank.fixed_bytes)
