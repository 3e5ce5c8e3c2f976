"""Measure one vLLM server alternately with recipebench and with vLLM's client.

    recipebench serve --engine vllm --model MODEL --isl 32 --osl 24 --concurrency 8 --port 8000
    python benchmarks/vllm_agreement.py --url http://127.0.0.1:8000 --model MODEL

`vllm-rs` is in vLLM's wheel. The server's prefix cache must be off, which is `serve`'s default.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from commands import RECIPEBENCH, print_table, read_summary, run_command
from scipy import stats

VLLM_KEYS = {
    "output_tok_s": "output_throughput",
    "tpot_ms_mean": "mean_tpot_ms",
    "tpot_ms_p50": "median_tpot_ms",
    "ttft_ms_mean": "mean_ttft_ms",
}


class LoadConfig(NamedTuple):
    url: str
    model: str
    isl: int
    osl: int
    concurrency: int
    requests: int


class Agreement(NamedTuple):
    """recipebench's mean minus vllm-rs's, with its 95% interval, as fractions of vllm-rs's mean."""

    difference: float
    low: float
    high: float


def measure_with_recipebench(load: LoadConfig) -> dict[str, float]:
    command = [*RECIPEBENCH, "throughput", "--warmup", 0]
    command += ["--url", load.url, "--model", load.model, "--isl", load.isl, "--osl", load.osl]
    command += ["--concurrency", load.concurrency, "--num-requests", load.requests]
    with tempfile.TemporaryDirectory() as directory:
        run_command(command, directory)
        (row,) = read_summary(directory)
    return {metric: float(row[metric]) for metric in VLLM_KEYS}


def measure_with_vllm_rs(load: LoadConfig, vllm_rs: str) -> dict[str, float]:
    command = [vllm_rs, "bench", "serve", "--backend", "vllm", "--base-url", load.url]
    command += ["--model", load.model, "--dataset-name", "random", "--prompt-token-ids"]
    command += ["--random-input-len", load.isl, "--random-output-len", load.osl, "--ignore-eos"]
    command += ["--max-concurrency", load.concurrency, "--num-prompts", load.requests]
    command += ["--temperature", 0, "--ready-check-timeout-sec", 0, "--disable-tqdm"]
    with tempfile.TemporaryDirectory() as directory:
        run_command([*command, "--save-result", "--result-filename", "result.json"], directory)
        result = json.loads(Path(directory, "result.json").read_text())
    counts = result["total_input_tokens"], result["total_output_tokens"]
    expected_counts = load.requests * load.isl, load.requests * load.osl
    if counts != expected_counts:
        sys.exit(f"vllm-rs reported {counts} input and output tokens, expected {expected_counts}.")
    return {metric: result[key] for metric, key in VLLM_KEYS.items()}


def compare_clients(load: LoadConfig, vllm_rs: str, pair_count: int) -> dict[str, Agreement]:
    """Alternate the clients in ABBA order, and print a table of their differences."""
    recipebench_runs, vllm_runs = [], []
    clients = [
        lambda: vllm_runs.append(measure_with_vllm_rs(load, vllm_rs)),
        lambda: recipebench_runs.append(measure_with_recipebench(load)),
    ]
    measure_with_vllm_rs(load, vllm_rs)  # Warm-up.
    for pair_index in range(pair_count):
        for run_client in reversed(clients) if pair_index % 2 else clients:
            run_client()

    agreements, rows = {}, []
    for metric in VLLM_KEYS:
        samples = [[run[metric] for run in runs] for runs in (recipebench_runs, vllm_runs)]
        mean, vllm_mean = map(statistics.mean, samples)
        low, high = stats.ttest_ind(*samples, equal_var=False).confidence_interval()
        agreements[metric] = Agreement(mean / vllm_mean - 1, low / vllm_mean, high / vllm_mean)
        cells = [f"{statistics.mean(s):.2f} ± {statistics.stdev(s):.2f}" for s in samples]
        rows.append([metric, *cells, "{:+.1%} ({:+.1%} to {:+.1%})".format(*agreements[metric])])
    print_table(["Metric", "recipebench", "vllm-rs", "Difference (95% interval)"], rows)
    return agreements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm-rs", default="vllm-rs")
    for name, default in {"isl": 32, "osl": 24, "concurrency": 8, "requests": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    load = LoadConfig(*(getattr(options, name) for name in LoadConfig._fields))
    compare_clients(load, options.vllm_rs, options.pairs)


if __name__ == "__main__":
    main()
