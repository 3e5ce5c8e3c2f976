from array import array

import numpy as np
import pytest

from harness.load.records import RequestRecord, RoundRecorder
from harness.measurement.occupancy import describe_low_occupancy


def build_round(start_s, generating_spans):
    """All requests are sent at the start, and each generates during its (first, last) span."""
    recorder = RoundRecorder()
    for first_s, last_s in start_s + np.array(generating_spans, float):
        request = recorder.request_count, 100, 2, 0, np.nan, start_s, start_s, last_s, False
        row = RequestRecord(*request, True, first_s, first_s, last_s, 2, 100, 2)
        recorder.record_success(row, array("d", [first_s, last_s]), bytearray())
    return recorder.build_records(start_s, 0, None, None)


SERIAL = [(index + 0.1, index + 1) for index in range(8)]
BATCHED = [(0.4 + 0.1 * index, 3 + 0.1 * index) for index in range(8)]


def test_one_serial_round_among_batched_rounds_is_reported():
    rounds = [build_round(100, BATCHED), build_round(110, SERIAL), build_round(120, BATCHED)]
    (note,) = describe_low_occupancy(rounds, {102: 8, 110.5: 1, 112.5: 1, 122: 8})
    assert "at most 1 running of 8 concurrent requests" in note


@pytest.mark.parametrize(
    ("running_by_time", "expected_note_count"),
    [
        pytest.param({}, 0, id="no gauge"),
        pytest.param({100.55: 2}, 0, id="sampled while the batch fills"),
        pytest.param({103.55: 1}, 0, id="sampled while the batch drains"),
        pytest.param({99: 1, 105: 1}, 0, id="sampled outside the round"),
        pytest.param({102: 0}, 0, id="gauge stays at zero"),
        pytest.param({101.5: 2, 102: 5}, 0, id="more than half"),
        pytest.param({101.5: 2, 102: 4}, 1, id="half"),
    ],
)
def test_only_samples_of_a_full_batch_count(running_by_time, expected_note_count):
    notes = describe_low_occupancy([build_round(100, BATCHED)], running_by_time)
    assert len(notes) == expected_note_count


@pytest.mark.parametrize("slot_count", [1, 8])
def test_a_run_reports_an_engine_that_serves_one_request_at_a_time(project, slot_count):
    project.write_recipe(
        "chat",
        scenario={"target_concurrency": 8, "target_osl": 10 * slot_count},
        benchmark={"num_requests": 8 if slot_count == 8 else 40, "warmup": 0},
        env={"SCRIPTED_SLOTS": slot_count},
    )
    output = project.run_recipebench_in_process("throughput", "--recipe", "chat").out
    assert float(project.read_summary_rows()["chat"]["running_requests_max"]) == slot_count
    assert ("at most 1 running of 8 concurrent requests" in output) == (slot_count == 1)
