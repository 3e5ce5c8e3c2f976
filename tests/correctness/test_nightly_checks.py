"""The output check across runs, on the scripted engine."""

import shutil

import pytest
import yaml

from harness.results.store import find_run

pytestmark = pytest.mark.usefixtures("_ignore_client_lag")
GATE = {"metrics": ["tpot_ms_p50"], "tolerances": {"tpot_ms_p50": 0.99}}


@pytest.fixture
def run_night(project):
    """Return a function that measures a case with `SCRIPTED_` settings, and returns its row."""

    def run_case(*flags, name="chat", sections=(), **settings):
        env = {f"SCRIPTED_{key.upper()}": str(value) for key, value in settings.items()}
        benchmark = {"num_requests": 2, "warmup": 0}
        project.write_recipe(name, env=env, benchmark=benchmark, gate=GATE, **dict(sections))
        process = project.run_recipebench_in_process("throughput", "--recipe", name, *flags)
        (row,) = project.read_summary_rows().values()
        assert process.returncode == (row["status"] != "ok"), process.out
        assert (row["status"] == "invalid") == (row["output_check"] == "mismatch"), process.out
        return row | {"out": process.out}

    return run_case


def run_history(project, *arguments):
    return project.run_recipebench_in_process("history", *arguments)


def test_wrong_output_is_invalid_until_it_is_accepted(project, run_night):
    first = run_night()
    assert (first["output_check"], first["output_check_reason"]) == (
        "not_checked",
        "no reference yet",
    )
    assert "Output check: 1 not_checked (no reference yet)." in first["out"]
    assert run_night()["output_check"] == "match"

    for _ in range(2):
        row = run_night(token="<b>!", tpot_ms=2)
        assert (row["status"], row["verdict"]) == ("invalid", "not_compared")
    assert f'Expected: "{" a" * 8}" (from run {first["run"]})' in row["out"]
    assert f'Actual:   "{"<b>!" * 8}"' in row["out"]
    assert "recipebench history accept chat --reason WHY" in row["out"]
    for name in ("report.md", "report.html"):
        report = (project.directory / "reports/latest" / name).read_text()
        assert "The days of the week" in report
        assert "&lt;b" in report
        assert "<b>!" not in report

    assert run_history(project, "accept", "chat", "--reason", "New weights").returncode == 0
    (path,) = project.directory.glob("accepted/outputs/model-embedded-*.yaml")
    assert yaml.safe_load(path.read_text())["reason"] == "New weights"
    assert "Nothing to accept" in run_history(project, "accept", "chat").out
    assert run_night(name="other", token="<b>!")["output_check"] == "match"
    assert run_night()["output_check"] == "mismatch"
    path.unlink()
    assert run_night()["output_check"] == "match"


def test_a_drift_is_measured_from_its_start_with_only_the_last_result_file(project, run_night):
    statuses = []
    for night in range(4):
        row = run_night(logprob=-0.5 - 0.24 * night)  # The mean of two tokens moves by 0.12.
        statuses.append((row["output_check"], row["output_divergence"]))
        for path in (project.directory / "reports").glob("2*"):
            if path.name != row["run"]:
                shutil.rmtree(path)
        for path in (project.directory / "reports" / row["run"]).rglob("*.*"):
            if path.name not in ("run.json", "result.json"):
                path.unlink()
    assert statuses == [
        ("not_checked", ""),
        ("match", "0.12"),
        ("match", "0.24"),
        ("mismatch", "0.36"),
    ]


def test_non_finite_logprobs_fail_without_a_reference_and_cannot_be_accepted(project, run_night):
    row = run_night(logprob="nan")
    assert "4 of 4 responses have log-probabilities that are not finite" in row["reason"]
    assert "history accept" not in row["reason"]
    process = run_history(project, "accept", "--all")
    assert (process.returncode, "cannot be accepted" in process.out) == (2, True)
    assert run_night()["output_check_reason"] == "no reference yet"


def test_text_is_compared_without_logprobs_until_the_server_has_them(run_night):
    run_night(logprob="ignore")
    row = run_night(logprob="reject")
    assert "Output check: 1 match (text only, without log-probabilities)." in row["out"]
    assert run_night(logprob="reject", token="!")["output_check"] == "mismatch"
    run_night()
    assert run_night(logprob=-3)["output_check"] == "mismatch"


def test_an_experiment_is_checked_but_sets_no_reference(project, run_night):
    flags = "--set", "env.SCRIPTED_TOKEN=!"
    run_night(*flags)
    assert run_night()["output_check"] == "not_checked"
    assert run_night(*flags)["output_check"] == "mismatch"
    assert "Nothing to accept" in run_history(project, "accept", "--all").out
    assert run_night()["output_check"] == "match"


def test_excluding_its_run_removes_a_reference(project, run_night):
    first = run_night(token="!")
    assert run_night()["output_check"] == "mismatch"
    run_history(project, "exclude", first["run"], "--reason", "Broken")
    assert [run_night()["output_check"] for _ in range(2)] == ["not_checked", "match"]


@pytest.mark.parametrize(
    ("sections", "expected_reason"),
    [
        ({"llm_api_options": {"load_format": "dummy"}}, "dummy weights"),
        ({"output_check": False}, "output_check.enabled is false"),
    ],
)
def test_an_exempt_case_gets_no_request(project, run_night, sections, expected_reason):
    row = run_night(sections=sections)
    assert (row["output_check"], row["output_check_reason"]) == ("not_checked", expected_reason)
    assert not project.read_events("check")


def test_a_users_prompt_is_stored_only_by_the_case_that_lists_it(project, run_night):
    def count_stored_prompts():
        (result,) = find_run(*[project.directory / "reports"] * 2).read_results()
        return sum(prompt_id.startswith("user") for prompt_id in result.output_check.reference)

    run_night(sections={"output_check": {"prompts": ["SELECT name FROM"]}})
    bodies = [event["body"] for event in project.read_events("check")]
    assert "SELECT name FROM" in [body["prompt"] for body in bodies]
    assert {(body["temperature"], body["logprobs"]) for body in bodies} == {(0, 5)}
    assert count_stored_prompts() == 1
    run_night()
    assert count_stored_prompts() == 0
