"""Measure each command's wall time and peak memory, at a typical input size and ten times that.

python benchmarks/command_speed.py

The mock server responds immediately, so the times are recipebench's overhead.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from projects import PYTEST_COMMAND, RECIPEBENCH_PATH, Project

ZERO_LATENCY_ENV = {"SCRIPTED_TTFT_MS": "0", "SCRIPTED_TPOT_MS": "0"}
SCALES = (1, 10)


def measure_command(project: Project, *command: object) -> str:
    start_s = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=project.directory,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    suffix = f" (exit {process.returncode})" if process.returncode else ""
    return f"{time.perf_counter() - start_s:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB{suffix}"


def iter_commands(project: Project, scale: int) -> Iterator[tuple[str, list[object]]]:
    """Yield each label and command. Run it before requesting the next, which may need its run."""
    project.write_recipe("base", env=ZERO_LATENCY_ENV, benchmark={"num_requests": 16})
    for index in range(50 * scale):
        project.write_recipe(f"other{index}")
    project.write_file("list.yml", [{"recipe": "base", "matrix": {"seed": [*range(20 * scale)]}}])
    rows = (
        f"2026-01-01T00:00:{run_index:02}Z,case{case_index},{1000 + run_index}"
        for run_index in range(30)
        for case_index in range(10 * scale)
    )
    project.write_file("old.csv", "\n".join(["started,case,output_tok_s", *rows]))
    recipe_flags, list_flags = ["--recipe", "base"], ["--test-list", "list.yml"]
    workload_flags = [*recipe_flags, "--num-requests", 1000 * scale, "--isl", 1024]

    yield "`recipes`, 50 recipes", [RECIPEBENCH_PATH, "recipes"]
    yield "`plan`, 20 cases", [RECIPEBENCH_PATH, "plan", *list_flags]
    yield "`dataset`, 1,000 prompts of 1,024 tokens", [RECIPEBENCH_PATH, "dataset", *workload_flags]
    yield "`pytest --collect-only`, 20 cases", [*PYTEST_COMMAND, *list_flags, "--collect-only"]
    yield "`pytest`, 20 cases of 16 requests", [*PYTEST_COMMAND, *list_flags]
    yield "The same again, gated", [*PYTEST_COMMAND, *list_flags]
    yield "`report` of that run", [RECIPEBENCH_PATH, "report"]
    first_run = min(project.directory.glob("reports/2*"))
    yield "`compare` of those runs", [RECIPEBENCH_PATH, "compare", first_run, "latest"]
    yield "`history import`, 300 rows", [RECIPEBENCH_PATH, "history", "import", "old.csv"]
    yield "`history list`", [RECIPEBENCH_PATH, "history", "list"]
    throughput_command = [RECIPEBENCH_PATH, "throughput", *workload_flags, "--out", "one"]
    yield "`throughput`, 1,000 such prompts", throughput_command


def main() -> None:
    cells_by_label: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as temp_directory:
        for scale in SCALES:
            project = Project(Path(temp_directory, str(scale)))
            for label, command in iter_commands(project, scale):
                cells_by_label.setdefault(label, []).append(measure_command(project, *command))
        print("--help:", measure_command(project, RECIPEBENCH_PATH, "--help"))
        plan_command = [RECIPEBENCH_PATH, "plan", "--recipe", "base"]
        print("plan of one recipe:", measure_command(project, *plan_command))
    print("| Command | Stated size | Ten times the size |\n|---|---|---|")
    for label, cells in cells_by_label.items():
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
