"""In `ab` and `bisect`, the baseline's output is the reference."""

import json
import shlex

import pytest
import scripted_engine

from harness.errors import DeadlineExceededError

pytestmark = pytest.mark.usefixtures("_ignore_client_lag")
ENGINE = shlex.join(scripted_engine.COMMAND)
GATE = {"metrics": ["tpot_ms_p50"], "tolerances": {"tpot_ms_p50": 0.9}}


def run_ab(project, *arguments):
    project.write_recipe("chat", gate=GATE, benchmark={"num_requests": 2, "warmup": 0})
    process = project.run_recipebench_in_process("ab", "--recipe", "chat", *arguments)
    return process.returncode, project.read_summary_rows()["chat"]


def test_a_faster_candidate_with_wrong_output_fails_after_one_pair(project):
    status, row = run_ab(project, "--candidate", f"SCRIPTED_TPOT_MS=1 SCRIPTED_TOKEN=! {ENGINE}")
    assert (status, row["status"], row["output_check"]) == (1, "invalid", "mismatch")
    assert (row["verdict"], row["reason"][:9]) == ("not_compared", "Candidate")
    assert len(project.read_events("start")) == 2
    comment = (project.directory / "reports/latest/report.md").read_text()
    assert comment.startswith("## Failed: wrong output")
    assert '"!!!!!!!!"' in comment


def test_a_budget_that_ends_within_a_pair_keeps_the_last_check(project, monkeypatch):
    def check_deadline(_):
        if len(project.read_events("end")) == 3:
            raise DeadlineExceededError

    monkeypatch.setattr("harness.run_context.RunContext.check_deadline", check_deadline)
    _, row = run_ab(project, "--candidate", ENGINE)
    assert (row["pair_count"], row["output_check"]) == ("1", "match")


def test_non_finite_logprobs_of_the_baseline_fail(project):
    status, row = run_ab(project, "--baseline", f"SCRIPTED_LOGPROB=nan {ENGINE}")
    assert (status, row["output_check"], row["reason"][:8]) == (1, "mismatch", "Baseline")


@pytest.mark.parametrize(
    ("arguments", "expected_reason"),
    [
        (
            ["--candidate-set", "output_check.reference_name=new"],
            "the sides differ in output_check",
        ),
        (["--baseline-set", "llm_api_options.load_format=dummy"], "baseline: dummy weights"),
    ],
)
def test_sides_with_different_weights_are_not_compared(project, arguments, expected_reason):
    _, row = run_ab(project, *arguments, "--candidate", f"SCRIPTED_TOKEN=! {ENGINE}")
    assert (row["status"], row["output_check"]) == ("ok", "not_checked")
    assert row["output_check_reason"].startswith(expected_reason)


def test_bisect_skips_a_revision_whose_output_differs_from_the_good_end(project):
    project.write_recipe("chat", gate=GATE, benchmark={"num_requests": 2, "warmup": 0})
    for version, variable in {"1": "TPOT_MS=3", "2": "TOKEN=!", "3": "TPOT_MS=60"}.items():
        project.write_file(f"{version}.sh", f'SCRIPTED_{variable} exec {ENGINE} "$@"')
    command = f"sh {project.directory}/<commit>.sh"
    process = project.run_recipebench_in_process(
        "bisect", "--recipe", "chat", "--versions", "1,2,3", "--command", command, "--json"
    )
    answer = json.loads(process.out[process.out.index("{\n") :])
    assert answer["remaining_range"] == ["2", "3"]
    assert answer["revisions"][1]["skip_reason"].startswith("Wrong output")
    assert project.read_summary_rows()["chat"]["output_check"] == "match"
