"""Time `pytest --collect-only` on a large list, from process start to exit.

python benchmarks/collection_speed.py [--recipes 500] [--runs 5] [--keep DIR]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPE = """\
description: Recipe {index} of a large database.
scenario:
  model: acme/model-{index}
  gpu: H100
  num_gpus: {gpu_count}
  target_isl: {isl}
  target_osl: 1024
  target_concurrency: 32
benchmark:
  num_requests: 256
engine: trtllm
env: {{TRTLLM_ENABLE_PDL: 1}}
llm_api_options:
  max_batch_size: 256
  max_num_tokens: 16384
  stream_interval: 10
  moe_config: {{backend: CUTLASS}}
  kv_cache_config: {{dtype: fp8, free_gpu_memory_fraction: 0.85}}
  cuda_graph_config: {{enable_padding: true, max_batch_size: 256}}
"""
CONCURRENCIES = [1, 8, 64, 256]


def write_project(directory: Path, recipe_count: int) -> None:
    (directory / "recipes").mkdir(parents=True, exist_ok=True)
    (directory / "pytest.ini").write_text("[pytest]\n")
    for index in range(recipe_count):
        text = RECIPE.format(index=index, gpu_count=2 ** (index % 4), isl=128 + index)
        (directory / f"recipes/recipe-{index}.yaml").write_text(text)
    entry = "- recipe: recipe-{}\n  matrix: {{concurrency: {}}}\n"
    entries = (entry.format(index, CONCURRENCIES) for index in range(recipe_count))
    (directory / "list.yml").write_text("".join(entries))


def time_command(command: list[str], directory: Path, expected: str) -> float:
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    start_s = time.perf_counter()
    process = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    duration_s = time.perf_counter() - start_s
    if process.returncode or expected not in process.stdout:
        sys.exit(process.stdout + process.stderr)
    return duration_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", type=int, default=500)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="Write the project here, to profile it.")
    options = parser.parse_args()
    case_count = options.recipes * len(CONCURRENCIES)
    pytest_arguments = ["-m", "perf", "--test-list", "list.yml", "--collect-only", "-q"]
    commands = {
        f"pytest --collect-only, {case_count:,} cases": (
            [sys.executable, "-m", "pytest", *pytest_arguments],
            f"{case_count} tests collected",
        ),
        f"recipebench recipes, {options.recipes:,} recipes": (
            [str(Path(sys.executable).with_name("recipebench")), "recipes"],
            f"recipe-{options.recipes - 1} ",
        ),
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = options.keep or Path(temp_directory)
        write_project(directory, options.recipes)
        for label, (command, expected) in commands.items():
            durations_s = [time_command(command, directory, expected) for _ in range(options.runs)]
            median_s, max_s = statistics.median(durations_s), max(durations_s)
            print(f"{label}: median {median_s:.2f} s, slowest {max_s:.2f} s")


if __name__ == "__main__":
    main()
