"""The reproduce command is judged like the result that printed it."""

import shlex
from dataclasses import replace

import pytest
from nightly import NightlyProject, make_case

from harness.results.acceptance import write_acceptance
from harness.results.accepting import build_acceptance
from harness.results.evaluation import evaluate_gate, evaluate_result
from harness.results.history import load_history
from harness.results.reproducing import complete_reproduce_command, restore_conditions
from harness.results.store import Run
from harness.spec.case import COMMAND_LINE


@pytest.fixture
def nightly(tmp_path):
    return NightlyProject(tmp_path)


def reproduce(nightly, original, metrics, case=None):
    """Evaluate `metrics` as the reproduce command of `original` does, on an idle node."""
    case, history = restore_conditions(
        case or make_case(), nightly.open_history(), original.started
    )
    result = original.replace(
        case=case.id, metrics=metrics, rounds=(metrics,), shared_node=False, failed=False, reason=""
    )
    while evaluate_gate(result, case, history).needs_more_samples:
        result = result.replace(rounds=(*result.rounds, metrics))
    return evaluate_result(result, case, history, is_strict=True)


def get_baselines(result):
    return [finding.baseline for finding in result.findings]


def accept_latest_run(nightly):
    acceptance = build_acceptance(nightly.open_history().records[-1], "intended")
    return write_acceptance(nightly.root, acceptance)


def test_a_reproduction_has_the_id_series_and_baseline_of_the_failure(nightly):
    case = make_case("test_chat.py::test_speed::chat")
    good, *_ = nightly.run_series(8, case=case, shared_node=True)
    failure = nightly.run_case(0.5, case, shared_node=True)
    nightly.run_case(0.5, case, shared_node=True)
    accept_latest_run(nightly)
    flagged = make_case(source_locations={"llm_api_options.max_batch_size": COMMAND_LINE})
    result = reproduce(nightly, failure, failure.metrics, replace(flagged, expected_failure="bug"))
    assert (result.case, result.series, result.experiment) == (case.id, failure.series, False)
    assert (result.failed, get_baselines(result)) == (True, pytest.approx(get_baselines(failure)))
    assert not reproduce(nightly, failure, good.metrics).failed


def test_a_commit_without_the_acceptance_file_has_the_accepted_baseline(nightly):
    nightly.run_series(8)
    accepted = nightly.run_case(0.7)
    path = accept_latest_run(nightly)
    failure = nightly.run_case(0.3)
    path.unlink()
    result = reproduce(nightly, failure, failure.metrics)
    assert (result.failed, get_baselines(result)) == (True, pytest.approx(get_baselines(failure)))
    assert not reproduce(nightly, failure, accepted.metrics).failed


def test_a_strict_failure_is_not_compared_with_itself(nightly):
    failure = nightly.run_case(strict=True)
    assert reproduce(nightly, failure, failure.metrics).reason == failure.reason


def test_paths_are_absolute_without_a_pytest_configuration(nightly):
    result, root = nightly.run_case(), nightly.root
    result = complete_reproduce_command(result, make_case(), root, root / "reports", [], False)
    assert result.reproduce.endswith(f"--out {root}/reports --reproduce 2026-03-01T00:00:00Z")


def test_the_command_fails_in_a_subdirectory_and_is_not_in_the_history(project):
    project.write_recipe("chat")
    overrides = {"mode": "latency", "benchmark.slo.e2e_ms": 1, "llm_api_options.max_batch_size": 3}
    entry = {"recipe": "chat XFAIL (slow)", "overrides": overrides, "matrix": {"isl": [8]}}
    project.write_file("list.yml", [entry])
    (subdirectory := project.directory / "old runs").mkdir()
    project.run_pytest_in_process("--perf-out=perf", "--perf-history=old runs", "--perf-strict")
    (original,) = Run(project.directory / "perf/latest").read_results()
    assert " --out perf --history 'old runs' --strict --reproduce " in original.reproduce

    process = project.run_recipebench_in_process(
        *shlex.split(original.reproduce)[1:], cwd=subdirectory
    )
    (result,) = Run(project.directory / "perf/latest").read_results()
    assert process.returncode == 1, process.out
    assert result.started > original.started
    for field in ("case", "series", "recipe", "experiment", "reproduce"):
        assert getattr(result, field) == getattr(original, field)
    assert load_history(project.directory / "perf")["started"].tolist() == [original.started]


def test_an_invalid_start_time_is_an_error(project):
    project.write_recipe("chat")
    process = project.run_recipebench_in_process("throughput", "--recipe=chat", "--reproduce=x")
    assert process.returncode != 0
    assert "--reproduce x: should be a result's start time" in process.out
