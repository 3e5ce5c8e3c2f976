"""The gate in pytest runs, with an engine whose speed the recipe sets."""

import pytest

GATE = {"metrics": ["tpot_ms_p50"], "tolerances": {"tpot_ms_p50": 0.9}}


def run_list(project, tpot_ms, *options):
    project.write_recipe(
        "chat",
        scenario={"target_isl": 8, "target_concurrency": 1},
        benchmark={"num_requests": 3, "warmup": 0},
        env={"SCRIPTED_TPOT_MS": str(tpot_ms)},
        gate=GATE,
    )
    project.write_file("list.yml", ["chat"])
    return project.run_pytest_in_process(*options)


def import_history(project):
    """Imported runs are fast, and exclude a loaded machine's noise from the history."""
    rows = "".join(f"2025-01-{day},chat,{10 + day % 3 / 10}\n" for day in range(10, 30))
    project.write_file("old.csv", f"started,case,tpot_ms_p50\n{rows}")
    assert "join 1 series" in project.run_recipebench_in_process("history", "import", "old.csv").out


def assert_outcomes(process, **expected_counts):
    assert pytest.RunResult.parse_summary_nouns(process.out.splitlines()) == expected_counts


def test_a_regression_fails_in_junit_until_it_is_accepted(project):
    process = run_list(project, 10, "--perf-strict")
    assert_outcomes(process, failed=1)
    assert "Not compared, which strict mode fails" in process.out
    import_history(project)

    assert_outcomes(run_list(project, 50), failed=1)
    assert_outcomes(run_list(project, 50, "--junitxml=junit.xml"), failed=1)
    assert "env.SCRIPTED_TPOT_MS: 10 -&gt; 50" in (project.directory / "junit.xml").read_text()
    assert project.run_recipebench_in_process("history", "accept", "chat").returncode == 0
    assert_outcomes(run_list(project, 50, "--perf-strict"), passed=1)
