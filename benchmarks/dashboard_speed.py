"""Time building and opening the reports: python benchmarks/dashboard_speed.py DIRECTORY

DIRECTORY holds the history of large_history.py. It is created if missing, and never modified.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from dashboard_screenshot import ARE_CHARTS_DRAWN_JS, launch_chromium
from large_history import generate_metrics, make_case, make_history, make_result

from harness.results.evaluation import evaluate_result
from harness.results.history import History
from harness.results.index import write_index
from harness.results.store import REQUESTS_FILE, TELEMETRY_FILE, Run

BUILD_SCRIPT = """
import sys
from pathlib import Path
from harness.reporting.write import write_reports
from harness.results.history import History
from harness.results.store import Run
run_directory, *history_directories = map(Path, sys.argv[1:])
history = History.from_directories(
    run_directory.parent, history_directories, run_directory, excluded_run_id=run_directory.name
)
write_reports(Run(run_directory), history)
"""


def generate_requests(count, rng):
    sent_s = np.sort(rng.uniform(0, count / 10, count))
    ttft_s, decode_s = rng.lognormal(-2, 0.5, count), rng.lognormal(1, 0.2, count)
    times = {"sent_s": sent_s, "first_token_s": sent_s + ttft_s}
    times["ended_s"] = times["first_token_s"] + decode_s
    latencies = {"ttft_ms": ttft_s, "tpot_ms": decode_s / 255, "e2e_ms": ttft_s + decode_s}
    return pd.DataFrame(times | {k: 1e3 * v for k, v in latencies.items()}).assign(round=0, ok=True)


def generate_telemetry(rng, gpu_count=8, record_count=480):
    columns = ("utilization", "memory_gib", "power_w", "sm_clock_mhz", "temperature_c")
    frame = pd.DataFrame({name: rng.uniform(50, 100, gpu_count * record_count) for name in columns})
    devices = [f"GPU-{gpu}" for gpu in range(gpu_count)] * record_count
    return frame.assign(time_s=frame.index // gpu_count / 4, device=devices, throttle="")


def make_run(output_directory, case_count, request_count):
    rng, run = np.random.default_rng(1), Run.create(output_directory, "synthetic")
    files = {
        REQUESTS_FILE: generate_requests(request_count, rng),
        TELEMETRY_FILE: generate_telemetry(rng),
    }
    contents = {name: frame.to_parquet() for name, frame in files.items()}
    for index, case in enumerate(map(make_case, range(case_count))):
        metrics = generate_metrics(index, 365, rng)
        result = make_result(case).replace(metrics=metrics, started=run.info.started)
        run.save_result(evaluate_result(result, case, History()))
        for name, content in contents.items():
            (run.get_case_directory(case.id) / name).write_bytes(content)
    write_index(run)
    return run


def measure_open_time_s(browser, report):
    """Return the time until the page has loaded and the trend charts in the viewport are drawn."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    start_s = time.perf_counter()
    page.goto(f"{report.as_uri()}#trends")
    page.wait_for_selector("#trends .main-svg")
    page.wait_for_function(ARE_CHARTS_DRAWN_JS)
    elapsed_s = time.perf_counter() - start_s
    page.close()
    return elapsed_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    history_directory = parser.parse_args().directory
    if not history_directory.exists():
        make_history(history_directory)
    with launch_chromium() as browser:
        for label, case_count, request_count, history_directories in (
            ("1 case of 128 requests, no history", 1, 128, []),
            ("1 case of 1,000,000 requests, no history", 1, 10**6, []),
            ("1 case, with the history", 1, 128, [history_directory]),
            ("200 cases of 1,000 requests, with the history", 200, 1000, [history_directory]),
        ):
            with tempfile.TemporaryDirectory() as output_directory:
                run = make_run(Path(output_directory), case_count, request_count)
                start_s = time.perf_counter()
                command = [sys.executable, "-c", BUILD_SCRIPT, run.directory, *history_directories]
                subprocess.run(command, check=True)
                build_s, report = time.perf_counter() - start_s, run.directory / "report.html"
                print(
                    f"{label}: built in {build_s:.2f} s, {report.stat().st_size / 1e6:.1f} MB, "
                    f"opened in {measure_open_time_s(browser, report):.2f} s"
                )


if __name__ == "__main__":
    main()
