"""Run recipebench in a subprocess. If a command fails, exit with its output."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

RECIPEBENCH = (sys.executable, "-m", "harness")


def run_command(arguments: list, directory: str | Path) -> str:
    """Return the command's standard output."""
    process = subprocess.run(
        list(map(str, arguments)), cwd=directory, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return process.stdout


def read_summary(directory: str | Path) -> list[dict[str, str]]:
    """Return the rows of summary.csv for the newest run that was started in `directory`."""
    with Path(directory, "reports/latest/summary.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def measure_recipe(recipe: dict, command: str = "throughput") -> dict[str, str]:
    """Return the recipe's row of summary.csv."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "recipe.yaml").write_text(json.dumps(recipe))
        run_command([*RECIPEBENCH, command, "--recipe", "recipe.yaml"], directory)
        return read_summary(directory)[0]


def measure_list(test_list: str, directory: Path, *options: str) -> list[dict[str, str]]:
    """Run a test list under pytest in `directory`, and return the rows of summary.csv."""
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "perf"]
    run_command([*pytest, "--test-list", test_list, *options], directory)
    return read_summary(directory)


def print_table(header: list[str], rows: list[list]) -> None:
    """Print a Markdown table and a blank line."""
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)


def print_summary(rows: list[dict[str, str]], metrics: list[str]) -> None:
    """Print the status and `metrics` of each row of summary.csv."""
    table = [
        [row["case"], row["status"], *(row.get(m) and f"{float(row[m]):.2f}" for m in metrics)]
        for row in rows
    ]
    print_table(["Case", "Status", *metrics], table)
