"""Test the gate on the embedded engine, through pytest.

    python benchmarks/gate_on_engine.py DIRECTORY

Unchanged runs must all pass. Then max_batch_size is halved, and runs must fail until the change is
accepted. DIRECTORY must not exist. Run this on an idle machine.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import yaml

from harness.results.store import LATEST_LINK, Run

MODEL_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "torch_dtype": "bfloat16",
}


def run_pytest(directory: Path, max_batch_size: int) -> bool:
    """Measure the case once, and return whether it failed."""
    scenario = {"model": "./model", "target_isl": 64, "target_osl": 32, "target_concurrency": 8}
    recipe = {
        "scenario": scenario,
        "benchmark": {"num_requests": 64},
        "llm_api_options": {"load_format": "dummy", "max_batch_size": max_batch_size},
    }
    (directory / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    command = [sys.executable, "-m", "pytest", "-m", "perf", "--test-list", "nightly.yml"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    results = Run(directory / "reports" / LATEST_LINK).read_results()
    if process.returncode not in (0, 1) or [result.status for result in results] != ["ok"]:
        sys.exit(process.stdout + process.stderr)
    [result] = results
    print(
        f"batch {max_batch_size}: {result.metrics['output_tok_s']:,.0f} tok/s, {result.verdict}, "
        f"{len(result.rounds)} rounds, exit {process.returncode}",
        flush=True,
    )
    return process.returncode == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--runs", type=int, default=25, help="the first five only build history")
    arguments = parser.parse_args()
    directory = arguments.directory
    (directory / "model").mkdir(parents=True)
    (directory / "model/config.json").write_text(json.dumps(MODEL_CONFIG))
    (directory / "pytest.ini").write_text("[pytest]\n")
    (directory / "nightly.yml").write_text("nightly:\n  - tests: [tiny.yaml]\n")

    unchanged_failures = sum(run_pytest(directory, 8) for _ in range(arguments.runs))
    slower_failures = sum(run_pytest(directory, 4) for _ in range(3))
    print(Run(directory / "reports" / LATEST_LINK).read_results()[0].reason)
    accept_command = [Path(sys.executable).with_name("recipebench"), "history", "accept", "--all"]
    subprocess.run(accept_command, cwd=directory, check=True)
    accepted_failures = sum(run_pytest(directory, 4) for _ in range(2))
    print(
        f"failures: {unchanged_failures} of {arguments.runs} unchanged runs, "
        f"{slower_failures} of 3 slower runs, {accepted_failures} of 2 after acceptance"
    )
    sys.exit((unchanged_failures, slower_failures, accepted_failures) != (0, 3, 0))


if __name__ == "__main__":
    main()
