"""NVIDIA GPUs, read through NVML. Nothing here changes a GPU's settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pynvml

from harness.devices import host
from harness.devices.machine import GIB, Device
from harness.errors import DeviceError

Handle = Any

_NO_DRIVER_ERRORS = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_PCI_VENDOR = "0x10de"
# Old drivers have only the first name of each pair, and CUDA 14 only the second.
_TEMPERATURE_QUERIES = ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV")
_THROTTLE_QUERIES = (
    "nvmlDeviceGetCurrentClocksThrottleReasons",
    "nvmlDeviceGetCurrentClocksEventReasons",
)
# The bits of nvmlClocksEventReasons that indicate involuntary throttling of a busy GPU.
_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


class GpuReading(NamedTuple):
    """A device's state. A field that it does not support is None."""

    memory_gib: float | None
    utilization: float | None
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    temperature_c: float | None
    power_w: float | None
    throttle: str | None
    """Comma-separated reasons; empty if the clocks are not throttled."""


def list_devices() -> tuple[list[list[Device]], str | None]:
    """Return each GPU or its MIG instances, in nvidia-smi's order, and the driver version."""
    try:
        pynvml.nvmlInit()
        try:
            gpus = [_list_gpu_instances(handle) for handle in _iter_permitted_gpus()]
            return gpus, pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        is_missing = error.value in _NO_DRIVER_ERRORS
        if is_missing and not host.is_driver_expected(_PCI_VENDOR, "nvidia[0-9]*"):
            return [], None
        raise DeviceError(
            f"The NVIDIA driver query failed: {error}. Repair it until nvidia-smi works, "
            "or set CUDA_VISIBLE_DEVICES to an empty value to run on the CPU."
        ) from None


def _iter_permitted_gpus() -> Iterator[Handle]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            yield pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            # The count includes the GPUs that a cgroup reserves for other jobs.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                raise


def _list_gpu_instances(gpu: Handle) -> list[Device]:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(gpu)
    handles = [gpu]
    mode = _try_query(pynvml.nvmlDeviceGetMigMode, gpu)
    if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu))
        query = pynvml.nvmlDeviceGetMigDeviceHandleByIndex
        handles = [handle for slot in slots if (handle := _try_query(query, gpu, slot)) is not None]
    return [
        Device(
            kind="cuda",
            id=pynvml.nvmlDeviceGetUUID(handle),
            name=pynvml.nvmlDeviceGetName(handle),
            memory_bytes=getattr(_query_memory(handle), "total", None),
            compute_capability=float(f"{major}.{minor}"),
        )
        for handle in handles
    ]


@contextmanager
def open_device(device: Device) -> Iterator[Handle | None]:
    """Yield the handle, or None if NVML is absent or does not list `device` (a declared one)."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield _try_query(pynvml.nvmlDeviceGetHandleByUUID, device.id)
    finally:
        _try_query(pynvml.nvmlShutdown)


def read_used_bytes(handle: Handle) -> int | None:
    return getattr(_query_memory(handle), "used", None)


def read_utilization(handle: Handle) -> float | None:
    rates = _try_query(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return None if rates is None else rates.gpu / 100


def read_energy_j(handle: Handle) -> float | None:
    """Return the energy used since the driver was loaded."""
    return _divide_optional(_try_query(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle), 1000)


def list_process_ids(handle: Handle) -> list[int]:
    """Return PIDs in the host's namespace, which differs from a container's."""
    processes = _try_query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return [process.pid for process in processes or ()]


def read_sensors(handle: Handle) -> GpuReading:
    throttle = None
    if (bitmask := _query_any(_THROTTLE_QUERIES, handle)) is not None:
        throttle = ",".join(name for bit, name in _THROTTLE_REASONS.items() if bitmask & bit)
    return GpuReading(
        memory_gib=_divide_optional(read_used_bytes(handle), GIB),
        utilization=read_utilization(handle),
        sm_clock_mhz=_try_query(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=_try_query(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        temperature_c=_query_any(_TEMPERATURE_QUERIES, handle, pynvml.NVML_TEMPERATURE_GPU),
        power_w=_divide_optional(_try_query(pynvml.nvmlDeviceGetPowerUsage, handle), 1000),
        throttle=throttle,
    )


def _query_memory(handle: Handle) -> Any:
    # Version 2, like nvidia-smi, does not count the driver's reserve as used. It needs driver 510.
    query = pynvml.nvmlDeviceGetMemoryInfo
    return _try_query(query, handle, pynvml.nvmlMemory_v2) or _try_query(query, handle)


def _query_any(names: tuple[str, ...], *arguments: Any) -> Any:
    queries = (getattr(pynvml, name) for name in names if hasattr(pynvml, name))
    results = (_try_query(query, *arguments) for query in queries)
    return next((result for result in results if result is not None), None)


def _try_query(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return None


def _divide_optional(value: int | None, divisor: int) -> float | None:
    return None if value is None else value / divisor
