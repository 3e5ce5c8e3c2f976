"""The CPU, memory and PCI devices that are available to this process."""

import math
import os
import platform
import re
from pathlib import Path

import psutil

ROOT = Path("/")
_ACCELERATOR_CLASSES = ("0x03", "0x12")  # PCI: display controller, processing accelerator


def read_cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read_text(ROOT / "proc/cpuinfo"), re.MULTILINE)
    return match[1].strip() if match else platform.machine()


def detect_cpu_dtype() -> str:
    """Return the dtype in which this CPU runs a model fastest."""
    return "bfloat16" if "avx512_bf16" in _read_text(ROOT / "proc/cpuinfo") else "float32"


def count_cpus() -> int:
    """Return the size of the affinity mask, or the cgroup's CPU quota if that is lower."""
    core_count = len(os.sched_getaffinity(0))
    quota, _, period = _read_text(ROOT / "sys/fs/cgroup/cpu.max").partition(" ")
    return min(core_count, math.ceil(int(quota) / int(period))) if quota.isdigit() else core_count


def read_memory_bytes() -> int:
    """Return the total memory, or the cgroup's limit if that is lower."""
    total = psutil.virtual_memory().total
    limit = _read_text(ROOT / "sys/fs/cgroup/memory.max")
    return min(total, int(limit)) if limit.isdigit() else total


def is_driver_expected(pci_vendor: str, device_glob: str) -> bool:
    """Return whether an accelerator of `pci_vendor` is present, so a missing driver is an error.

    A container sees its host's PCI bus. A card that has a driver but no device file was not passed
    to the container, and does not count.
    """
    return any((ROOT / "dev").glob(device_glob)) or any(
        _read_text(card / "vendor") == pci_vendor
        and _read_text(card / "class").startswith(_ACCELERATOR_CLASSES)
        and not (card / "driver").exists()
        for card in ROOT.glob("sys/bus/pci/devices/*")
    )


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
