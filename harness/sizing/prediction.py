"""Predict a launch's memory size and memory fraction on this machine from the model's size."""

from contextlib import suppress

from harness.devices.host import detect_cpu_dtype
from harness.devices.inventory import detect_machine
from harness.devices.machine import GIB, Machine
from harness.errors import CaseSkippedError, InputError
from harness.models.references import get_model_reference
from harness.planning.plan import Plan
from harness.sizing.checkpoint import compute_model_size, estimate_model_size
from harness.sizing.memory_fractions import convert_to_engine_fraction, get_memory_model
from harness.sizing.model_size import ModelSize
from harness.sizing.overrides import MemorySize, resolve_memory_override
from harness.sizing.preflight import (
    can_estimate_memory,
    check_device_memory,
    find_largest_rank,
    find_smallest_gpu,
)
from harness.spec.settings import Settings


def predict_memory_size(
    plan: Plan,
    machine: Machine,
    settings: Settings,
    measured_gib: float | None = None,
    version: str | None = None,
) -> MemorySize | None:
    """Return the size, or None if unknown. Raise CaseSkippedError if it clearly cannot fit.

    `measured_gib` is from an earlier run of the same launch config, which shows that it fits.
    `version` is the engine's, or None if it is unknown.
    """
    recipe = plan.recipe
    if measured_gib:
        return MemorySize(round(measured_gib * GIB), "measured in an earlier run", is_measured=True)
    if not (get_memory_model(plan) and can_estimate_memory(recipe)):
        return None
    override = resolve_memory_override(recipe, settings)

    def predict_from(size: ModelSize) -> MemorySize | None:
        used_bytes = check_device_memory(plan, machine, size, override, detect_cpu_dtype(), version)
        return MemorySize(used_bytes, f"predicted from {size.source}") if used_bytes else None

    try:
        try:
            return predict_from(estimate_model_size(get_model_reference(recipe)))
        except CaseSkippedError:  # Confirm with the exact size before skipping a case.
            return predict_from(compute_model_size(get_model_reference(recipe)))
    except InputError:
        return None


def convert_memory_fraction(plan: Plan, settings: Settings) -> float | None:
    """Return `convert_to_engine_fraction()` for this machine's GPU; None if its size is unknown."""
    fraction = plan.free_memory_fraction or plan.utilization
    if not fraction or not (gpu := find_smallest_gpu(detect_machine(settings.devices))):
        return None
    rank = None
    if get_memory_model(plan) and can_estimate_memory(plan.recipe):
        with suppress(InputError):
            size = estimate_model_size(get_model_reference(plan.recipe))
            rank = find_largest_rank(plan, size, gpu)
    return convert_to_engine_fraction(plan, gpu, rank)
