"""Machine shapes, and the best deployment of a model that fits each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from harness.devices.inventory import infer_device_kind
from harness.sizing.gpus import GPU_SPECS, GpuSpec
from harness.sizing.memory import (
    Deployment,
    MemoryEstimate,
    estimate_memory,
    find_parallelism_error,
    format_gib,
)
from harness.sizing.model_size import ModelSize

MIN_FALLBACK_CONTEXT = 2048
_FALLBACK_QUANTIZATIONS = ("fp8", "bitsandbytes")
_MAX_MACHINES = 16


@dataclass(frozen=True)
class MachineShape:
    name: str
    gpu: GpuSpec
    gpu_count: int
    catalog_formats: frozenset[str] = frozenset()
    """The quantization formats that the catalog lists."""
    catalog_fields: Mapping[str, Any] = field(default_factory=dict)
    """The unmodified catalog entry."""

    @property
    def memory_bytes(self) -> int:
        return self.gpu_count * self.gpu.memory_bytes


BUILTIN_SHAPES = tuple(
    MachineShape(f"{n}x{gpu.name}", gpu, n) for gpu in GPU_SPECS for n in gpu.node_gpu_counts
)


class CapacityRequirement(NamedTuple):
    context_lengths: tuple[int, ...]
    """The acceptable context lengths, in order of preference."""
    request_count: int = 1


class ShapeCandidate(NamedTuple):
    shape: MachineShape
    deployment: Deployment
    estimate: MemoryEstimate


def list_context_lengths(max_length: int) -> tuple[int, ...]:
    lengths = (MIN_FALLBACK_CONTEXT << shift for shift in range(max_length.bit_length()))
    return max_length, *sorted((length for length in lengths if length < max_length), reverse=True)


def sort_shapes(shapes: Sequence[MachineShape]) -> list[MachineShape]:
    return sorted(shapes, key=lambda shape: (shape.memory_bytes, shape.gpu_count, shape.name))


def choose_deployment(
    shape: MachineShape, size: ModelSize, requirement: CapacityRequirement, base: Deployment
) -> ShapeCandidate | None:
    """Return the first variant of `base` that fits, reducing the context before the precision."""
    for variant in _list_deployments(shape, size, base):
        for length in requirement.context_lengths:
            deployment = replace(variant, max_model_len=length)
            estimate = estimate_memory(shape.gpu, size, deployment)
            if not estimate.compute_shortfall(requirement.request_count):
                return ShapeCandidate(shape, deployment, estimate)
    return None


def find_smallest_shape(size: ModelSize, deployment: Deployment) -> ShapeCandidate | None:
    """Return the smallest built-in shape that fits one request at this context and precision."""
    requirement = CapacityRequirement((deployment.max_model_len,))
    for shape in sort_shapes(BUILTIN_SHAPES):
        candidate = choose_deployment(shape, size, requirement, deployment)
        if candidate and candidate.deployment.quantization == deployment.quantization:
            return candidate
    return None


def describe_shortfall(
    shapes: Sequence[MachineShape],
    size: ModelSize,
    requirement: CapacityRequirement,
    build_base: Callable[[MachineShape], Deployment],
) -> str:
    """Describe the smallest memory shortfall among `shapes`, and the shapes that would fit.

    `build_base` returns a shape's base deployment, at the shortest acceptable context length.
    """
    length, request_count = requirement.context_lengths[-1], requirement.request_count
    candidates = [
        ShapeCandidate(shape, deployment, estimate_memory(shape.gpu, size, deployment))
        for shape in shapes
        for deployment in _list_deployments(shape, size, build_base(shape))
    ]
    if not candidates:
        if any(_supports_formats(shape, size) for shape in shapes):
            return "The model cannot be sharded across the GPUs of any shape. Try fewer GPUs."
        names = ", ".join(gpu.name for gpu in GPU_SPECS if gpu.formats.issuperset(size.formats))
        remedy = f"These GPUs do: {names}." if names else "List it under `quantization`."
        return f"No shape in the catalog supports {' and '.join(size.formats)}. {remedy}"
    candidates.sort(key=lambda candidate: candidate.estimate.compute_shortfall(request_count))
    closest, deployment, estimate = candidates[0]
    precision = f", even with {deployment.quantization}" if deployment.quantization else ""
    message = (
        f"Nothing fits. {closest.name} is closest: {request_count} x {length} tokens need "
        f"{format_gib(estimate.compute_shortfall(request_count))} more per GPU{precision}."
    )
    if estimate.max_concurrency:
        message += f" It fits {estimate.max_concurrency} such requests."
    clusters = [
        replace(closest, name=f"{count} x {closest.name}", gpu_count=count * closest.gpu_count)
        for count in range(2, _MAX_MACHINES + 1)
    ]
    for alternatives in (sort_shapes(BUILTIN_SHAPES), clusters):
        for shape in alternatives:
            if candidate := choose_deployment(shape, size, requirement, build_base(shape)):
                deployment = candidate.deployment
                precision = f", with {deployment.quantization}" if deployment.quantization else ""
                parallelism = f"TP {deployment.tp}, PP {deployment.pp}"
                message += f" {shape.name} would fit ({parallelism}{precision})."
                break
    return message


def _supports_formats(shape: MachineShape, size: ModelSize) -> bool:
    return (shape.gpu.formats | shape.catalog_formats).issuperset(size.formats)


def _list_deployments(shape: MachineShape, size: ModelSize, base: Deployment) -> list[Deployment]:
    """Return variants of `base` with the largest valid tp, in order of decreasing precision."""
    if not _supports_formats(shape, size):
        return []
    # FP8 on Gaudi needs a calibrated checkpoint.
    is_gaudi = infer_device_kind(shape.gpu.name) == "hpu"
    load_time_formats = shape.catalog_formats or (() if is_gaudi else shape.gpu.formats)
    methods = [base.quantization]
    if not size.formats and not base.quantization:
        methods += [name for name in _FALLBACK_QUANTIZATIONS if name in load_time_formats]
    elif not size.formats and base.quantization not in load_time_formats:
        return []
    for tp in range(min(shape.gpu_count, max(shape.gpu.node_gpu_counts)), 0, -1):
        for ep in (1, tp):
            deployment = replace(base, tp=tp, pp=shape.gpu_count // tp, ep=ep, attention_dp=False)
            if shape.gpu_count % tp == 0 and not find_parallelism_error(size, deployment):
                return [replace(deployment, quantization=method) for method in methods]
    return []
