"""Kill pytest at seeded random times, resume each time, and count leaks and lost or corrupt data.

python benchmarks/random_kills.py [--kills N] [--seed N]
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from projects import Project, wait_until

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
READERS = {
    ".json": lambda path: json.loads(path.read_text()),
    ".jsonl": lambda path: [json.loads(line) for line in path.read_text().splitlines()],
    ".parquet": pd.read_parquet,
    ".csv": pd.read_csv,
}


def get_resume_flags(project: Project) -> list[str]:
    """A signal can arrive before pytest creates a run, and then there is nothing to resume."""
    return ["--perf-resume"] if (project.directory / "reports/latest").exists() else []


def read_ok_results(project: Project) -> dict[Path, bytes]:
    paths = project.directory.glob("reports/2*/*/*/result.json")
    files = {path: path.read_bytes() for path in paths}
    return {path: data for path, data in files.items() if json.loads(data)["status"] == "ok"}


def count_corrupt_files(project: Project) -> int:
    count = 0
    for path in project.directory.glob("reports/2*/**/*"):
        try:
            READERS.get(path.suffix, str)(path)
        except (OSError, ValueError):
            count += 1
    return count


def count_leaked_processes(marker: str) -> int:
    """Count the processes with `marker` in their environment, waiting up to 10 s for none.

    Every process that a run starts inherits it.
    """
    for _ in range(100):
        processes = (p for p in psutil.process_iter(["environ"]) if p.pid != os.getpid())
        if not (count := sum(marker in (p.info["environ"] or {}).values() for p in processes)):
            break
        time.sleep(0.1)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, failure_counts = random.Random(options.seed), Counter()
    with tempfile.TemporaryDirectory() as temp_directory:
        marker = os.environ["RECIPEBENCH_LOCK_DIR"] = f"{temp_directory}/locks"
        project = Project(Path(temp_directory, "project"))
        case_names = project.write_cases(6 * options.kills)
        for _ in range(options.kills):
            results, start_count = read_ok_results(project), len(project.read_events("start"))
            process = project.start_pytest(*get_resume_flags(project))
            if rng.random() < 0.8:  # Most signals should arrive after the first server start.
                wait_until(lambda count=start_count: len(project.read_events("start")) > count)
            time.sleep(rng.uniform(0, 1.5))
            results |= read_ok_results(project)
            process.send_signal(rng.choice(SIGNALS))
            process.communicate()
            failure_counts["processes leaked"] += count_leaked_processes(marker)
            lost_results = results.items() - read_ok_results(project).items()
            failure_counts["finished cases lost"] += len(lost_results)
            failure_counts["files corrupt"] += count_corrupt_files(project)
        project.run_pytest(*get_resume_flags(project))
        ok_count = list(project.read_statuses().values()).count("ok")
    print(f"{options.kills} kills: {dict(failure_counts)}")
    print(f"after the last resume: {ok_count} of {len(case_names)} cases ok")


if __name__ == "__main__":
    main()
