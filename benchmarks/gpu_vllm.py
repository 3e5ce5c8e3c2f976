"""Run one check of an 8B model on vLLM, with dummy weights, in the current directory.

    python gpu_vllm.py CHECK

A check reuses the results of earlier checks in that directory. Without a GPU, the model is tiny.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from commands import RECIPEBENCH, measure_list, print_summary, print_table, run_command
from dummy_models import write_dummy_model
from vllm_agreement import LoadConfig, compare_clients

from harness.devices.inventory import detect_machine
from harness.devices.machine import GIB
from harness.devices.usage import query_used_bytes
from harness.results.result import Result
from harness.results.store import list_runs

DEVICES = detect_machine([]).devices
ISL, OSL = (1024, 128) if DEVICES else (32, 16)
REQUEST_COUNTS = {1: 4, 32: 96, 128: 256}
"""By concurrency."""
NOISE_CONCURRENCY = 32
NOISE_CASE = f"c{NOISE_CONCURRENCY}"
START_COUNT = 3
PAIR_COUNT = 3
METRICS = ("output_tok_s", "tpot_ms_p50", "ttft_ms_p50")
KV_CACHE_TOLERANCE = AGREEMENT_TOLERANCE = 0.03
RELEASE_TIMEOUT_S = 30
RELEASE_TOLERANCE_BYTES = GIB // 16


def write_project() -> Path:
    """Write the model, the recipe and the list, and return the model's directory."""
    model = write_dummy_model("Llama-3.1-8B" if DEVICES else "tiny", Path())
    scenario = {"model": str(model), "target_isl": ISL, "target_osl": OSL}
    options = {"load_format": "dummy", "max_batch_size": 128, "max_num_tokens": 8192}
    recipe = {
        "scenario": scenario | {"target_concurrency": NOISE_CONCURRENCY},
        "engine": "vllm",
        # Compiling takes minutes on a CPU.
        "llm_api_options": options if DEVICES else options | {"cuda_graph_config": None},
    }
    entries = [
        {"recipe": "vllm.yaml", "name": f"c{c}", "overrides": {"concurrency": c, "num_requests": n}}
        for c, n in REQUEST_COUNTS.items()
    ]
    Path("pytest.ini").write_text("[pytest]\n")
    Path("vllm.yaml").write_text(json.dumps(recipe))
    Path("list.yml").write_text(json.dumps(entries))
    return model


def read_noise_results() -> list[Result]:
    """Return the result at NOISE_CONCURRENCY of each server start, oldest first."""
    runs = reversed(list_runs(Path("reports")))
    results = (result for run in runs for result in run.read_results())
    return [result for result in results if result.case == NOISE_CASE and result.status == "ok"]


def check_concurrency() -> None:
    write_project()
    rows = measure_list("list.yml", Path())
    columns = [*METRICS, "running_requests_max", "gpu_power_w", "startup_s"]
    print(f"vLLM {read_noise_results()[0].engine_info.version}, ISL {ISL}, OSL {OSL}.\n")
    print_summary(rows, columns)


def check_noise() -> None:
    write_project()
    for _ in range(len(read_noise_results()), START_COUNT):
        measure_list("list.yml", Path(), "-k", NOISE_CASE)
    results, rows = read_noise_results(), []
    for metric in METRICS:
        values = [result.metrics[metric] for result in results]
        relative_stdev = statistics.stdev(values) / statistics.mean(values)
        rows.append([metric, *(f"{value:.2f}" for value in values), f"{relative_stdev:.2%}"])
    start_labels = [f"Start {index + 1}" for index in range(len(results))]
    print_table([f"Concurrency {NOISE_CONCURRENCY}", *start_labels, "Standard deviation"], rows)


