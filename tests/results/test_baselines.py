"""Which earlier runs a result is compared with."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from nightly import NightlyProject, make_case

from harness.cli.history import accept_failures, exclude_run, list_results
from harness.errors import InputError
from harness.results.baselines import select_baselines
from harness.results.git import GitState
from harness.results.result import EngineInfo
from harness.results.store import RESULT_FILE, RUN_FILE, find_run
from harness.spec.case import COMMAND_LINE

FEATURE = GitState(branch="feature", default_branch="main")
OTHER_STATES = [
    FEATURE,
    GitState(default_branch="main"),
    GitState(branch="main", default_branch="main", modified=True),
]


@pytest.fixture
def nightly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _descriptor: None)
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    return NightlyProject(tmp_path)


def make_flagged_case(value="1", **sections):
    return make_case(env={"A": value}, source_locations={"env.A": COMMAND_LINE}, **sections)


def get_baseline_value(result):
    return pytest.approx(result.findings[0].baseline, rel=0.01)


def update_run_info(run, **fields):
    path = run.directory / RUN_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def fill_with_zeros(run):
    path = run.get_case_directory("chat") / RESULT_FILE
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("state", OTHER_STATES)
def test_other_work_is_compared_with_the_default_branch_and_does_not_move_it(nightly, state):
    nightly.run_series(5)
    assert get_baseline_value(nightly.run_series(6, 2, git_state=state)[-1]) == 1000
    assert nightly.run_case(0.7, git_state=state).verdict == "regressed"
    assert nightly.run_case(0.96).verdict == "unchanged"
    assert nightly.open_history().to_dataframe()["baseline"].sum() == 6


def test_a_branch_does_not_close_a_regression_and_is_never_the_last_good_run(nightly):
    nightly.run_series()
    nightly.run_case(0.93)
    assert not nightly.run_case(git_state=FEATURE).failed
    assert "Last good: run night-7 " in nightly.run_case(0.955).reason
    nightly.run_case(0.5, git_state=FEATURE)
    accept_failures("chat")
    assert [item.run for item in nightly.open_history().acceptances.values()] == ["night-10"]


def test_a_regression_stays_open_on_its_branch(nightly):
    nightly.run_series()
    assert all(nightly.run_case(speed, git_state=FEATURE).failed for speed in (0.93, 0.955))


@pytest.mark.parametrize(
    ("state", "default_run_count"), list(zip(OTHER_STATES, (0, 0, 1), strict=True))
)
def test_a_nightly_off_the_default_branch_has_its_own_baseline(nightly, state, default_run_count):
    nightly.run_series(default_run_count)
    nightly.run_series(5, git_state=state)
    assert nightly.run_case(0.7, git_state=state).verdict == "regressed"
    accept_failures("chat")
    assert not nightly.run_case(0.7, git_state=state).failed


def test_an_abandoned_default_branch_is_replaced(nightly):
    nightly.run_series(5)
    assert get_baseline_value(nightly.run_series(16, 2, git_state=FEATURE)[-1]) == 2000


def test_a_flagged_nightly_is_gated_against_itself_and_can_be_accepted(nightly):
    nightly.run_series(6, 2, make_flagged_case())
    nightly.run_series(6)
    result = nightly.run_case(1.4, make_flagged_case())
    assert (result.verdict, get_baseline_value(result)) == ("regressed", 2000)
    assert "history accept chat" in result.reason
    accept_failures("chat")
    assert not nightly.run_case(1.4, make_flagged_case()).failed
    assert get_baseline_value(nightly.run_case()) == 1000


def test_a_flagged_nightly_stays_gated_when_its_options_change(nightly):
    nightly.run_series(5, case=make_flagged_case())
    assert nightly.run_case(0.7, make_flagged_case("2")).verdict == "regressed"


def test_a_slow_experiment_does_not_become_its_own_baseline(nightly):
    nightly.run_series(5)
    assert all(result.failed for result in nightly.run_series(6, 0.7, make_flagged_case()))


def test_a_tuning_trial_is_in_no_baseline(nightly):
    nightly.run_case(case=make_flagged_case())
    update_run_info(nightly.runs[0], command="recipebench tune --recipe chat")
    assert nightly.run_case(case=make_flagged_case()).verdict == "not_compared"


@pytest.mark.parametrize(
    "sampling", [{"seed": 1}, {"num_requests": 9}, {"duration_s": 5}, {"warmup": 1}]
)
def test_a_change_of_sampling_does_not_hide_a_regression(nightly, sampling):
    nightly.run_series(5)
    case = make_case(benchmark=sampling, env={"A": "1"})
    assert [result.verdict for result in nightly.run_series(2, 0.3, case)] == ["regressed"] * 2
    accept_failures("chat")
    assert not nightly.run_case(0.3, case).failed


def test_a_related_series_is_approximate_and_used_until_there_are_five_runs(nightly):
    nightly.run_series(5)
    approximate_flags = []
    for _ in range(5):
        result = nightly.run_case(case=make_case(benchmark={"seed": 1}))
        baselines = select_baselines(result, nightly.open_history())
        approximate_flags.append([baseline.is_approximate for baseline in baselines])
    assert approximate_flags == [[True, False]] * 4 + [[False]]


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({"isl": 64}, {}),
        ({"model": "acme/other"}, {}),
        ({"engine": "sglang"}, {}),
        ({"benchmark": {"seed": 1, "rate": 2}}, {}),
        ({"name": "other", "env": {"A": "1"}}, {}),
        ({}, {"device": "NVIDIA H200"}),
        ({}, {"shared_node": True}),
        ({}, {"server": "other"}),
    ],
)
def test_any_other_difference_makes_a_series_unrelated(nightly, change, fields):
    nightly.run_case()
    case = make_case(**{"benchmark": {"seed": 1}} | change)
    assert nightly.run_case(0.3, case, **fields).verdict == "not_compared"


def test_a_changed_engine_commit_is_reported(nightly):
    nightly.run_case(engine_info=EngineInfo(commit="1a2b3c4"))
    result = nightly.run_case(engine_info=EngineInfo(commit="5d6e7f8"))
    assert result.changes == ("vllm commit: 1a2b3c4 -> 5d6e7f8",)


def test_excluded_runs_leave_the_baseline_and_close_the_regression_they_caused(nightly, capsys):
    nightly.run_series(5)
    nightly.run_series(3, 1.3)
    assert nightly.run_case().failed
    for index in (5, 6, 7):
        exclude_run(Path(f"night-{index}"), "Wrong GPU.")
    assert "reason: Wrong GPU." in Path("excluded/night-5.yaml").read_text()
    assert nightly.run_case().verdict == "unchanged"
    list_results("chat")
    assert capsys.readouterr().out.count("(excluded)") == 3


def test_an_excluded_run_opens_no_regression(nightly):
    nightly.run_series()
    assert nightly.run_case(0.93).failed
    exclude_run(Path("latest"), "Throttled.")
    assert not nightly.run_case(0.96).failed
    with pytest.raises(InputError, match="No run in night-99"):
        exclude_run(Path("night-99"), "Unknown.")


def test_a_zero_filled_result_is_reported_until_its_run_is_excluded(nightly):
    nightly.run_series(3)
    fill_with_zeros(nightly.runs[-1])
    assert nightly.runs[-1].read_results() == []
    assert not nightly.run_case().failed
    history = nightly.open_history()
    assert len(history.records) == 3
    assert ["night-2" in message for message in history.read_errors] == [True]
    exclude_run(Path("night-2"), "Damaged.")
    assert nightly.open_history().read_errors == ()


def test_damage_in_an_unverified_run_does_not_block_the_case(nightly, monkeypatch, caplog):
    monkeypatch.setattr("harness.results.history._VERIFIED_RUN_COUNT", 0)
    nightly.run_series(5)
    nightly.run_case(0.7)
    for run in nightly.runs[-2:]:
        fill_with_zeros(run)
    assert nightly.run_case().verdict == "unchanged"
    assert "night-5" in caplog.text


def test_a_future_run_is_reported_and_is_not_the_latest(nightly):
    nightly.run_series(2)
    update_run_info(nightly.runs[0], started=(datetime.now(UTC) + timedelta(hours=8)).isoformat())
    history = nightly.open_history()
    assert [record.run.info.id for record in history.records] == ["night-1"]
    assert "is in the future" in history.read_errors[0]
    assert find_run(Path("latest"), nightly.output_directory).info.id == "night-1"
