"""Suspected regressions are confirmed on new server starts, which a launch's cases share."""

import json
import shlex

import pytest
import scripted_engine
from nightly import NightlyProject, make_case, make_metrics

from harness.results.gate import validate_gate

GATE = {"metrics": ["tpot_ms_p50"], "tolerances": {"tpot_ms_p50": 0.9}}
SLOW_TPOT_MS = 60
REQUESTS_PER_SAMPLE = 4  # Three probes and one measured request.


def configure_starts(project, *tpots_ms):
    """Give each server start the next of `tpots_ms`. A start beyond them fails."""
    project.write_file("speeds", "".join(f"{tpot_ms}\n" for tpot_ms in tpots_ms))
    project.write_file(
        "engine.sh",
        f"cd {project.directory}; export SCRIPTED_TPOT_MS=$(head -1 speeds); sed -i 1d speeds\n"
        f'[ -n "$SCRIPTED_TPOT_MS" ] && exec {shlex.join(scripted_engine.COMMAND)} "$@"\n',
    )
    project.write_file("pytest.ini", "[pytest]\nrecipebench_engines = embedded = sh engine.sh\n")
    project.event_log_path.unlink(missing_ok=True)


def create_history(project, gated_names):
    """Of the cases a to d, which share a launch, only `gated_names` can regress."""
    for index, name in enumerate("abcd"):
        project.write_recipe(
            name,
            scenario={"target_isl": 8 + index, "target_osl": 3, "target_concurrency": 1},
            benchmark={"num_requests": 1, "warmup": 0},
            gate=GATE if name in gated_names else {"metrics": ["goodput_request_s"]},
        )
    project.write_file("list.yml", list("abcd"))
    configure_starts(project, 10)
    project.run_pytest_in_process()
    rows = [
        f"2025-01-{day},{name},{10 + day % 3 / 10}\n" for day in range(10, 30) for name in "abcd"
    ]
    project.write_file("old.csv", "started,case,tpot_ms_p50\n" + "".join(rows))
    project.run_recipebench_in_process("history", "import", "old.csv")


def read_verdicts(project):
    return {case: row["verdict"] for case, row in project.read_summary_rows().items()}


def count_samples_by_start(project):
    requests = [event["pid"] for event in project.read_events("request")]
    starts = project.read_events("start")
    return [requests.count(start["pid"]) / REQUESTS_PER_SAMPLE for start in starts]


@pytest.mark.parametrize("options", [(), ("-n", "1")])
def test_suspects_share_restarts_that_repeat_the_cases_before_them(project, options):
    create_history(project, "bc")
    configure_starts(project, *[SLOW_TPOT_MS] * 3)
    process = (project.run_pytest if options else project.run_pytest_in_process)(*options)
    assert "2 failed, 2 passed" in process.out
    assert read_verdicts(project) == {
        "a": "not_compared",
        "b": "regressed",
        "c": "regressed",
        "d": "not_compared",
    }
    first_count, *restart_counts = count_samples_by_start(project)
    assert first_count == 4
    assert restart_counts in ([3], [3, 3])
    (path,) = project.directory.glob("reports/latest/cases/b-*/result.json")
    assert len(json.loads(path.read_text())["rounds"]) == 1 + len(restart_counts)
    assert (path.parent / "confirmation-1/engine.log").exists()


@pytest.mark.parametrize(("names", "expected_counts"), [("b", [1, 2]), ("da", [2, 1])])
def test_a_restart_matches_the_baseline_when_the_order_has_changed(project, names, expected_counts):
    """In the history, `a` starts the server and `b` gets a warm one."""
    create_history(project, names[-1])
    project.write_file("list.yml", list(names))
    configure_starts(project, SLOW_TPOT_MS, 10, 10)
    assert project.run_pytest_in_process().returncode == 0
    assert count_samples_by_start(project)[:2] == expected_counts


def test_one_slow_start_passes_and_a_failed_restart_is_an_error(project):
    create_history(project, "a")
    configure_starts(project, SLOW_TPOT_MS, 10, 10)
    assert project.run_pytest_in_process().returncode == 0
    assert count_samples_by_start(project)[:2] == [4, 1]

    configure_starts(project, SLOW_TPOT_MS)
    assert "1 failed, 3 passed" in project.run_pytest_in_process().out
    row = project.read_summary_rows()["a"]
    assert (row["status"], row["requests_ok"]) == ("error", "1")
    assert "during start-up" in row["reason"]


@pytest.mark.parametrize(
    ("request_count", "gate", "metric", "expected_verdict"),
    [
        (60, {}, "ttft_ms_p99", "regressed"),
        (60, {}, "tpot_ms_p99", "regressed"),
        (20, {}, "ttft_ms_p90", "regressed"),
        (49, {}, "ttft_ms_p99", "unchanged"),
        (19, {}, "ttft_ms_p90", "unchanged"),
        (60, {"metrics": ["output_tok_s"]}, "ttft_ms_p99", "unchanged"),
    ],
)
def test_a_tail_is_gated_if_enough_requests_measure_it(
    tmp_path, request_count, gate, metric, expected_verdict
):
    nightly, case = NightlyProject(tmp_path), make_case(gate=gate)
    for factor in [1, 1.01, 0.99] * 4 + [3]:
        metrics = make_metrics(1) | {"requests_ok": request_count, metric: 100 * factor}
        result = nightly.run_case(case=case, metrics=metrics, rounds=(metrics,) * 3)
    assert result.verdict == expected_verdict


def test_a_default_tail_metric_accepts_a_tolerance(tmp_path):
    nightly, case = NightlyProject(tmp_path), make_case(gate={"tolerances": {"ttft_ms_p99": 0.9}})
    validate_gate(case.recipe)
    for factor in [1, 1.01, 0.99] * 4 + [1.7]:
        metrics = make_metrics(1) | {"requests_ok": 60, "ttft_ms_p99": 100 * factor}
        result = nightly.run_case(case=case, metrics=metrics, rounds=(metrics,) * 3)
    assert result.verdict == "unchanged"


def test_a_noisy_tail_does_not_make_a_case_inconclusive(tmp_path):
    nightly = NightlyProject(tmp_path)
    for tail_ms in [100, 160, 70, 120, 200, 90] * 2:
        metrics = make_metrics(1) | {"requests_ok": 60, "ttft_ms_p99": tail_ms}
        result = nightly.run_case(metrics=metrics, rounds=(metrics,) * 3)
    assert (result.verdict, result.notes) == ("unchanged", ())
