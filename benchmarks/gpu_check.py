"""Run every check that needs a GPU, offline, and write one report.

A step that fails or times out does not stop the others. The exit status is 1 if any step failed.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from harness.devices.inventory import detect_machine

BENCHMARKS = Path(__file__).absolute().parent
GPU_TESTS = BENCHMARKS.parent / "tests/gpu"
ERROR_LINE_COUNT = 40
DEFAULT_BUDGET_MINUTES = 8


class Step(NamedTuple):
    name: str
    title: str
    arguments: list
    """Arguments of the Python interpreter. A step prints Markdown and exits with 0 if it passed."""
    timeout_s: float
    program: str | None = None
    """The step is skipped unless this is installed. Such steps share a working directory."""


class StepResult(NamedTuple):
    step: Step
    status: str
    duration_s: float = 0
    markdown: str = ""


def list_steps(is_rehearsal: bool) -> list[Step]:
    marker = "not gpu" if is_rehearsal else "gpu"
    pytest_arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marker, GPU_TESTS]
    vllm_steps = [
        ("concurrency", "vLLM at concurrency 1, 32 and 128", 200),
        ("server", "Agreement with vllm-rs, and cleanup after kill -9", 150),
        ("noise", "Noise between starts of vLLM", 150),
        ("kv-cache", "Predicted and logged KV cache", 30),
    ]
    return [
        Step("tests", "GPU tests", pytest_arguments, 150),
        Step("list", "The bundled list's GPU block", [BENCHMARKS / "gpu_list.py"], 150),
        Step("speed", "Speed targets of the embedded engine", [BENCHMARKS / "gpu_speed.py"], 100),
        *(
            Step(name, title, [BENCHMARKS / "gpu_vllm.py", name], timeout_s, "vllm")
            for name, title, timeout_s in vllm_steps
        ),
    ]


def run_step(step: Step, output_directory: Path, timeout_s: float) -> StepResult:
    if step.program and not shutil.which(step.program):
        return StepResult(step, f"skipped: {step.program} is not installed")
    if timeout_s <= 0:
        return StepResult(step, "failed: the time limit (--budget) was reached")
    directory = output_directory / (step.program or step.name)
    directory.mkdir(exist_ok=True)
    start_s = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *step.arguments],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        process_group=0,
    )
    try:
        markdown, stderr = process.communicate(timeout=timeout_s)
        status = "failed" if process.returncode else "passed"
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
        os.killpg(process.pid, signal.SIGKILL)  # Each server's reaper then stops it.
        if isinstance(error, KeyboardInterrupt):
            raise
        markdown, stderr = process.communicate()
        status = f"failed: timeout after {timeout_s:.0f} s"
    (output_directory / f"{step.name}.log").write_text(markdown + stderr)
    if step.name == "tests":
        markdown = format_code_block(markdown)
    if status != "passed":
        markdown += format_code_block(stderr)
    return StepResult(step, status, time.monotonic() - start_s, markdown.strip("\n"))


def format_code_block(text: str) -> str:
    return "\n\n" + "".join(f"    {line}\n" for line in text.splitlines()[-ERROR_LINE_COUNT:])


def format_report(heading: str, results: list[StepResult]) -> str:
    rows = [f"| {r.step.title} | {r.status} | {r.duration_s:.0f} |" for r in results]
    rows.append(f"| Total | | {sum(result.duration_s for result in results):.0f} |")
    table = "\n".join(["| Step | Status | Seconds |", "|---|---|--:|", *rows])
    sections = [f"## {r.step.title}\n\n{r.markdown}" for r in results if r.markdown]
    return "\n\n".join([heading, table, *sections]) + "\n"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [step.name for step in list_steps(is_rehearsal=False)]
    parser.add_argument("--steps", nargs="+", choices=names, default=names)
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and tiny models")
    parser.add_argument(
        "--budget",
        type=float,
        default=DEFAULT_BUDGET_MINUTES,
        metavar="MINUTES",
        help="default: %(default)s",
    )
    parser.add_argument("--out", type=Path, default=Path("dist/gpu-check"), metavar="DIR")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    deadline = time.monotonic() + 60 * options.budget
    timeout_scale = options.budget / DEFAULT_BUDGET_MINUTES
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine = detect_machine([])
    if not options.rehearse and not torch.cuda.is_available():  # The GPU tests would be skipped.
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Pass --rehearse to use the CPU.")
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    title = "GPU check: rehearsal without a GPU" if options.rehearse else "GPU check"
    hardware = machine.describe_hardware()
    if machine.driver:
        hardware += f", driver {machine.driver}"
    heading = f"# {title}\n\n{hardware}, Python {sys.version.split()[0]}, {versions}."
    output_directory = options.out.absolute() / f"{datetime.now():%Y%m%d-%H%M%S}"
    output_directory.mkdir(parents=True)
    report_path, results = output_directory / "report.md", []
    for step in list_steps(options.rehearse):
        if step.name in options.steps:
            timeout_s = min(step.timeout_s * timeout_scale, deadline - time.monotonic())
            results.append(result := run_step(step, output_directory, timeout_s))
            report_path.write_text(format_report(heading, results))
            print(f"{step.title}: {result.status} ({result.duration_s:.0f} s)", flush=True)
    print(f"\n{report_path.read_text()}\nReport and logs: {output_directory}")
    sys.exit(any(result.status.startswith("failed") for result in results))


if __name__ == "__main__":
    main()
