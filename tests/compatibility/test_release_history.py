"""A history that commit e08d457 wrote stays usable. See write_release_history.py."""

import csv
import json

import pandas as pd
import pytest
import yaml
from golden_files import (
    EXPECTED_DIRECTORY,
    assert_matches_golden,
    describe_types,
    group_keys_by_type,
    mask_values,
)
from valid_runs import measure_valid_case

from harness.results.history import load_history

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # For a result that is unreadable.


# What `load_history` of commit e08d457 returned. Never update this file.
EXPECTED_HISTORY_PATH = EXPECTED_DIRECTORY / "release-1-load-history.csv"


@pytest.mark.parametrize("has_index", [True, False])
def test_load_history_returns_what_the_release_returned(release_runs, monkeypatch, has_index):
    monkeypatch.chdir(release_runs[0].parents[1])
    if not has_index:
        for run_directory in release_runs:
            (run_directory / "index-1.msgpack").unlink()
    expected_lines = EXPECTED_HISTORY_PATH.read_text().splitlines()
    history = load_history()[expected_lines[0].split(",")]  # New columns are compatible.
    assert history.to_csv(index=False).splitlines() == expected_lines
    assert str(history["started"].dt.tz) == "UTC"


def test_history_json(release_runs, run_json):
    expected = pd.read_csv(EXPECTED_HISTORY_PATH).set_index(["run", "case"])
    rows = [row for case in ("steady", "accepted") for row in run_json("history", "list", case)]
    assert sorted((row["run"], row["case"]) for row in rows) == sorted(expected.index)
    for row in rows:
        stored_metrics = expected.loc[(row["run"], row["case"]), "accepted":].iloc[1:].dropna()
        assert row.pop("figures") == pytest.approx(stored_metrics.to_dict(), rel=1e-9)
    assert_matches_golden("history", rows[-2:])


def test_compare_json(release_runs, run_json):
    comparisons = run_json("compare", release_runs[4].name, release_runs[5].name, expected_code=1)
    assert_matches_golden("compare", mask_values(comparisons))


def test_report_rebuilds_summary_and_exports(release_runs, cli):
    run_directory = release_runs[5]  # It has a regression and its re-measurements.
    process = cli("report", run_directory.name)
    assert (process.code, process.err) == (0, "")
    dashboard = (run_directory / "report.html").read_text()
    commits = pd.read_csv(EXPECTED_HISTORY_PATH)["commit"].unique()
    assert [commit for commit in commits[:6] if commit[:7] not in dashboard] == []

    with (run_directory / "summary.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["case"] for row in rows] == ["steady", "accepted"]
    values = {column: value for column, value in rows[1].items() if value and column != "notes"}
    assert_matches_golden("summary", {"columns": list(rows[1]), "row": mask_values(values)})
    exports = {
        str(path.relative_to(run_directory)): json.loads(path.read_text())
        for path in run_directory.glob("exports/**/*.json")
    }
    assert_matches_golden("exports", exports)


def test_new_run_continues_the_series_and_a_slowdown_is_regressed(release_runs, cli, project):
    recipe_path = project.directory / "recipes/steady.yaml"
    recipe_path.write_text(recipe_path.read_text().replace('TPOT_MS: "10"', 'TPOT_MS: "40"'))
    _, result = measure_valid_case(cli, project, "throughput", "--recipe", "steady")

    stored = pd.read_csv(EXPECTED_HISTORY_PATH).query("case == 'steady'")
    assert set(stored["series"]) == {result["series"]}
    assert (result["verdict"], result["failed"]) == ("regressed", True)
    (finding,) = (item for item in result["findings"] if item["metric"] == "tpot_ms_p50")
    assert finding["verdict"] == "regressed"
    assert stored["tpot_ms_p50"].min() <= finding["baseline"] <= stored["tpot_ms_p50"].max()

    assert cli("history", "accept", "steady", "--reason", "Intended").code == 0
    (acceptance_path,) = project.directory.glob("accepted/steady*")
    acceptance = yaml.safe_load(acceptance_path.read_text())
    assert acceptance["run"] == (project.directory / "reports/latest").resolve().name
    assert_matches_golden(
        "regression",
        {
            "finding": group_keys_by_type(finding),
            "changes": describe_types(result["changes"]),
            f"accepted/{acceptance_path.name}": mask_values(acceptance, "levels", "run", "started"),
        },
    )
