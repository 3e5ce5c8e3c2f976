"""Measure the error of `recipebench fit` against real checkpoints and vLLM 0.19 startup logs.

Usage: python benchmarks/sizing_accuracy.py DIRECTORY, which contains truth.json and configs/.
"""

import json
import sys
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from harness.devices.machine import GIB
from harness.models.hub import read_config
from harness.sizing.checkpoint import compute_model_size
from harness.sizing.gpus import require_gpu
from harness.sizing.memory import Deployment, estimate_memory
from harness.sizing.structure import load_structures

CALIBRATION_MODEL = "llama-3.1-8b"
"""The overhead constants are calibrated on this model's logs. All others are held out."""
UNUSED_BYTES = {"gpt2": 12_582_912 * 4, "deepseek-v3": 14 * GIB}
"""Bytes in truth.json that engines do not load: attention masks, and a prediction layer."""


class StartupErrors(NamedTuple):
    """The relative errors of the estimate for one logged vLLM startup."""

    model: str
    kv_pool: float
    concurrency: float


def get_logged_runs(model):
    return [run for run in model["vllm_runs"] if run["vllm"] == "0.19.0"]


def load_models(directory):
    """Return each model's reference data, if it has any, and its size computed from the config."""
    models = json.loads((directory / "truth.json").read_text())["models"]
    models = {
        name: data for name, data in models.items() if data["checkpoint"] or get_logged_runs(data)
    }
    paths = {name: str(directory / model["config"]) for name, model in models.items()}
    load_structures([read_config(path) for path in paths.values()])  # In one subprocess.
    return {name: (model, compute_model_size(paths[name])) for name, model in models.items()}


def compute_weight_errors(models):
    return {
        name: size.checkpoint_bytes / (model["checkpoint"]["bytes"] - UNUSED_BYTES.get(name, 0)) - 1
        for name, (model, size) in models.items()
        if model["checkpoint"]
    }


def compute_startup_errors(models):
    for name, (model, size) in models.items():
        for run in get_logged_runs(model):
            deployment = Deployment(
                run["max_model_len"],
                tp=run["tp"],
                pp=run["pp"],
                utilization=run["gpu_memory_utilization"],
                dtype=run["dtype"],
                quantization=None if run["quantization"] == "None" else run["quantization"],
                kv_dtype=run["kv_cache_dtype"],
            )
            estimate = estimate_memory(require_gpu(run["gpu"]), size, deployment)
            pool_error = estimate.kv_pool_bytes / GIB / run["kv_gib"] - 1
            concurrency = estimate.kv_pool_bytes / estimate.rank.bytes_per_request
            yield StartupErrors(name, pool_error, concurrency / run["max_concurrency"] - 1)


def format_summary(errors):
    errors = [abs(error) for error in errors]
    return f"{len(errors)} | {mean(errors):.2%} | {max(errors):.2%}"


def main(directory):
    models = load_models(directory)
    errors_by_model = compute_weight_errors(models)
    startups = list(compute_startup_errors(models))
    for name, error in errors_by_model.items():
        print(f"{name:22} weights {error:+.3%}")
    for name, pool_error, concurrency_error in startups:
        print(f"{name:22} KV pool {pool_error:+.2%}, concurrency {concurrency_error:+.2%}")
    print("\n| Metric | Count | Mean error | Largest |\n|---|---|---|---|")
    print(f"| Weights | {format_summary(errors_by_model.values())} |")
    for label, is_calibration in (("calibration starts", True), ("held-out starts", False)):
        rows = [row for row in startups if (row.model == CALIBRATION_MODEL) == is_calibration]
        print(f"| KV pool, {label} | {format_summary(row.kv_pool for row in rows)} |")
        print(f"| Concurrency, {label} | {format_summary(row.concurrency for row in rows)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
