import json

import numpy as np
import pytest
from nightly import NightlyProject, make_metrics

from harness.results.acceptance import write_acceptance
from harness.results.accepting import build_acceptance, find_unaccepted_failures
from harness.results.attribution import describe_causes

CLIENT_NOTE = "These are the client's times, in which queue and prefill cannot be separated."
NOTHING_MOVED = "Phase: none moved beyond the noise (queue, prefill, decode)."


def make_sample(queue=400, prefill=60, decode=412, overhead=4, **metrics):
    return {
        "queue_ms_mean": queue,
        "prefill_ms_mean": prefill,
        "decode_ms_mean": decode,
        "ttft_ms_mean": overhead + queue + prefill,
        "e2e_ms_mean": overhead + queue + prefill + decode,
        "batch_size_mean": 31.2,
        "preemptions": 0,
    } | metrics


def omit_metrics(sample, *names):
    return {name: value for name, value in sample.items() if name not in names}


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        (
            {"decode": 487},
            "decode +18% (412 -> 487 ms per request). Queue and prefill did not move.",
        ),
        (
            {"decode": 487, "queue": 1600},
            "decode +18% (412 -> 487 ms per request); queue +300% (400 -> 1,600 ms per request). "
            "Prefill did not move.",
        ),
        (
            {"prefill": 120, "decode": 515},
            "prefill +100% (60 -> 120 ms per request); decode +25% (412 -> 515 ms per request). "
            "Queue did not move.",
        ),
        (
            {"queue": 1200, "prefill": 30, "decode": 487, "batch_size_mean": 16},
            "queue +200% (400 -> 1,200 ms per request); decode +18% (412 -> 487 ms per request); "
            "prefill -50% (60 -> 30 ms per request).",
        ),
        (
            {"overhead": 84},
            "time outside the scheduler +2,000% (4 -> 84 ms per request). "
            "Queue, prefill and decode did not move.",
        ),
        (
            {"overhead": 84, "decode": 824, "queue": 440},
            "decode +100% (412 -> 824 ms per request). Within the noise: queue +10%. "
            "Prefill did not move.",
        ),
        ({"decode": 430}, "none moved beyond the noise (decode +4%)."),
    ],
)
def test_the_primary_phase_is_first(changes, expected_text):
    assert (
        describe_causes([make_sample()], [make_sample(**changes)])[0] == f"Phase: {expected_text}"
    )


@pytest.mark.parametrize("queue_ms", [0, 0.03])
def test_an_empty_queue_moves_only_by_a_fraction_of_ttft(queue_ms):
    before = [make_sample(queue_ms)] * 5
    assert describe_causes(before, [make_sample(0.9)] * 3)[0] == NOTHING_MOVED
    assert f"queue ({queue_ms} -> 50 ms" in describe_causes(before, [make_sample(50)] * 3)[0]


def test_the_spread_between_starts_decides_and_one_outlier_does_not():
    def describe_decode(*before_ms):
        before = [make_sample(decode=ms) for ms in before_ms]
        return describe_causes(before, [make_sample(decode=440)] * 3)[0]

    assert describe_decode(400, 401, 399, 400, 1500).startswith("Phase: decode +10% (400 -> 440")
    assert describe_decode(300, 350, 400, 450, 500).endswith("the noise (decode +10%).")


def test_drift_between_pairs_is_not_noise():
    before, after = ([make_sample(decode=k * ms) for ms in (340, 400, 460)] for k in (1, 1.1))
    assert describe_causes(before, after, is_paired=True)[0].startswith("Phase: decode +10%")
    assert describe_causes(before, after)[0].startswith("Phase: none moved")


@pytest.mark.parametrize(("before_count", "after_count"), [(5, 3), (4, 4), (100, 1)])
def test_noise_rarely_moves_a_phase_and_a_slowdown_does(before_count, after_count):
    rng = np.random.default_rng(0)

    def draw_samples(count, decode_ms):
        times_ms = rng.lognormal(0, (0.05, 0.05, 0.015), (count, 3)) * (400, 60, decode_ms)
        return [make_sample(*row) for row in times_ms]

    false_count = detected_count = 0
    for _ in range(50):
        before = draw_samples(before_count, 400)
        false_count += (
            "none moved" not in describe_causes(before, draw_samples(after_count, 400))[0]
        )
        detected_count += "e: decode" in describe_causes(before, draw_samples(after_count, 440))[0]
    assert false_count <= 5
    assert detected_count >= 45


