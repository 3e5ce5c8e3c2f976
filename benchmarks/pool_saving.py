"""Time twelve cases that alternate between two launch configs, with and without server reuse.

python benchmarks/pool_saving.py [--model MODEL] [--only shared|isolated]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness.results.store import LATEST_LINK, POOL_EVENTS_FILE, Run

MARKERS = {"shared": "", "isolated": " ISOLATION"}


def write_list(directory: Path, model: str, marker: str) -> None:
    recipe = {
        "scenario": {"model": model, "target_isl": 32, "target_osl": 8, "target_concurrency": 2},
        "benchmark": {"num_requests": 4},
        "llm_api_options": {"max_num_tokens": 256, "max_seq_len": 128},
    }
    entries = [
        {
            "recipe": f"base.yaml{marker}",
            "name": f"case{index}",
            "overrides": {
                "llm_api_options.max_batch_size": 2 + 2 * (index % 2),
                "benchmark.seed": index,
            },
        }
        for index in range(12)
    ]
    (directory / "base.yaml").write_text(json.dumps(recipe))
    (directory / "list.yml").write_text(json.dumps(entries))


def measure_run(model: str, mode: str) -> str:
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        write_list(directory, model, MARKERS[mode])
        start_s = time.monotonic()
        command = [sys.executable, "-m", "pytest", "-q", "-m", "perf", "--test-list", "list.yml"]
        subprocess.run(command, cwd=directory, stdout=sys.stderr, check=True)
        duration_s = time.monotonic() - start_s
        run = Run(directory / "reports" / LATEST_LINK)
        events = map(json.loads, (run.directory / POOL_EVENTS_FILE).read_text().splitlines())
        start_count = sum(event["event"] == "load" for event in events)
        output_tok_s = median(result.metrics["output_tok_s"] for result in run.read_results())
    return f"| {mode} | {start_count} | {duration_s:.1f} | {output_tok_s:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=MARKERS)
    arguments = parser.parse_args()
    print("| Servers | Starts | Whole run (s) | Median output (tok/s) |\n|---|---|---|---|")
    for mode in [arguments.only] if arguments.only else MARKERS:
        print(measure_run(arguments.model, mode), flush=True)


if __name__ == "__main__":
    main()
