"""Compare NVML readings with nvidia-smi and with CUDA allocations."""

import subprocess
import sys
import time

import pytest

from harness.devices.inventory import detect_machine
from harness.devices.telemetry import Telemetry
from harness.devices.usage import query_used_bytes, wait_until_idle
from harness.errors import DeviceError

pytestmark = pytest.mark.gpu

MIB = 2**20
ALLOCATED_FRACTION = 0.1
# Runs in a subprocess, so that its GPU memory is released after the test.
LOAD_SCRIPT = f"""
import torch
total = torch.cuda.get_device_properties(0).total_memory
allocation = torch.ones(int(total * {ALLOCATED_FRACTION}), dtype=torch.uint8, device="cuda")
matrix = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
(matrix @ matrix).sum().item()
print("busy", flush=True)
while True:
    for _ in range(50):
        matrix @ matrix
    torch.cuda.synchronize()
"""


@pytest.fixture
def device():
    first_device = detect_machine([]).devices[0]
    if first_device.id.startswith("MIG-"):
        pytest.skip("nvidia-smi has no queries for a MIG instance")
    return first_device


@pytest.fixture
def query_smi(find_program, device):
    def query_field(field):
        query = [f"--id={device.id}", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
        return subprocess.check_output([find_program("nvidia-smi"), *query], text=True).strip()

    return query_field


@pytest.fixture
def gpu_load(device, monkeypatch):
    monkeypatch.setenv(device.visibility_variable, device.id)
    command = [sys.executable, "-c", LOAD_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            time.sleep(2)  # Wait for stable clocks and power.
            yield
        finally:
            process.kill()


def test_the_inventory_agrees_with_nvidia_smi(device, query_smi):
    assert device.name == query_smi("name")
    assert device.compute_capability == float(query_smi("compute_cap"))
    assert device.memory_bytes / MIB == pytest.approx(float(query_smi("memory.total")), abs=1)
    assert detect_machine([]).driver == query_smi("driver_version")


@pytest.mark.usefixtures("gpu_load")
def test_telemetry_under_load_agrees_with_nvidia_smi(device, query_smi):
    telemetry = Telemetry([device])
    with telemetry.observe_round():
        start_s = time.monotonic()
        time.sleep(1.5)
        smi_readings = {
            "gpu_memory_peak_gib": (query_smi("memory.used"), 1024, 0.02),
            "gpu_utilization": (query_smi("utilization.gpu"), 100, 0.1),
            "gpu_sm_clock_mhz": (query_smi("clocks.sm"), 1, 0.2),
            "gpu_memory_clock_mhz": (query_smi("clocks.mem"), 1, 0.02),
            "gpu_temperature_max_c": (query_smi("temperature.gpu"), 1, 0.2),
            "gpu_power_w": (query_smi("power.draw"), 1, 0.2),
        }
        time.sleep(1.5)
        duration_s = time.monotonic() - start_s
    metrics = telemetry.compute_metrics(output_tokens=1)
    for name, (text, divisor, tolerance) in smi_readings.items():
        if text.startswith("["):  # [N/A] or [Not Supported]
            assert name not in metrics
        else:
            assert metrics[name] == pytest.approx(float(text) / divisor, rel=tolerance), name
    if "joules_per_token" in metrics:
        expected_j = metrics["gpu_power_w"] * duration_s
        assert metrics["joules_per_token"] == pytest.approx(expected_j, rel=0.2)


@pytest.mark.usefixtures("gpu_load")
def test_load_on_the_visible_cuda_device_marks_that_device_busy(device):
    assert query_used_bytes(device) >= 0.9 * ALLOCATED_FRACTION * device.memory_bytes
    with pytest.raises(DeviceError, match=device.id):
        wait_until_idle([device], timeout_s=0)
