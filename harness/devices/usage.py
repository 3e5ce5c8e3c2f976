"""Query the current usage of devices, and wait until they are idle."""

import time
from collections.abc import Sequence

from harness.devices import hl_smi, nvml
from harness.devices.machine import GIB, Device
from harness.errors import DeviceError

POLL_INTERVAL_S = 0.5
# A desktop or an idle Gaudi's firmware uses some memory without affecting measurements.
MAX_IDLE_BYTES = GIB
MAX_IDLE_MEMORY_FRACTION = 0.05
MAX_IDLE_UTILIZATION = 0.10


def query_used_bytes(device: Device) -> int | None:
    """Return the memory that all processes use on `device`, or None if the query fails."""
    if device.kind == "hpu":
        try:
            return hl_smi.read_used_bytes(device)
        except DeviceError:
            return None
    with nvml.open_device(device) as handle:
        return None if handle is None else nvml.read_used_bytes(handle)


def wait_until_idle(devices: Sequence[Device], timeout_s: float) -> None:
    """Return once all the devices are idle. One that cannot be read counts as idle."""
    deadline = time.monotonic() + timeout_s
    while busy := [activity for device in devices if (activity := _describe_activity(device))]:
        if time.monotonic() >= deadline:
            raise DeviceError(
                f"Still busy after {timeout_s:g} s: {'; '.join(busy)}. Stop that work, or choose "
                f"other devices with {devices[0].visibility_variable}."
            )
        time.sleep(POLL_INTERVAL_S)


def _describe_activity(device: Device) -> str | None:
    """Describe the usage of a busy device; return None if memory and utilization are both low.

    Process ids are only informative: in a container, NVML reports the host's ids or none.
    """
    used_bytes, utilization, process_ids = query_used_bytes(device) or 0, 0.0, []
    with nvml.open_device(device) as handle:
        if handle is not None:
            utilization = nvml.read_utilization(handle) or 0.0
            process_ids = nvml.list_process_ids(handle)
    reasons = []
    if used_bytes > max(MAX_IDLE_BYTES, MAX_IDLE_MEMORY_FRACTION * (device.memory_bytes or 0)):
        reasons.append(f"{used_bytes / GIB:.1f} GiB in use")
    if utilization > MAX_IDLE_UTILIZATION:
        reasons.append(f"{utilization:.0%} utilization")
    if not reasons:
        return None
    hint = f" (process ids on the host: {', '.join(map(str, process_ids))})" if process_ids else ""
    return f"{device.name} {device.id} has {' and '.join(reasons)}{hint}"
