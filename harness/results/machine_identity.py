"""Compare stored machines. A host name is not enough: it changes in containers, or is shared."""

import math
from collections import Counter

from harness.devices.machine import Machine

_MEMORY_TOLERANCE = 0.05
"""The reported total depends on the kernel and the firmware."""


def is_same_platform(machine: Machine, other: Machine) -> bool:
    """Compare everything except the host name and the accelerators."""
    return (machine.cpu, machine.cpu_count) == (other.cpu, other.cpu_count) and math.isclose(
        machine.memory_bytes, other.memory_bytes, rel_tol=_MEMORY_TOLERANCE
    )


def is_same_kind(machine: Machine, other: Machine) -> bool:
    return is_same_platform(machine, other) and count_devices(machine) == count_devices(other)


def is_same_host(machine: Machine, other: Machine) -> bool:
    return machine.hostname == other.hostname and is_same_platform(machine, other)


def may_be_same_machine(machine: Machine, earlier: Machine) -> bool:
    """Return whether `machine` can be `earlier`, with another host name or without some devices."""
    return machine.hostname == earlier.hostname or (
        is_same_platform(machine, earlier) and count_devices(machine) <= count_devices(earlier)
    )


def has_lost_devices(machine: Machine, earlier: Machine) -> bool:
    """A device that was replaced by another model is lost too."""
    return bool(count_devices(earlier) - count_devices(machine))


def count_devices(machine: Machine) -> Counter[str]:
    return Counter(device.name for device in machine.devices)


def describe_devices(machine: Machine) -> str:
    counts = count_devices(machine).items()
    return ", ".join(f"{count} x {name}" for name, count in counts) or "no accelerator"
