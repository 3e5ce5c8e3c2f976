"""The user's overrides of an engine's predicted memory size, and the memory capacity."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.devices.machine import GIB, Device, Machine
from harness.errors import InputError
from harness.spec.recipe import MemoryOverride, Recipe
from harness.spec.settings import Settings

_OVERRIDE_PATTERN = re.compile(r"(?P<number>\d+(\.\d*)?|\.\d+)\s*(?P<unit>gib|x)", re.IGNORECASE)


@dataclass(frozen=True)
class MemorySize:
    bytes_per_device: int
    source: str
    is_measured: bool = False

    @property
    def gib(self) -> float:
        return self.bytes_per_device / GIB


def apply_memory_override(
    size: MemorySize | None, recipe: Recipe, settings: Settings
) -> MemorySize | None:
    override = resolve_memory_override(recipe, settings)
    origin = "the recipe's memory" if override == recipe.memory else "recipebench_memory"
    if override.size_gib:
        return MemorySize(round(override.size_gib * GIB), origin)
    if override.multiplier and size and not size.is_measured:
        source = f"{size.source} x {override.multiplier:g} ({origin})"
        return MemorySize(round(size.bytes_per_device * override.multiplier), source)
    return size


def resolve_memory_override(recipe: Recipe, settings: Settings) -> MemoryOverride:
    """Return the recipe's override if it has one, else the one for its engine in `settings`."""
    is_default = recipe.memory == MemoryOverride()
    return parse_memory_override(recipe.engine, settings) if is_default else recipe.memory


def parse_memory_override(engine: str, settings: Settings) -> MemoryOverride:
    if engine not in settings.memory:
        return MemoryOverride()
    match = _OVERRIDE_PATTERN.fullmatch(settings.memory[engine])
    if not match or not (number := float(match["number"])):
        raise InputError(
            f"recipebench_memory: '{engine} = {settings.memory[engine]}' should give a size, as in "
            f"'{engine} = 40 GiB', or a multiplier, as in '{engine} = 1.25x'."
        )
    is_multiplier = match["unit"].lower() == "x"
    return MemoryOverride(multiplier=number) if is_multiplier else MemoryOverride(size_gib=number)


def get_memory_capacity(
    devices: Sequence[Device], machine: Machine, settings: Settings
) -> MemorySize | None:
    """Return the memory of the smallest device, or of the machine if there is none."""
    if not devices:
        return MemorySize(machine.memory_bytes, "the machine's memory")
    smallest = min(device.memory_bytes or 0 for device in devices)
    source = "recipebench_devices" if settings.devices else "the driver"
    return MemorySize(smallest, source) if smallest else None