@pytest.mark.parametrize(
    ("before", "expected_text"),
    [
        (
            omit_metrics(make_sample(), "queue_ms_mean", "prefill_ms_mean", "decode_ms_mean"),
            "decode +18% (412 -> 487 ms per request). Queue plus prefill did not move. "
            + CLIENT_NOTE,
        ),
        (
            omit_metrics(make_sample(), "decode_ms_mean"),
            "decode +18% (412 -> 487 ms per request). Queue and prefill did not move.",
        ),
        (
            {"ttft_ms_p50": 200, "tpot_ms_p50": 5},
            "queue plus prefill +100% (200 -> 400 ms per request). Decode did not move. "
            + CLIENT_NOTE,
        ),
        ({"tpot_ms_p50": 4}, "decode +25% (4 -> 5 ms per token)."),
        ({"output_tok_s": 9}, "unknown, because no phase time, TTFT or TPOT can be compared."),
    ],
)
def test_client_times_replace_missing_engine_times(before, expected_text):
    after = make_sample(decode=487, ttft_ms_p50=400, tpot_ms_p50=5)
    assert describe_causes([before], [after])[0] == f"Phase: {expected_text}"


@pytest.mark.parametrize(
    ("before", "after", "expected_text"),
    [
        (
            make_sample(),
            make_sample(preemptions=14, batch_size_mean=24.8),
            "preemptions 0 -> 14; batch size 31.2 -> 24.8",
        ),
        (
            {"kv_cache_usage_mean": 0.5, "graph_hit_rate": 1, "gpu_sm_clock_mhz": 1980},
            {"kv_cache_usage_mean": 0.97, "graph_hit_rate": 0.6, "gpu_sm_clock_mhz": 1755},
            "KV cache use 50% -> 97%; graph hits 100% -> 60%; SM clock 1,980 -> 1,755 MHz",
        ),
        (
            {"running_requests_max": 8},
            make_sample(running_requests_max=4),
            "peak running requests 8 -> 4",
        ),
        (make_sample(), make_sample(batch_size_mean=31), "none moved (preemptions, batch size)"),
        ({}, make_sample(), "not recorded for the baseline"),
        (make_sample(), {}, "not reported by the engine"),
    ],
)
def test_engine_metrics_that_moved_are_listed(before, after, expected_text):
    assert describe_causes([before], [after])[1] == f"Engine metrics: {expected_text}."


def test_the_gate_and_compare_report_the_causes_of_a_regression(cli, tmp_path):
    nightly = NightlyProject(tmp_path)
    nightly.run_series(5, metrics=make_metrics(1) | make_sample(gpu_sm_clock_mhz=1980))
    slow = make_metrics(0.8) | make_sample(decode=515, preemptions=14, gpu_sm_clock_mhz=1400)
    # The second night's baseline must exclude the first slow night.
    *_, result = nightly.run_series(2, 0.8, metrics=slow, rounds=(make_metrics(0.8), slow, slow))
    phase_line = "Phase: decode +25% (412 -> 515 ms per request). Queue and prefill did not move."
    assert f"\n{phase_line}\nEngine metrics: preemptions 0 -> 14.\n" in result.reason
    assert "Changed since: gpu_sm_clock_mhz: 1980 -> 1400." in result.reason

    metrics_line = "Engine metrics: preemptions 0 -> 14; SM clock 1,980 -> 1,400 MHz."
    assert f"chat: {phase_line}\nchat: {metrics_line}\n" in cli("compare", "night-0", "night-5").out
    for second, expected_causes in (("night-5", [phase_line, metrics_line]), ("night-1", [])):
        [comparison] = json.loads(cli("compare", "night-0", second, "--json").out)
        assert comparison["causes"] == expected_causes


def test_runs_before_an_accepted_level_are_not_the_baseline_of_a_phase(tmp_path):
    nightly = NightlyProject(tmp_path)
    nightly.run_series(5)
    nightly.run_case(0.8, metrics=make_metrics(0.8))
    [record] = find_unaccepted_failures(nightly.open_history())
    write_acceptance(nightly.root, build_acceptance(record, "Intended."))
    result = nightly.run_case(0.4, metrics=make_metrics(0.4))
    assert "decode +100% (5 -> 10 ms per token)" in result.reason
