import pytest
from nightly import NightlyProject, make_case, make_metrics

from harness.devices.machine import Machine
from harness.results.acceptance import write_acceptance
from harness.results.accepting import build_acceptance, find_unaccepted_failures
from harness.results.result import EngineInfo
from harness.spec.case import COMMAND_LINE

SMALL_BATCH = {"llm_api_options": {"max_batch_size": 1}}
FLAGGED = {**SMALL_BATCH, "source_locations": {"llm_api_options.max_batch_size": COMMAND_LINE}}
SKIP = {"status": "skipped", "metrics": {}, "reason": "No GPU."}


@pytest.fixture
def nightly(tmp_path):
    return NightlyProject(tmp_path)


def accept_failure(nightly):
    [record] = find_unaccepted_failures(nightly.open_history())
    return write_acceptance(nightly.root, build_acceptance(record, "Intended."))


def get_verdicts(results):
    return [result.verdict for result in results]


def test_a_new_series_is_not_compared_then_inconclusive_then_compared(nightly):
    assert get_verdicts(nightly.run_series(6)) == [
        "not_compared",
        *["inconclusive"] * 4,
        "unchanged",
    ]


def test_a_regression_reason_has_the_change_its_causes_and_the_commands(nightly):
    old_fields = {"engine_info": EngineInfo(version="0.9")}
    nightly.run_series(metrics=make_metrics(1) | {"gpu_sm_clock_mhz": 1980}, **old_fields)
    new_fields = {
        "engine_info": EngineInfo(version="0.10"),
        "metrics": make_metrics(0.9) | {"gpu_sm_clock_mhz": 1400},
    }
    nightly.run_case(0.9, make_case(**SMALL_BATCH), **new_fields)
    result = nightly.run_case(0.9, make_case(**SMALL_BATCH), **new_fields)
    assert result.failed
    for expected_text in (
        "Output throughput -10.0%: 1,000 -> 900 tok/s",
        "noise 0.0%, threshold 5.0%",
        "Last good: run night-7 at commit c7. First bad: run night-8 at commit c8.",
        "vllm version: 0.9 -> 0.10",
        "llm_api_options.max_batch_size: unset -> 1",
        "gpu_sm_clock_mhz: 1980 -> 1400",
        "Reproduce: recipebench throughput --recipe chat",
        f"recipebench history accept chat --out {nightly.output_directory}",
    ):
        assert expected_text in result.reason


def test_a_regression_fails_until_it_is_fixed(nightly):
    nightly.run_series()
    assert get_verdicts(nightly.run_series(12, 0.8)) == ["regressed"] * 12
    assert nightly.run_case(1).verdict == "unchanged"
    assert find_unaccepted_failures(nightly.open_history()) == []


def test_a_regression_does_not_end_just_below_the_threshold(nightly):
    nightly.run_series()
    assert get_verdicts(map(nightly.run_case, (0.93, 0.955, 0.99))) == [
        *["regressed"] * 2,
        "unchanged",
    ]


def test_an_accepted_level_is_the_baseline_until_its_file_is_deleted(nightly):
    nightly.run_series()
    nightly.run_case(0.8)
    path = accept_failure(nightly)
    assert get_verdicts(map(nightly.run_case, (0.8, 0.7, 0.8))) == [
        "unchanged",
        "regressed",
        "unchanged",
    ]
    assert nightly.open_history().to_dataframe().query("accepted")["run"].tolist() == ["night-8"]
    path.unlink()
    assert nightly.run_case(0.8).verdict == "regressed"


def test_a_second_slowdown_right_after_an_acceptance_also_fails(nightly):
    nightly.run_series(5)
    nightly.run_case(0.5)
    accept_failure(nightly)
    assert nightly.run_case(0.4).verdict == "regressed"


