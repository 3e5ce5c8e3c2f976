"""Detect the accelerators that this process may use, and collect facts for list conditions."""

import os
import platform
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import psutil

from harness.devices import hl_smi, host, nvml
from harness.devices.machine import GIB, VISIBILITY_VARIABLES, Device, DeviceKind, Machine
from harness.errors import DeviceError, InputError
from harness.files import MIB
from harness.spec.gpus import normalize_gpu_name

MAX_DECLARED_DEVICES = 1024

_NO_DEVICE_VALUES = ("", "-1", "none", "void", "nodevfiles")
_DECLARATION = re.compile(
    r"(?:(?P<count>\d{1,9})\s*[x\u00d7]\s*)?(?P<name>[a-z][^,]*?)(?<!\s)"
    r"(?:\s*,\s*(?P<size>\d{1,9}(?:\.\d+)?)\s*(?P<unit>[GM]i?B))?"
    r"(?:\s*,\s*sm_?(?P<sm>\d{2,3}))?",
    re.IGNORECASE,
)
# Vendors write GB and mean GiB.
_UNIT_BYTES = {"g": GIB, "m": MIB}


def detect_machine(declarations: Sequence[str] = ()) -> Machine:
    """Describe this machine. Any `declarations` replace device detection."""
    devices, driver = (_parse_devices(declarations), None) if declarations else _detect_devices()
    return Machine(
        hostname=socket.gethostname(),
        cpu=host.read_cpu_name(),
        cpu_count=host.count_cpus(),
        memory_bytes=host.read_memory_bytes(),
        devices=tuple(devices),
        driver=driver,
    )


def infer_device_kind(name: str) -> DeviceKind:
    return "hpu" if normalize_gpu_name(name).startswith("gaudi") else "cuda"


def _detect_devices() -> tuple[list[Device], str | None]:
    if _read_visible_ids("cuda") != []:
        gpus, driver = nvml.list_devices()
        if gpus:
            return _filter_slurm_allocation(_filter_visible("cuda", _map_cuda_names(gpus))), driver
    if _read_visible_ids("hpu") != []:
        cards, driver = hl_smi.list_devices()
        if cards:
            return _filter_visible("hpu", {card.id: card for card in cards}), driver
    return [], None


def _map_cuda_names(gpus: list[list[Device]]) -> dict[str, Device]:
    """Index devices by UUID and by GPU index. In MIG mode, an index selects the first instance."""
    if not any(gpus):
        raise DeviceError("Every GPU is in MIG mode without instances. Create one, or disable MIG.")
    if all(len(devices) == 1 and not devices[0].id.startswith("MIG-") for devices in gpus):
        gpus = [[replace(gpu, index=index)] for index, (gpu,) in enumerate(gpus)]
    by_index = {str(index): devices[0] for index, devices in enumerate(gpus) if devices}
    return {device.id: device for devices in gpus for device in devices} | by_index


def _filter_slurm_allocation(gpus: list[Device]) -> list[Device]:
    """Drop other jobs' GPUs where neither CUDA_VISIBLE_DEVICES nor a device cgroup hides them.

    Slurm's own variables hold node-wide indices in PCI order, with or without a cgroup.
    """
    variable = "SLURM_STEP_GPUS" if "SLURM_STEP_GPUS" in os.environ else "SLURM_JOB_GPUS"
    indices = re.findall(r"\d+", os.environ.get(variable, ""))
    if _read_visible_ids("cuda") is not None or not 0 < len(indices) < len(gpus):
        return gpus
    if max(map(int, indices)) >= len(gpus):
        raise DeviceError(
            f"{variable}={os.environ[variable]} is out of range for {len(gpus)} GPUs. "
            "Set CUDA_VISIBLE_DEVICES to the job's GPUs."
        )
    return [gpus[int(index)] for index in indices]


def _read_visible_ids(kind: DeviceKind) -> list[str] | None:
    """Return the entries of the visibility variable, or None if all devices are visible."""
    value = os.environ.get(VISIBILITY_VARIABLES[kind], "all")
    if value.strip() == "all":
        return None
    entries = map(str.strip, value.split(","))
    return list(takewhile(lambda entry: entry.lower() not in _NO_DEVICE_VALUES, entries))


def _filter_visible(kind: DeviceKind, names: dict[str, Device]) -> list[Device]:
    def resolve_entry(entry: str) -> Device:
        # CUDA accepts any unique prefix of a UUID.
        matches = [name for name in names if "-" in entry and name.startswith(entry)]
        if entry in names or len(matches) == 1:
            return names.get(entry) or names[matches[0]]
        raise DeviceError(
            f"{VISIBILITY_VARIABLES[kind]} names {entry!r}, which matches no unique device. "
            f"Unset it, or choose from {', '.join(sorted(names))}."
        )

    entries = _read_visible_ids(kind)
    return list(dict.fromkeys(names.values() if entries is None else map(resolve_entry, entries)))


def _parse_devices(lines: Sequence[str]) -> list[Device]:
    devices = [device for line in lines for device in _parse_declaration(line)]
    kind = devices[0].kind
    if any(device.kind != kind for device in devices):
        raise InputError("recipebench_devices: declares both GPUs and Gaudi cards. Keep one kind.")
    numbered = (replace(device, id=str(index)) for index, device in enumerate(devices))
    return _filter_visible(kind, {device.id: device for device in numbered})


def _parse_declaration(line: str) -> list[Device]:
    match = _DECLARATION.fullmatch(line.strip())
    if not match or not 1 <= (count := int(match["count"] or 1)) <= MAX_DECLARED_DEVICES:
        raise InputError(
            f"recipebench_devices: {line!r} should read like '8 x NVIDIA H100, 80 GiB, sm90', with "
            f"a count from 1 to {MAX_DECLARED_DEVICES}. Only the name is required."
        )
    name, size, unit, sm_version = match.group("name", "size", "unit", "sm")
    memory_bytes = int(float(size) * _UNIT_BYTES[unit[0].lower()]) if size else None
    capability = int(sm_version) / 10 if sm_version else None
    return [Device(infer_device_kind(name), "", name, memory_bytes, capability)] * count


def collect_facts(machine: Machine) -> dict[str, Any]:
    first = machine.devices[0] if machine.devices else None
    capability = (first and first.compute_capability) or 0.0
    system, distribution = platform.uname(), {}
    with suppress(OSError):
        distribution = platform.freedesktop_os_release()
    available_bytes = min(psutil.virtual_memory().available, machine.memory_bytes)
    return {
        "accelerator": machine.accelerator or "cpu",
        "gpu": first.name.replace("NVIDIA", "").strip() if first else "",
        "gpu_memory": ((first and first.memory_bytes) or 0) / MIB,
        "system_gpu_count": len(machine.devices),
        "compute_capability": capability,
        "supports_fp8": capability >= 8.9,
        "supports_tf32": capability >= 8.0,
        "supports_int8": capability >= 6.1,
        "cpu": system.machine,
        "sysname": system.system,
        "linux_distribution_name": distribution.get("ID", ""),
        "linux_version": distribution.get("VERSION_ID", ""),
        "linux_codename": distribution.get("VERSION_CODENAME", ""),
        "host_mem_total_mib": machine.memory_bytes // MIB,
        "host_mem_available_mib": available_bytes // MIB,
        "hostname": machine.hostname,
        "is_aarch64": system.machine == "aarch64",
        "is_linux": system.system == "Linux",
        "is_wsl": "microsoft" in system.release.lower(),
        "is_power": system.machine.startswith("ppc"),
        "is_native_windows": system.system == "Windows",
    }
