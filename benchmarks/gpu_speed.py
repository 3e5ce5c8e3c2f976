"""Check the embedded engine's two H100 targets, at concurrency 1, with dummy weights.

Graphs make a 1B model at least twice as fast as eager mode, and an 8B model decodes at 70% or more
of the memory-bandwidth limit. Without a GPU, a tiny model runs and no target applies.
"""

import sys
import tempfile
from pathlib import Path

import pynvml
from commands import measure_recipe, print_table
from dummy_models import build_config, write_dummy_model

from harness.devices import nvml
from harness.devices.inventory import detect_machine
from harness.devices.machine import Device
from harness.embedded.config import Architecture, EngineConfig

ISL, OSL, BFLOAT16_BYTES = 128, 256, 2
TARGET_SPEEDUP, TARGET_BANDWIDTH_FRACTION = 2, 0.7


def measure_step_ms(model_name: str, **options: object) -> float:
    with tempfile.TemporaryDirectory() as directory:
        model = str(write_dummy_model(model_name, Path(directory)))
        recipe = {
            "scenario": {"model": model, "target_isl": ISL, "target_osl": OSL},
            "benchmark": {"mode": "latency", "num_requests": 3, "warmup": 1},
            "llm_api_options": {"load_format": "dummy", "dtype": "bfloat16"} | options,
        }
        return float(measure_recipe(recipe, "latency")["tpot_ms_p50"])


def compute_step_bytes(model_name: str) -> int:
    """Return the bytes that a decode step reads: the weights, and the KV cache at mean length."""
    config = EngineConfig(model_name, max_batch_size=1, max_num_tokens=1, max_seq_len=ISL + OSL)
    arch = Architecture.from_config(build_config(model_name), config)
    kv_elements = arch.kv_elements_per_token * (ISL + OSL // 2)
    return (arch.parameters_per_step + kv_elements) * BFLOAT16_BYTES


def read_peak_bytes_s(device: Device) -> float:
    """Return the nominal memory bandwidth: two transfers per clock cycle at full bus width."""
    with nvml.open_device(device) as handle:
        clock_hz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM) * 1e6
        return 2 * clock_hz * pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8


def main() -> None:
    devices = detect_machine([]).devices
    small_model, large_model = ("Llama-3.2-1B", "Llama-3.1-8B") if devices else ("tiny", "tiny")
    eager_ms = measure_step_ms(small_model, cuda_graph_config=None)
    graph_ms = measure_step_ms(small_model)
    large_ms = measure_step_ms(large_model)
    rows = [
        [small_model, "off", eager_ms],
        [small_model, "on", graph_ms],
        [large_model, "on", large_ms],
    ]
    print_table(["Model", "Graphs", "TPOT p50, ms"], [[*row, f"{ms:.2f}"] for *row, ms in rows])
    speedup, bytes_s = eager_ms / graph_ms, compute_step_bytes(large_model) / large_ms * 1000
    print(f"- Graphs are {speedup:.2f} times as fast as eager mode; target {TARGET_SPEEDUP}.")
    print(f"- {large_model} reads {bytes_s / 1e9:.1f} GB/s.")
    if devices:
        peak_bytes_s = read_peak_bytes_s(devices[0])
        fraction = bytes_s / peak_bytes_s
        print(f"- That is {fraction:.1%} of {peak_bytes_s / 1e9:.0f} GB/s; ", end="")
        print(f"target {TARGET_BANDWIDTH_FRACTION:.0%}.")
        if speedup < TARGET_SPEEDUP or fraction < TARGET_BANDWIDTH_FRACTION:
            sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
