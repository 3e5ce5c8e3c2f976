"""Run the GPU block of the bundled test list, with dummy weights, in the current directory.

Without a GPU, the same cases run on a tiny model.
"""

import json
from importlib.resources import files
from pathlib import Path

import yaml
from commands import measure_list, print_summary
from dummy_models import write_dummy_model

from harness.devices.inventory import detect_machine

TEST_LIST = "llm_perf_recipe_db.yml"
METRICS = ["output_tok_s", "ttft_ms_p50", "tpot_ms_p50", "graph_hit_rate", "gpu_power_w"]
METRICS += ["memory_predicted_gib", "memory_measured_gib"]


def write_cpu_list() -> str:
    """Write the GPU block's entries as a list without a condition, and return its name."""
    text = (files("harness") / "test_lists" / TEST_LIST).read_text()
    blocks = yaml.safe_load(text)[Path(TEST_LIST).stem]
    (block,) = (b for b in blocks if b["condition"]["terms"]["accelerator"] == "cuda")
    Path("gpu_block.yml").write_text(json.dumps(block["tests"]))
    return "gpu_block.yml"


def main() -> None:
    has_gpu = bool(detect_machine([]).devices)
    model = write_dummy_model("TinyLlama-1.1B" if has_gpu else "tiny", Path())
    Path("pytest.ini").write_text(f"[pytest]\nrecipebench_models = tinyllama = {model}\n")
    test_list = TEST_LIST if has_gpu else write_cpu_list()
    rows = measure_list(test_list, Path(), "--perf-set", "llm_api_options.load_format=dummy")
    print_summary(rows, METRICS)


if __name__ == "__main__":
    main()