def test_an_acceptance_from_a_branch_applies_once_both_are_merged(nightly, tmp_path):
    nightly.run_series()
    nightly.run_case(0.8)
    path = accept_failure(nightly)
    unmerged_path = path.rename(tmp_path / "unmerged")
    nightly.runs[-1].directory.rename(tmp_path / "branch-run")
    nightly.run_series(3)
    unmerged_path.rename(path)
    assert nightly.run_case(0.8).verdict == "unchanged"


def test_an_improvement_becomes_the_baseline(nightly):
    nightly.run_series()
    assert get_verdicts(nightly.run_series(3, 1.3)) == ["improved", "improved", "unchanged"]
    assert nightly.run_case(1).verdict == "regressed"


def test_a_slowdown_in_a_short_series_is_noted_and_then_failed(nightly):
    nightly.run_series(3)
    early, *_, late = nightly.run_series(4, 0.7)
    assert (early.verdict, early.failed) == ("inconclusive", False)
    assert "a change of this size needs 5 earlier runs" in early.notes[0]
    assert late.verdict == "regressed"
    assert "Last good: run night-2 at commit c2. First bad: run night-3" in late.reason


@pytest.mark.parametrize("good_run_count", [1, 2, 3, 4])
def test_a_large_early_slowdown_fails_once_there_is_enough_history(nightly, good_run_count):
    early_results = nightly.run_series(good_run_count) + nightly.run_series(5 - good_run_count, 0.7)
    assert get_verdicts(early_results[1:]) == ["inconclusive"] * 4
    _, *later = nightly.run_series(5, 0.7)
    assert get_verdicts(later) == ["regressed"] * 4
    assert f"First bad: run night-{good_run_count} " in later[-1].reason
    assert not nightly.run_case(1).failed


def test_a_fast_outlier_in_the_first_run_causes_no_failure(nightly):
    assert not any(result.failed for result in [nightly.run_case(1.09), *nightly.run_series(15)])


def test_steps_within_the_tolerance_accumulate(nightly):
    nightly.run_series(10)
    results = [result for speed in (0.97, 0.94, 0.91) for result in nightly.run_series(4, speed)]
    assert not results[0].failed
    assert "built up over earlier runs" in results[-1].reason


def test_an_experiment_is_compared_but_does_not_change_the_baseline(nightly):
    nightly.run_series()
    assert get_verdicts(nightly.run_series(4, 2, make_case(**FLAGGED))) == ["improved"] * 4
    assert nightly.run_case(0.5, make_case("chat-batch-1", **FLAGGED)).verdict == "regressed"
    assert find_unaccepted_failures(nightly.open_history()) == []
    assert nightly.run_case(1).verdict == "unchanged"


def test_invalid_runs_are_not_compared_and_do_not_change_the_baseline(nightly):
    nightly.run_series()
    assert set(get_verdicts(nightly.run_series(4, 2, status="invalid", strict=True))) == {
        "not_compared"
    }
    assert nightly.run_case(1).verdict == "unchanged"


def test_two_cases_that_differ_in_options_have_separate_baselines(nightly):
    slow = make_case("chat-small-batch", **SMALL_BATCH)
    results = [nightly.run_case(*call) for _ in range(7) for call in ((1,), (0.5, slow))]
    assert get_verdicts(results[:2] + results[-2:]) == [*["not_compared"] * 2, *["unchanged"] * 2]
    assert not any(result.failed for result in results)


def test_renaming_a_case_does_not_hide_a_regression(nightly):
    nightly.run_series()
    renamed = make_case("talk")
    assert get_verdicts(nightly.run_series(2, 1, renamed)) == ["unchanged"] * 2
    assert nightly.run_case(0.7, renamed).verdict == "regressed"
    accept_failure(nightly)
    assert not nightly.run_case(0.7, renamed).failed


def test_a_new_case_is_not_compared_with_another_model_in_a_directory_of_the_same_name(
    nightly, tmp_path
):
    small, large = tmp_path / "small/final", tmp_path / "large/final"
    for directory in (small, large):
        directory.mkdir(parents=True)
    nightly.run_series(case=make_case("small", model=str(small)))
    assert nightly.run_case(0.2, make_case("large", model=str(large))).verdict == "not_compared"


