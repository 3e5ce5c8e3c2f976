import json

import numpy as np
import pytest
from stored_runs import write_requests, write_telemetry

from harness.reporting.timelines import build_timelines


def test_downsampling_bounds_the_size_and_keeps_a_single_failure(tmp_path):
    request_count = 200_000
    rng, ok = np.random.default_rng(0), np.arange(request_count) != 77_777
    write_requests(
        tmp_path, np.arange(request_count) / 100, rng.lognormal(-2, 1, request_count), 2.0, ok
    )
    write_telemetry(tmp_path, [f"GPU-{n}" for n in range(8)], record_count=8000)
    timelines = build_timelines(tmp_path, {})
    assert len(json.dumps(timelines)) < 80_000
    sample = timelines["requests"]["sample"]
    assert sample["number"][sample["ok"].index(False)] == 77_778
    assert (sample["number"][0], sample["number"][-1]) == (1, request_count)
    assert sum(timelines["requests"]["histograms"]["ttft_ms"]["counts"]) == request_count - 1


def test_requests_in_flight_follow_littles_law(tmp_path):
    write_requests(tmp_path, np.arange(1000) / 10, ttft_s=0.5, decode_s=2.0)
    in_flight = build_timelines(tmp_path, {})["requests"]["in_flight"]
    assert in_flight["waiting"][10:-10] == pytest.approx([5] * 100)
    assert in_flight["decoding"][10:-10] == pytest.approx([20] * 100)


def test_rounds_are_concatenated_in_time(tmp_path):
    write_requests(tmp_path, np.array([0.0, 1, 0, 1]), 0.5, 1.5, round_index=[0, 0, 1, 1])
    assert build_timelines(tmp_path, {})["requests"]["sample"]["sent_s"] == [0, 1, 3, 4]


def test_failed_requests_have_no_latency_distribution(tmp_path):
    write_requests(tmp_path, np.array([0.0, 1]), 0.5, 1.5, ok=False)
    requests = build_timelines(tmp_path, {})["requests"]
    assert requests["histograms"] == {}
    assert max(requests["in_flight"]["decoding"]) == 0


def test_a_telemetry_column_without_values_has_no_chart(tmp_path):
    write_telemetry(
        tmp_path, ("a", "b"), record_count=2, power_w=np.nan, throttle=["", "power"] * 2
    )
    gpus = build_timelines(tmp_path, {})["gpus"]
    assert "power_w" not in gpus
    assert {line["device"]: line["values"] for line in gpus["throttle"]} == {
        "a": [0, 0],
        "b": [1, 1],
    }
    write_telemetry(tmp_path, throttle=None)
    assert "throttle" not in build_timelines(tmp_path, {})["gpus"]


def test_a_corrupt_file_is_reported_and_other_charts_remain(tmp_path):
    (tmp_path / "requests.parquet").write_bytes(b"PAR1 cut short")
    write_telemetry(tmp_path)
    timelines = build_timelines(tmp_path, {})
    assert timelines["read_errors"][0].startswith("requests.parquet cannot be read")
    assert timelines["requests"] is None
    assert "power_w" in timelines["gpus"]
