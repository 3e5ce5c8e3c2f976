"""Measure node utilization under `pytest -n 8`: 30 cases of 5 s on 8 declared GPUs, ideally 40 s.

python benchmarks/node_packing.py [--seed N]
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from projects import Project

GPU_COUNTS = [1] * 16 + [2] * 8 + [4] * 4 + [8] * 2
CASE_DURATION_S = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    gpu_counts = random.Random(parser.parse_args().seed).sample(GPU_COUNTS, len(GPU_COUNTS))
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["RECIPEBENCH_LOCK_DIR"] = f"{temp_directory}/locks"
        project = Project(Path(temp_directory, "project"))
        project.declare_devices("8 x NVIDIA H100 80GB HBM3, 80 GiB")
        for index, gpu_count in enumerate(gpu_counts):
            project.write_recipe(
                f"case{index}",
                engine="vllm",
                scenario={"num_gpus": gpu_count, "target_osl": 11},
                benchmark={"num_requests": 2, "warmup": 0},
                env={"SCRIPTED_NAME": str(index), "SCRIPTED_TPOT_MS": str(100 * CASE_DURATION_S)},
            )
        project.write_file("list.yml", [f"case{index}" for index in range(len(gpu_counts))])
        process = project.run_pytest("-n", "8")
        if process.returncode:
            sys.exit(process.out)
        start_events = project.read_events("start")
        exit_times = {event["pid"]: event["time"] for event in project.read_events("end")}

    overlap_count = sum(
        bool(set(a["devices"]) & set(b["devices"]))
        and max(a["time"], b["time"]) < min(exit_times[a["pid"]], exit_times[b["pid"]])
        for a, b in itertools.combinations(start_events, 2)
    )
    ideal_s = CASE_DURATION_S * sum(GPU_COUNTS) / 8
    span_s = max(exit_times.values()) - start_events[0]["time"]
    print(f"{len(start_events)} servers, {overlap_count} pairs used a device concurrently")
    print(f"first start to last exit: {span_s:.1f} s, {span_s / ideal_s:.2f} x the ideal")


if __name__ == "__main__":
    main()
