#!/usr/bin/env python3
"""Compare the metrics that load generators report with the metronome server's own timestamps.

    benchmarks/race.py --tokenizer gpt2/ --streams 1024 --runs 3 recipebench vllm-rs

The server is pinned to one core and the client to another. Clients are found on PATH and run
alternately. Each run prints one JSON line, followed at the end by each client's medians.
"""

import argparse
import csv
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

TTFT_MS = 50
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class ReportedMetrics(NamedTuple):
    mean_ttft_ms: float
    p99_gap_ms: float
    output_tok_s: float
    status: str = "ok"


def read_recipebench_metrics(output_directory: Path) -> ReportedMetrics:
    with (output_directory / "latest/summary.csv").open() as file:
        (row,) = csv.DictReader(file)
    ttft, gap, throughput = (
        row[name] for name in ("ttft_ms_mean", "chunk_gap_ms_p99", "output_tok_s")
    )
    return ReportedMetrics(float(ttft), float(gap), float(throughput), row["status"])


def read_vllm_metrics(output_directory: Path) -> ReportedMetrics:
    result = json.loads((output_directory / "result.json").read_text())
    return ReportedMetrics(
        result["mean_ttft_ms"], result["p99_itl_ms"], result["output_throughput"]
    )


VLLM_FLAGS = (
    " bench serve --backend vllm --base-url {url} --model metronome --tokenizer {tokenizer}"
    " --dataset-name random --random-input-len {isl} --random-output-len {osl} --ignore-eos"
    " --num-prompts {requests} --max-concurrency {streams} --ready-check-timeout-sec 0"
    " --disable-tqdm --save-result --result-filename result.json"
)
CLIENTS: dict[str, tuple[str, Callable[[Path], ReportedMetrics]]] = {
    "recipebench": (
        "recipebench throughput --url {url} --model metronome --tokenizer {tokenizer} --isl {isl}"
        " --osl {osl} --concurrency {streams} --num-requests {requests} --warmup 0 --out .",
        read_recipebench_metrics,
    ),
    "vllm-rs": ("vllm-rs" + VLLM_FLAGS + " --prompt-token-ids", read_vllm_metrics),
    "vllm": ("vllm" + VLLM_FLAGS, read_vllm_metrics),
}


def fetch_server_timings(url: str) -> Any:
    """Return the timings that the server recorded since the previous call."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"{url}/truth"
    ) as response:
        return json.load(response)


@contextmanager
def run_metronome(core: int, itl_ms: float) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as build_directory:
        binary, source = f"{build_directory}/metronome", Path(__file__).with_name("metronome.c")
        subprocess.run(["cc", "-O2", "-o", binary, source], check=True)
        command = ["taskset", "-c", core, binary, port, TTFT_MS, itl_ms]
        with subprocess.Popen([str(argument) for argument in command]) as server:
            try:
                time.sleep(0.3)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def measure_client(client: str, url: str, core: int, args: argparse.Namespace) -> dict[str, Any]:
    template, read_metrics = CLIENTS[client]
    command = [argument.format(url=url, **vars(args)) for argument in template.split()]
    with tempfile.TemporaryDirectory() as output_directory, tempfile.TemporaryFile("w+") as log:
        started_s = time.monotonic()
        process = subprocess.Popen(
            ["taskset", "-c", str(core), *command],
            cwd=output_directory,
            stdout=log,
            stderr=log,
            env=os.environ | NO_TELEMETRY,
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall_s = time.monotonic() - started_s
        try:
            reported = read_metrics(Path(output_directory))
        except (OSError, KeyError, ValueError):
            log.seek(0)
            raise SystemExit(f"{log.read()[-2000:]}\n{client} reported no metrics") from None
    server_timings = fetch_server_timings(url)
    # Any earlier requests are the client's probes.
    requests = server_timings["requests"][-args.requests :]
    arrival_s, first_token_s, last_token_s, _, token_counts = zip(*requests, strict=True)
    true_ttft_ms = 1e3 * (statistics.fmean(first_token_s) - statistics.fmean(arrival_s))
    offered_tok_s = 1e3 * args.streams * args.osl / (TTFT_MS + (args.osl - 1) * args.itl_ms)
    return {
        "client": client,
        "status": reported.status,
        "ttft_error_ms": round(reported.mean_ttft_ms - true_ttft_ms, 2),
        "p99_gap_error_ms": round(reported.p99_gap_ms - args.itl_ms, 2),
        "server_p99_gap_error_ms": round(server_timings["p99_gap_ms"] - args.itl_ms, 2),
        "throughput_error_pct": round(100 * (reported.output_tok_s / offered_tok_s - 1), 2),
        "cpu_us_per_token": round(1e6 * (usage.ru_utime + usage.ru_stime) / sum(token_counts), 1),
        "overhead_s": round(wall_s - (max(last_token_s) - min(arrival_s)), 2),
        "peak_mib": round(usage.ru_maxrss / 1024, 1),
    }


def compute_medians(runs: list[dict[str, Any]]) -> dict[str, float]:
    metric_names = [name for name, value in runs[0].items() if not isinstance(value, str)]
    return {name: statistics.median(abs(run[name]) for run in runs) for name in metric_names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="+", choices=CLIENTS)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--waves", type=int, default=4, help="requests per stream")
    parser.add_argument("--isl", type=int, default=1024)
    parser.add_argument("--osl", type=int, default=256)
    parser.add_argument("--itl-ms", type=float, default=10)
    parser.add_argument(
        "--tokenizer", type=os.path.abspath, required=True, help="a local directory"
    )
    args = parser.parse_args()
    args.requests = args.streams * args.waves
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    runs: dict[str, list[dict[str, Any]]] = {client: [] for client in args.clients}
    with run_metronome(server_core, args.itl_ms) as url:
        for client in args.clients * args.runs:
            runs[client].append(measure_client(client, url, client_core, args))
            print(json.dumps(runs[client][-1]), flush=True)
    if args.runs > 1:
        for client, client_runs in runs.items():
            medians = compute_medians(client_runs)
            print(json.dumps({"client": client, "median_of": len(client_runs), **medians}))


if __name__ == "__main__":
    main()
