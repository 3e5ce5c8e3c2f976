"""The machine that a case runs on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

GIB = 2**30

DeviceKind = Literal["cuda", "hpu"]
VISIBILITY_VARIABLES: dict[DeviceKind, str] = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "hpu": "HABANA_VISIBLE_MODULES",
}


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    id: str
    """A UUID, a Gaudi module id, or the index of a declared device."""
    name: str
    memory_bytes: int | None = None
    compute_capability: float | None = None
    index: int | None = None
    """A GPU's index in PCI bus order; None with MIG, where CUDA has no such indices."""

    @property
    def visibility_variable(self) -> str:
        """The environment variable that selects it."""
        return VISIBILITY_VARIABLES[self.kind]


def build_visibility_env(devices: Sequence[Device]) -> dict[str, str]:
    """Return variables that expose only `devices`. Many vLLM versions crash on a UUID."""
    if not devices:
        return {}
    names = (device.id if device.index is None else str(device.index) for device in devices)
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if devices[0].kind == "cuda" else {}
    return {devices[0].visibility_variable: ",".join(names), **order}


@dataclass(frozen=True)
class Machine:
    hostname: str
    cpu: str
    cpu_count: int
    """The cores that this process may use."""
    memory_bytes: int
    devices: tuple[Device, ...] = ()
    """The accelerators that this process may use."""
    driver: str | None = None

    @property
    def accelerator(self) -> DeviceKind | None:
        return self.devices[0].kind if self.devices else None

    def describe_hardware(self, device_count: int = 1) -> str:
        """Describe `device_count` accelerators, or the CPU if there is no accelerator."""
        if not self.devices:
            return f"CPU: {self.cpu}, {self.cpu_count} cores"
        name = self.devices[0].name
        return name if device_count == 1 else f"{device_count} x {name}"
