"""Fake drivers: NVML's functions, `hl-smi`, and the files under /dev and /sys."""

import os
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from harness.devices import host
from harness.devices.machine import GIB

RESERVED_BYTES = GIB // 2


@dataclass
class FakeGpu:
    """A field that is None is not supported; one that is callable is called for each reading."""

    uuid: str
    name: str = "NVIDIA H100 80GB HBM3"
    total: int | None = 80 * GIB
    used: int = 0
    utilization: int | None = 0
    clocks: tuple | None = (1980, 2619)
    temperature: int | None = 40
    power_mw: int | None = 100_000
    energy_mj: int | None = None
    reasons: int | None = 0
    pids: tuple = ()
    instances: list | None = None
    error: int | None = None

    def __getitem__(self, name):
        value = getattr(self, name)
        if value is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return value() if callable(value) else value


def make_mig_instance(uuid):
    unsupported = ("utilization", "clocks", "temperature", "power_mw", "reasons")
    return FakeGpu(
        uuid, "NVIDIA H100 80GB HBM3 MIG 1g.10gb", 10 * GIB, **dict.fromkeys(unsupported)
    )


@dataclass
class FakeDrivers:
    monkeypatch: object
    root: object
    gpus: list = field(default_factory=list)
    init_error: int | None = None
    has_memory_v2: bool = True
    session_count: int = 0

    def __post_init__(self):
        self.monkeypatch.setattr(host, "ROOT", self.root)
        self.monkeypatch.setenv("PATH", str(self.root / "bin"))
        slurm_variables = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
        for name in ("CUDA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES", *slurm_variables):
            self.monkeypatch.delenv(name, raising=False)
        for name, call in self._build_nvml_functions().items():
            self.monkeypatch.setattr(pynvml, f"nvml{name}", call, raising=False)

    def write_file(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def install_hl_smi(self, *cards, output="", exit_status=0):
        """Install an `hl-smi` script that prints the queried fields of each of `cards`."""
        script = f"""#!{sys.executable} -S
import sys
assert sys.argv[1::2] == ["-Q", "-f"] and sys.argv[4] == "csv,noheader"
for card in {cards!r}:
    print(", ".join(card[field] for field in sys.argv[2].split(",")))
print({output!r}, end="")
sys.exit({exit_status})
"""
        os.chmod(self.write_file("bin/hl-smi", script), 0o755)  # noqa: PTH101

    def _build_nvml_functions(self):
        return {
            "Init": self._init_nvml,
            "Shutdown": lambda: setattr(self, "session_count", self.session_count - 1),
            "SystemGetDriverVersion": lambda: "570.86",
            "DeviceGetCount": lambda: len(self.gpus),
            "DeviceGetHandleByIndex": lambda index: _check_gpu(self.gpus[index]),
            "DeviceGetHandleByUUID": self._find_by_uuid,
            "DeviceGetUUID": lambda gpu: gpu.uuid,
            "DeviceGetName": lambda gpu: gpu.name,
            "DeviceGetCudaComputeCapability": lambda gpu: (9, 0),
            "DeviceGetMigMode": lambda gpu: [int(gpu["instances"] is not None)] * 2,
            "DeviceGetMaxMigDeviceCount": lambda gpu: 7,
            "DeviceGetMigDeviceHandleByIndex": lambda gpu, index: _get_first_device(
                gpu.instances[index:]
            ),
            "DeviceGetMemoryInfo": self._get_memory_info,
            "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu["utilization"]),
            "DeviceGetClockInfo": lambda gpu, kind: gpu["clocks"][kind == pynvml.NVML_CLOCK_MEM],
            "DeviceGetTemperature": lambda gpu, sensor: gpu["temperature"],
            "DeviceGetTemperatureV": lambda gpu, sensor: gpu["temperature"],
            "DeviceGetCurrentClocksEventReasons": lambda gpu: gpu["reasons"],
            "DeviceGetPowerUsage": lambda gpu: gpu["power_mw"],
            "DeviceGetTotalEnergyConsumption": lambda gpu: gpu["energy_mj"],
            "DeviceGetCurrentClocksThrottleReasons": lambda gpu: gpu["reasons"],
            "DeviceGetComputeRunningProcesses": lambda gpu: [
                SimpleNamespace(pid=pid) for pid in gpu["pids"]
            ],
        }

    def _init_nvml(self):
        if self.init_error:
            raise pynvml.NVMLError(self.init_error)
        self.session_count += 1

    def _find_by_uuid(self, uuid):
        devices = [device for gpu in self.gpus for device in (gpu, *(gpu.instances or ()))]
        return _get_first_device([device for device in devices if device.uuid == uuid])

    def _get_memory_info(self, gpu, version=None):
        if version and not self.has_memory_v2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return SimpleNamespace(
            total=gpu["total"], used=gpu["used"] + (0 if version else RESERVED_BYTES)
        )


def _check_gpu(gpu):
    if gpu.error:
        raise pynvml.NVMLError(gpu.error)
    return gpu


def _get_first_device(devices):
    if not devices:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return devices[0]


def make_gaudi_card(index, module_id, used_mib=768):
    return {
        "index": str(index),
        "module_id": str(module_id),
        "name": "HL-225",
        "memory.total": "98304 MiB",
        "memory.used": f"{used_mib} MiB",
        "driver_version": "1.21.0-ca59b5a",
    }
