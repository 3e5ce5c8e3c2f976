import shutil
from pathlib import Path

import pytest
from nightly import NightlyProject, make_case, make_metrics

from harness.errors import InputError
from harness.results.history import History, load_history
from harness.results.index import write_index
from harness.results.series import compute_series_key, compute_workload_key
from harness.results.store import INDEX_FILE, RESULT_FILE, RUN_FILE, Run
from harness.spec.case import Case
from harness.spec.recipe import Recipe

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def nightly(tmp_path):
    nightly = NightlyProject(tmp_path)
    nightly.run_series(3)
    return nightly


def list_run_ids(history):
    return [record.run.info.id for record in history.records]


def test_a_history_directory_must_exist_but_the_output_directory_need_not(tmp_path):
    assert History.from_directories(tmp_path / "new", [], tmp_path).to_dataframe().empty
    with pytest.raises(InputError, match=r"nightly.* does not exist"):
        History.from_directories(tmp_path, [tmp_path / "nightly"], tmp_path)


def test_copied_and_merged_results_are_deduplicated(nightly, tmp_path):
    shutil.copytree(nightly.output_directory, tmp_path / "artefacts/job-1/reports")
    shutil.copytree(nightly.runs[-1].directory, nightly.output_directory / "latest")
    merged = Run.create(nightly.output_directory, "merge")
    shutil.copytree(nightly.runs[0].directory / "cases", merged.directory / "cases")
    history = nightly.open_history(tmp_path / "artefacts")
    assert list_run_ids(history) == [merged.info.id, "night-1", "night-2"]
    assert history.read_errors == ()


def test_the_finished_cases_of_a_killed_run_are_loaded(nightly):
    (nightly.runs[1].directory / INDEX_FILE).unlink()
    nightly.runs[1].get_case_directory("unfinished").mkdir()
    (nightly.runs[2].directory / INDEX_FILE).write_bytes(b"\x85half")
    history = nightly.open_history()
    assert (len(history.records), history.read_errors) == (3, ())


def test_a_resumed_run_replaces_an_older_copy_of_itself(nightly, tmp_path):
    run = nightly.runs[0]
    shutil.copytree(run.directory, tmp_path / "copy")
    resumed_time = nightly.runs[2].read_results()[0].started.replace(hour=5)
    run.save_result(run.read_results()[0].replace(started=resumed_time, metrics=make_metrics(2)))
    frame = nightly.open_history(tmp_path / "copy").to_dataframe()
    assert frame["run"].tolist() == ["night-1", "night-2", "night-0"]
    assert frame["output_tok_s"].iloc[-1] == 2000


@pytest.mark.parametrize(
    "damage_run",
    [
        lambda run: (run.directory / RUN_FILE).unlink(),
        lambda run: (run.directory / RUN_FILE).write_text("{"),
        lambda run: (run.get_case_directory("chat") / RESULT_FILE).write_text('{"case": "ch'),
        lambda run: shutil.rmtree(run.get_case_directory("chat")),
    ],
)
def test_a_damaged_run_is_reported_and_the_others_are_loaded(nightly, damage_run):
    damage_run(nightly.runs[1])
    history = nightly.open_history()
    assert list_run_ids(history) == ["night-0", "night-2"]
    [message] = history.read_errors
    assert "night-1" in message
    with pytest.warns(UserWarning, match="night-1"):
        assert len(load_history(nightly.output_directory)) == 2


def test_an_old_run_is_read_from_its_index_if_that_matches_its_case_directories(nightly):
    nightly.run_series(40, case=make_case("other", isl=64))
    first, second = nightly.runs[:2]
    (first.get_case_directory("chat") / RESULT_FILE).write_text("{")
    shutil.rmtree(second.get_case_directory("chat"))
    history = nightly.open_history()
    assert list_run_ids(history)[:2] == ["night-0", "night-2"]
    assert ["night-1" in message for message in history.read_errors] == [True]


def test_a_newer_format_version_requires_an_upgrade(nightly):
    nightly.runs[0].save_result(nightly.runs[0].read_results()[0].replace(format=99))
    assert "Upgrade recipebench" in nightly.open_history().read_errors[0]


def test_a_damaged_acceptance_file_is_an_error(nightly):
    (nightly.root / "accepted").mkdir()
    (nightly.root / "accepted/chat.yaml").write_text("<<<<<<< HEAD\ncase: chat\n")
    with pytest.raises(InputError, match=r"chat\.yaml.*Restore the file"):
        nightly.open_history()


def test_the_current_run_can_be_excluded_and_included(nightly):
    history = History.from_directories(
        nightly.output_directory, [], nightly.root, excluded_run_id="night-2"
    )
    assert list_run_ids(history) == ["night-0", "night-1"]
    assert list_run_ids(history.include_run(nightly.runs[2]))[-1] == "night-2"


def test_the_dataframe_has_one_row_per_result_and_nan_for_a_missing_metric(nightly):
    nightly.run_case(status="invalid", metrics={"requests_failed": 3, "unknown_metric": 7})
    frame = load_history(nightly.output_directory)
    assert frame["commit"].tolist() == ["c0", "c1", "c2", "c3"]
    assert frame["baseline"].tolist() == [True, True, True, False]
    assert frame["output_tok_s"].tolist() == pytest.approx(
        [1000, 1004, 995, float("nan")], nan_ok=True
    )
    assert frame["unknown_metric"].iloc[-1] == 7


def test_measured_memory_is_looked_up_by_setup_and_device(nightly):
    for size_gib in (10, 12):
        nightly.run_case(metrics=make_metrics(1) | {"memory_measured_gib": size_gib})
    find_memory_gib = nightly.open_history().find_measured_memory_gib
    assert find_memory_gib(make_case(isl=64).recipe, "NVIDIA H100") == 12
    assert find_memory_gib(make_case().recipe, "NVIDIA H200") is None
    assert (
        find_memory_gib(make_case(llm_api_options={"dtype": "float32"}).recipe, "NVIDIA H100")
        is None
    )


# The files under tests/stored are what users have on disk. Never rewrite them: add new ones.
@pytest.mark.parametrize(
    "directory", sorted(STORED_DIRECTORY.glob("format-*")), ids=lambda path: path.name
)
def test_results_of_every_release_load_and_keep_their_series_keys(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    history = History.from_directories(copy, [], copy)
    assert history.read_errors == ()
    assert history.to_dataframe()["verdict"].tolist() == ["regressed", "not_compared"]
    measured, skipped = history.records
    assert history.is_accepted(measured)
    assert skipped.read_result().status == "skipped"

    result = measured.read_result()
    case = Case(result.case, Recipe.model_validate(result.recipe))
    workload = compute_workload_key(case, result.device, result.shared_node)
    assert compute_series_key(case.id, result.engine, workload) == result.series

    write_index(measured.run)
    assert History.from_directories(copy, [], copy).to_dataframe().equals(history.to_dataframe())
