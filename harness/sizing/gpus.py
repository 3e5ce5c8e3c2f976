"""Specifications of the built-in accelerators, and their lookup by name."""

import re
from dataclasses import dataclass, replace

from harness.devices.machine import GIB
from harness.errors import InputError, format_suggestions
from harness.files import MIB
from harness.spec.gpus import normalize_gpu_name

DRIVER_RESERVED_BYTES = 470 * MIB
"""The driver's part of the reported memory: 79.19 of an H100's 79.65 GiB are usable."""

_AMPERE_FORMATS = frozenset({"awq", "gptq", "int8", "mxfp4"})
_HOPPER_FORMATS = _AMPERE_FORMATS | {"fp8"}
_BLACKWELL_FORMATS = _HOPPER_FORMATS | {"nvfp4"}
_MI300_FORMATS = _HOPPER_FORMATS - {"int8"}


@dataclass(frozen=True)
class GpuSpec:
    name: str
    nominal_gb: float
    memory_bytes: int
    """The memory available to an engine."""
    formats: frozenset[str] = frozenset()
    """Supported quantization formats; FP8 only with native FP8 compute."""
    node_gpu_counts: tuple[int, ...] = (1, 2, 4, 8)
    """Typical numbers of this GPU per machine."""

    @property
    def key(self) -> str:
        return normalize_gpu_name(self.name)


def _compute_usable_bytes(mib: int) -> int:
    return mib * MIB - DRIVER_RESERVED_BYTES


# A name without a memory size resolves to the first entry with that chip.
GPU_SPECS = (
    GpuSpec("L4", 24, _compute_usable_bytes(23034), _HOPPER_FORMATS),
    GpuSpec("A10", 24, _compute_usable_bytes(23028), _AMPERE_FORMATS),
    GpuSpec("L40S", 48, _compute_usable_bytes(46068), _HOPPER_FORMATS),
    GpuSpec("A100-80GB", 80, round(79.2 * GIB), _AMPERE_FORMATS),
    GpuSpec("A100-40GB", 40, _compute_usable_bytes(40960), _AMPERE_FORMATS),
    GpuSpec("H100", 80, _compute_usable_bytes(81559), _HOPPER_FORMATS),
    GpuSpec("H200", 141, _compute_usable_bytes(143771), _HOPPER_FORMATS),
    GpuSpec("B200", 180, _compute_usable_bytes(183359), _BLACKWELL_FORMATS),
    GpuSpec("GB200", 186, _compute_usable_bytes(189471), _BLACKWELL_FORMATS, (1, 2, 4)),
    GpuSpec("MI300X", 192, _compute_usable_bytes(196288), _MI300_FORMATS),
    GpuSpec("Gaudi2", 96, round(94.62 * GIB), frozenset({"fp8"})),
    GpuSpec("Gaudi3", 128, round(126.5 * GIB), frozenset({"fp8"})),
)


def find_gpu(name: str, nominal_gb: float | None = None) -> GpuSpec | None:
    """Return the spec, or None. A size that no built-in variant has is read as decimal GB."""
    size_match = re.search(r"(?<![a-z\d])([1-9]\d{0,3}) ?gi?b", name, re.IGNORECASE)
    nominal_gb = nominal_gb or (float(size_match[1]) if size_match else None)
    chip = normalize_gpu_name(name.replace(size_match[0], "") if size_match else name)
    variants = [gpu for gpu in GPU_SPECS if gpu.key == chip]
    if nominal_gb is None:
        # An NVL card has the same chip, but its memory size may differ.
        return variants[0] if variants and not re.search(r"nvl\b", name, re.IGNORECASE) else None
    base = replace(variants[0], name=name) if variants else GpuSpec(name, 0, 0)
    matches = (gpu for gpu in variants if abs(gpu.nominal_gb / nominal_gb - 1) < 0.08)
    return next(matches, replace(base, nominal_gb=nominal_gb, memory_bytes=int(nominal_gb * 1e9)))


def require_gpu(name: str) -> GpuSpec:
    if gpu := find_gpu(name):
        return gpu
    names = [gpu.name for gpu in GPU_SPECS]
    hint = format_suggestions(name.upper(), names) or f" Built-in GPUs: {', '.join(names)}."
    raise InputError(f"Unknown GPU {name!r}.{hint} For another GPU, pass --gpu-memory in GiB.")
