"""Measure how long the telemetry thread delays a CPU-bound client.

NVML is simulated, for eight GPUs: each query blocks for 0.2 ms outside the GIL, as ctypes does.

Usage: python benchmarks/telemetry_delay.py
"""

import time
from types import SimpleNamespace

import pynvml

from harness.devices.machine import Device
from harness.devices.telemetry import Telemetry

DURATION_S = 3
MIN_PAUSE_S = 20e-6
DEVICES = [Device("cuda", f"GPU-{index}", "simulated") for index in range(8)]


def simulate_nvml():
    def make_query(value):
        return lambda *_: time.sleep(0.0002) or value

    values = {"MemoryInfo": SimpleNamespace(used=1), "UtilizationRates": SimpleNamespace(gpu=1)}
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    for name in dir(pynvml):
        if name.startswith("nvmlDeviceGet"):
            value = values.get(name.removeprefix("nvmlDeviceGet"), 1)
            setattr(pynvml, name, make_query(value))


def measure_pauses_s(devices):
    """Return the pauses above MIN_PAUSE_S in a loop that only reads the clock."""
    pauses_s = []
    with Telemetry(devices).observe_round():
        previous_s = start_s = time.perf_counter()
        while previous_s < start_s + DURATION_S:
            now_s = time.perf_counter()
            if now_s - previous_s > MIN_PAUSE_S:
                pauses_s.append(now_s - previous_s)
            previous_s = now_s
    return pauses_s


def main():
    simulate_nvml()
    for name, devices in [("off", []), ("8 GPUs", DEVICES)] * 3:
        pauses_s = measure_pauses_s(devices)
        fraction, longest_ms = sum(pauses_s) / DURATION_S, max(pauses_s, default=0) * 1000
        print(f"telemetry {name}: {fraction:.2%} of time lost, longest pause {longest_ms:.2f} ms")


if __name__ == "__main__":
    main()