def check_kv_cache() -> None:
    configs = (result.engine_info.facts for result in read_noise_results())
    if not (logged_counts := [c["kv_cache_tokens"] for c in configs if "kv_cache_tokens" in c]):
        sys.exit("No start of vLLM has reported the size of its KV cache.")
    # On a CPU the cache has a fixed size, so the prediction for a GPU is only exercised.
    command = [*RECIPEBENCH, "fit", "--recipe", "vllm.yaml", "--json"]
    report = json.loads(run_command(command if DEVICES else [*command, "--gpu", "H100"], Path()))
    predicted_count = report["kv_tokens"]
    if not DEVICES:
        print(f"Logged on the CPU: {logged_counts} tokens. For an H100: {predicted_count}.")
        return
    errors = [predicted_count / count - 1 for count in logged_counts]
    rows = [
        [index + 1, predicted_count, count, f"{error:+.2%}"]
        for index, (count, error) in enumerate(zip(logged_counts, errors, strict=True))
    ]
    print_table(["Start", "Predicted tokens", "Logged tokens", "Error"], rows)
    if abs(statistics.mean(errors)) > KV_CACHE_TOLERANCE:
        sys.exit(f"The mean error exceeds {KV_CACHE_TOLERANCE:.0%}.")


def find_vllm_rs() -> str | None:
    """Return a `vllm-rs` that has the `bench` command, from PATH or from vLLM's package."""
    environment = Path(shutil.which("vllm") or "").resolve().parent.parent
    packaged_paths = environment.glob("lib/python*/site-packages/vllm/vllm-rs")
    for path in filter(None, (shutil.which("vllm-rs"), *packaged_paths)):
        if subprocess.run([path, "bench", "--help"], capture_output=True).returncode == 0:
            return str(path)
    return None


def check_agreement(url: str, model: Path) -> None:
    if not (vllm_rs := find_vllm_rs()):
        sys.exit("No vllm-rs has the `bench` command. Put the one from vLLM 0.36's wheel on PATH.")
    load = LoadConfig(url, str(model), ISL, OSL, NOISE_CONCURRENCY, 2 * NOISE_CONCURRENCY)
    agreements = compare_clients(load, vllm_rs, PAIR_COUNT)
    for metric in ("output_tok_s", "tpot_ms_mean"):
        difference, low, high = agreements[metric]
        if abs(difference) > AGREEMENT_TOLERANCE and low * high > 0:
            sys.exit(f"{metric} differs significantly, by more than {AGREEMENT_TOLERANCE:.0%}.")


def read_used_bytes() -> int:
    return sum(query_used_bytes(device) or 0 for device in DEVICES)


@contextmanager
def serve_until_killed() -> Iterator[str]:
    """Yield a server's URL. Then SIGKILL recipebench, and check for leaked processes and memory."""
    idle_bytes = read_used_bytes()
    command = [*RECIPEBENCH, "serve", "--recipe", "vllm.yaml"]
    with Path("serve.log").open("w") as log:
        server = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
    if not (url := server.stdout.readline().strip()):
        sys.exit(Path("serve.log").read_text())
    try:
        yield url
    finally:
        processes, server_bytes = server.children(recursive=True), read_used_bytes() - idle_bytes
        server.kill()
        kill_time_s = time.monotonic()
        while (
            any(map(is_alive, processes))
            or read_used_bytes() - idle_bytes > RELEASE_TOLERANCE_BYTES
        ):
            if time.monotonic() - kill_time_s > RELEASE_TIMEOUT_S:
                sys.exit(f"Processes or GPU memory remain {RELEASE_TIMEOUT_S} s after kill -9.")
            time.sleep(0.1)
        print(
            f"After kill -9 of recipebench, {len(processes)} processes ended and released "
            f"{server_bytes / GIB:.1f} GiB of GPU memory in {time.monotonic() - kill_time_s:.1f} s."
        )


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_server() -> None:
    model = write_project()
    with serve_until_killed() as url:
        # check_noise reuses this result, and needs one server start fewer.
        case_flags = ["--test-list", "list.yml", "--case", NOISE_CASE]
        run_command([*RECIPEBENCH, "throughput", *case_flags, "--url", url], Path())
        check_agreement(url, model)


CHECKS = {
    "concurrency": check_concurrency,
    "noise": check_noise,
    "kv-cache": check_kv_cache,
    "server": check_server,
}

if __name__ == "__main__":
    CHECKS[sys.argv[1]]()
