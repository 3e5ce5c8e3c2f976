"""Run `recipebench tune` on a mock server of known capacity, starting at concurrency 8.

python benchmarks/tuning_accuracy.py

A request beyond the capacity is queued until another one completes, and so violates the SLO.
"""

import sys
import tempfile
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from projects import Project

CAPACITIES = (5, 37, 90)


def main() -> None:
    for capacity in CAPACITIES:
        with tempfile.TemporaryDirectory() as temp_directory:
            project = Project(Path(temp_directory))
            project.write_recipe(
                "server",
                scenario={"target_concurrency": 8},
                benchmark={"slo": {"ttft_ms": 200}},
                env={"SCRIPTED_SLOTS": str(capacity), "SCRIPTED_TPOT_MS": "100"},
            )
            process = project.run_recipebench("tune", "--recipe", "server", "--write", "best.yaml")
            if process.returncode:
                sys.exit(process.out)
            recipe = yaml.safe_load((project.directory / "best.yaml").read_text())
            print(
                f"capacity {capacity}: found {recipe['scenario']['target_concurrency']} "
                f"in {len(recipe['evidence']['tried'])} measurements, "
                f"server starts: {len(project.read_events('start'))}"
            )


if __name__ == "__main__":
    main()
