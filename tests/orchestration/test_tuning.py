import random
import signal

import pytest
import yaml
from projects import RECIPEBENCH_PATH, wait_for_exit, wait_until

from harness.orchestration.load_search import find_max_passing_load
from harness.results.history import load_history
from harness.results.store import Run


def run_search(is_passing, initial_load, is_integer, max_load=65536, is_confirmed=None):
    """Return the result and every load that the search measured."""
    loads = []

    def record_calls(predicate):
        return lambda load: loads.append(load) or predicate(load)

    predicates = record_calls(is_passing), record_calls(is_confirmed or is_passing)
    return find_max_passing_load(*predicates, initial_load, max_load, is_integer), loads


@pytest.mark.parametrize("initial_load", [1, 8, 100])
def test_every_capacity_is_found_within_5_percent_in_ten_measurements(initial_load):
    for capacity in range(1, 500 * initial_load, initial_load):
        best_load, loads = run_search(
            lambda load, limit=capacity: load <= limit, initial_load, is_integer=True
        )
        assert 0.95 * capacity <= best_load <= capacity
        assert len(loads) <= 10, (capacity, loads)


def test_every_rate_is_found_within_5_percent_in_ten_measurements():
    generator = random.Random(0)
    for _ in range(500):
        capacity = 10 * 500 ** generator.uniform(-1, 1)
        best_load, loads = run_search(
            lambda load, limit=capacity: load <= limit, 10, is_integer=False
        )
        assert 0.95 * capacity <= best_load <= capacity
        assert len(loads) <= 10, (capacity, loads)


def test_a_search_ends_at_the_maximum_and_minimum_loads():
    assert run_search(lambda load: True, 8, is_integer=True, max_load=20) == (20, [8, 20, 20])
    assert run_search(lambda load: False, 8, is_integer=True) == (None, [8, 2, 1])


def test_an_unconfirmed_load_is_replaced_by_a_lower_one():
    best_load, _ = run_search(
        lambda load: load <= 100, 8, is_integer=True, is_confirmed=lambda load: load <= 90
    )
    assert 85 <= best_load <= 90


def write_queueing_recipe(project, slots):
    """A request in excess of `slots` is queued for the duration of another: 185 ms."""
    env = {"SCRIPTED_SLOTS": str(slots), "SCRIPTED_TPOT_MS": "60"}
    project.write_recipe(
        "r", env=env | {"HF_TOKEN": "hf_secret"}, benchmark={"slo": {"ttft_ms": 140}}
    )


@pytest.mark.timing
def test_an_interrupted_tuning_resumes_and_writes_a_recipe_that_passes(project):
    write_queueing_recipe(project, slots=5)
    process = project.start_process(RECIPEBENCH_PATH, "tune", "--recipe", "r")
    wait_until(lambda: len(list(project.directory.glob("reports/2*/cases/*/result.json"))) >= 2)
    process.send_signal(signal.SIGTERM)
    wait_for_exit(process)
    stored_contents = {
        path: path.read_bytes() for path in project.directory.glob("reports/2*/*/*/result.json")
    }

    process = project.run_recipebench_in_process(
        "tune", "--recipe", "r", "--resume", "latest", "--write", "best.yaml"
    )
    assert process.returncode == 0, process.out
    assert all(path.read_bytes() == data for path, data in stored_contents.items())
    assert len(project.read_events("start")) == 2
    text = (project.directory / "best.yaml").read_text()
    best_recipe = yaml.safe_load(text)
    assert best_recipe["scenario"]["target_concurrency"] == 5
    assert best_recipe["evidence"]["limited_by"].startswith("concurrency 6: ")
    assert "hf_secret" not in text
    assert best_recipe["env"] == {"SCRIPTED_SLOTS": "5", "SCRIPTED_TPOT_MS": "60"}
    note = "Omitted because they may be secret: env.SCRIPTED_NOTES, env.HF_TOKEN."
    assert text.startswith(f"# {note}")
    assert note in process.out
    assert "concurrency" not in best_recipe["benchmark"]
    assert best_recipe["scenario"]["model"] == "./model"
    assert not load_history(project.directory / "reports").baseline.any()
    assert "ttft_ms at the SLO" in (project.directory / "reports/latest/tune.html").read_text()
    assert project.run_recipebench_in_process("throughput", "--recipe", "best.yaml").returncode == 0


@pytest.mark.timing
def test_each_variant_of_a_list_is_tuned_and_the_best_is_written(project):
    write_queueing_recipe(project, slots=1)
    variants = [{"recipe": "r", "matrix": {"env.SCRIPTED_SLOTS": ["1", "2"]}}]
    project.write_file(
        "list.yml", [*variants, {"recipe": "r", "overrides": {"gpu": "no-such-gpu"}}]
    )
    process = project.run_recipebench_in_process(
        "tune", "--test-list", "list.yml", "--max", "2.5", "--write", "b.yaml"
    )
    assert process.returncode == 0, process.out
    assert "r[gpu:no-such-gpu]: no load met the SLO" in process.out
    assert (
        yaml.safe_load((project.directory / "b.yaml").read_text())["env"]["SCRIPTED_SLOTS"] == "2"
    )
    assert len(list(project.directory.glob("reports/latest/tuned/*.yaml"))) == 2


def test_a_recipe_without_an_slo_is_rejected(cli):
    process = cli("tune", "--recipe", "smollm2-cpu")
    assert (process.code, "benchmark.slo is required" in process.err) == (2, True)


def test_a_misspelled_gate_metric_is_rejected_before_any_measurement(cli, tmp_path):
    process = cli(
        "tune", "--recipe=smollm2-cpu", "--set=slo.tpot_ms=9", "--set=gate.metrics=[tpot]"
    )
    assert "gate.metrics" in process.err
    assert (process.code, (tmp_path / "reports").exists()) == (2, False)


def test_a_file_that_cannot_be_written_is_rejected_before_any_measurement(cli, tmp_path):
    (tmp_path / "file").touch()
    process = cli("tune", "--recipe=smollm2-cpu", "--set=slo.tpot_ms=9", "--write=file/best.yaml")
    assert (process.code, "'file'" in process.err, (tmp_path / "reports").exists()) == (
        2,
        True,
        False,
    )


def test_a_trial_is_an_experiment_without_a_note_about_engine_flags(project):
    project.write_recipe("r", benchmark={"slo": {"ttft_ms": 60_000}})
    assert project.run_recipebench_in_process("tune", "--recipe=r", "--max=1").returncode == 0
    for result in Run(project.directory / "reports/latest").read_results():
        assert result.experiment
        assert not [note for note in result.notes if note.startswith("Not compared")]
