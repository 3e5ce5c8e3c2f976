"""Find one slow commit among twenty in a scratch copy of the embedded engine.

    python benchmarks/regression_hunt.py DIRECTORY [--recipe NAME] [--commit N]

`ab` must catch the slowdown and pass two equal builds, `bisect` must name the commit, and
`profile` must rank the added operator first. DIRECTORY must not exist. Use an idle machine.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml
from gate_on_engine import MODEL_CONFIG

import harness
from harness.results.store import LATEST_LINK, Run

COMMIT_COUNT = 20
LAYER_CALL = "            layer(x, rope, attention, layer_cache)\n"
ADDED_OPERATOR = "aten::cumsum"
# Its input is constant, so the cost is the same in every step and the output is unchanged.
SLOW_CODE = "            torch.cumsum(self.embedding[:{row_count}], 0)\n"
SERVE_SCRIPT = f'PYTHONPATH="$(dirname "$0")" exec "{sys.executable}" -m harness.embedded "$@"\n'


def run_git(repository: Path, *arguments: str) -> str:
    identity = "-c", "user.name=recipebench", "-c", "user.email=recipebench@example.com"
    command = ["git", "-C", repository, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def create_repository(repository: Path, slow_index: int, row_count: int) -> list[str]:
    """Return the good commit and the twenty after it."""
    ignore = shutil.ignore_patterns("__pycache__", "recipes", "test_lists")
    shutil.copytree(Path(harness.__file__).parent, repository / "harness", ignore=ignore)
    (repository / "serve.sh").write_text(SERVE_SCRIPT)
    run_git(repository, "init")
    model_path, commits = repository / "harness/embedded/model.py", []
    for index in range(COMMIT_COUNT + 1):
        source = f"{model_path.read_text()}# Change {index}\n"
        added_code = SLOW_CODE.format(row_count=row_count) if index == slow_index else ""
        model_path.write_text(source.replace(LAYER_CALL, LAYER_CALL + added_code))
        run_git(repository, "add", ".")
        run_git(repository, "commit", "-m", f"Change {index}")
        commits.append(run_git(repository, "rev-parse", "HEAD"))
    return commits


def write_tiny_recipe(directory: Path) -> str:
    (directory / "model").mkdir()
    (directory / "model/config.json").write_text(json.dumps(MODEL_CONFIG))
    scenario = {"model": "./model", "target_isl": 64, "target_osl": 32, "target_concurrency": 8}
    options = {"load_format": "dummy", "dtype": "float32"}
    recipe = {"scenario": scenario, "benchmark": {"num_requests": 64}, "llm_api_options": options}
    (directory / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    return "tiny.yaml"


def run_command(directory: Path, *arguments: str) -> tuple[str, float]:
    """Return the standard output and the duration in seconds."""
    start_s, program = time.monotonic(), Path(sys.executable).with_name("recipebench")
    with (directory / "commands.log").open("a") as log:
        process = subprocess.run(
            [program, *arguments], cwd=directory, stdout=subprocess.PIPE, stderr=log, text=True
        )
    return process.stdout, time.monotonic() - start_s


def run_ab(directory: Path, label: str, *arguments: str) -> str:
    _, duration_s = run_command(directory, "ab", *arguments)
    [result] = Run(directory / "reports" / LATEST_LINK).read_results()
    changes = ", ".join(f"{item.metric} {item.change:+.1%}" for item in result.findings[:3])
    pair_count = len(result.comparison.candidate.samples)
    print(f"ab, {label}: {result.verdict} ({changes}) in {pair_count} pairs, {duration_s:.0f} s")
    return result.verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--recipe", help="default: a tiny model with random weights")
    parser.add_argument("--commit", type=int, default=13, help="the slow one, from 1 to 20")
    parser.add_argument("--rows", type=int, default=512, help="the size of the added operator")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    (directory := arguments.directory.absolute()).mkdir(parents=True)
    repository = directory / "engine"
    commits = create_repository(repository, arguments.commit, arguments.rows)
    run_git(repository, "clone", ".", str(directory / "old"))
    run_git(directory / "old", "checkout", commits[0])
    recipe = "--recipe", arguments.recipe or write_tiny_recipe(directory)
    old, new = "sh old/serve.sh", "sh engine/serve.sh"
    sides = *recipe, "--baseline", old, "--candidate", new

    equal_verdict = run_ab(directory, "equal builds", *sides[:-1], old)
    slow_verdict = run_ab(directory, "slow build", *sides)
    search = "--repo", "engine", "--good", commits[0], "--command", "sh <checkout>/serve.sh"
    output, duration_s = run_command(directory, "bisect", *recipe, *search, "--json")
    answer = json.loads(output)
    is_named = answer["first_bad"] == commits[arguments.commit]
    print(f"bisect: right={is_named} in {answer.get('start_count')} starts, {duration_s:.0f} s")
    print(answer["reason"])
    output, duration_s = run_command(directory, "profile", *sides, "--json")
    names = [operator["name"] for operator in json.loads(output)["operators"]]
    print(f"profile: {', '.join(names[:3])}, {duration_s:.0f} s")
    is_equal_passed = equal_verdict in ("unchanged", "inconclusive")
    sys.exit(
        (is_equal_passed, slow_verdict, is_named, names[0])
        != (True, "regressed", True, ADDED_OPERATOR)
    )


if __name__ == "__main__":
    main()