def test_a_note_explains_why_a_case_with_earlier_runs_is_not_compared(nightly):
    assert "same engine flags" in nightly.run_case(case=make_case(**FLAGGED)).notes[0]
    assert not nightly.run_case().notes
    assert "another workload" in nightly.run_case(1, make_case(isl=64)).notes[0]


@pytest.mark.parametrize(
    ("change", "fields", "is_same_series"),
    [
        (SMALL_BATCH, {}, True),
        ({"env": {"A": "1"}}, {"host": "bench-2"}, True),
        ({"benchmark": {"timeouts": {"case_s": 9}, "repeats": 3, "seed": 0}}, {}, True),
        ({"isl": 256}, {}, False),
        ({"model": "acme/other"}, {}, False),
        ({"benchmark": {"mode": "latency"}}, {}, False),
        ({"engine": "sglang"}, {}, False),
        ({"url": "http://localhost:8000"}, {}, False),
        ({}, {"device": "NVIDIA H200"}, False),
        ({}, {"shared_node": True}, False),
    ],
)
def test_only_workload_engine_and_hardware_changes_start_a_new_series(
    nightly, change, fields, is_same_series
):
    first, second = nightly.run_case(), nightly.run_case(1, make_case(**change), **fields)
    assert (first.series == second.series) is is_same_series
    assert (second.verdict != "not_compared") is is_same_series


def test_files_are_identified_by_content_not_path(nightly, tmp_path):
    def compute_series(checkout, text):
        (tmp_path / checkout).mkdir()
        dataset = tmp_path / checkout / "prompts.jsonl"
        dataset.write_text(text)
        case = make_case(model=str(tmp_path / checkout / "tiny"), benchmark={"dataset": dataset})
        return nightly.run_case(1, case).series

    assert compute_series("a", "one") == compute_series("b", "one") != compute_series("c", "two")


def test_a_recipe_sets_the_metrics_and_tolerances(nightly):
    case = make_case(gate={"metrics": ["output_tok_s"], "tolerances": {"output_tok_s": 0.3}})
    nightly.run_series(case=case)
    assert get_verdicts(nightly.run_case(speed, case) for speed in (0.8, 0.6)) == [
        "unchanged",
        "regressed",
    ]


def test_strict_fails_only_the_first_run_with_a_reason(nightly):
    first, second = nightly.run_series(2, strict=True)
    assert (first.failed, second.failed) == (True, False)
    assert "no valid result of this case" in first.reason
    assert "vllm on NVIDIA H100" in nightly.run_case(strict=True, device="NVIDIA H200").reason


def test_an_slo_violation_is_preserved(nightly):
    nightly.run_series()
    assert nightly.run_case(failed=True, reason="Missed.").failed
    assert nightly.run_case(0.5, failed=True, reason="Missed.").reason.startswith("Missed.\nOutput")


def test_a_skip_fails_only_where_the_case_was_measured(nightly):
    assert not nightly.run_case(**SKIP).failed
    nightly.run_case()
    assert not nightly.run_case(**SKIP, waived=True).failed
    assert not nightly.run_case(**SKIP, machine=Machine("laptop", "M3", 8, 2**34)).failed
    assert not nightly.run_case(**SKIP, engine="sglang").failed
    for result in nightly.run_series(2, **SKIP, engine="", device="CPU"):
        assert result.failed
        assert result.reason.startswith("No GPU.\nThis machine measured the case before")


def test_an_accepted_skip_passes_until_the_case_is_measured_again(nightly):
    nightly.run_case()
    nightly.run_case(**SKIP)
    accept_failure(nightly)
    assert not nightly.run_case(**SKIP).failed
    nightly.run_case()
    assert nightly.run_case(**SKIP).failed
