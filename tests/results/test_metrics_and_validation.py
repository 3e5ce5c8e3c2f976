import re
import tracemalloc
from array import array
from pathlib import Path

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from wire import evaluate_records, make_recipe

from harness.load.records import HEARTBEAT_INTERVAL_S, RequestRecord, RoundRecorder
from harness.measurement.aggregation import summarize_round, summarize_rounds
from harness.measurement.validation import describe_slo_violation, find_validation_errors
from harness.results.metrics import METRICS


def build_round(
    batch_count=4,
    concurrency=2,
    ttft_s=0.1,
    gap_s=0.01,
    osl=11,
    stalls=(),
    cpu_fraction=0.1,
    **fields,
):
    """Build a closed-loop round in lockstep. `stalls` are (start_s, duration_s) without reads."""

    def apply_stalls(times_s):
        for start_s, duration_s in stalls:
            times_s[(times_s > start_s) & (times_s < start_s + duration_s)] = start_s + duration_s
        return times_s

    recorder, sent_s = RoundRecorder(), 0.0
    for _ in range(batch_count):
        chunk_s = apply_stalls(sent_s + ttft_s + gap_s * np.arange(osl))
        first_s, last_s = chunk_s[0], chunk_s[-1]
        for _ in range(concurrency):
            request = recorder.request_count, 100, osl, 0, np.nan, sent_s, sent_s, last_s, False
            record = RequestRecord(*request, True, first_s, first_s, last_s, osl, 100, osl)
            recorder.record_success(record._replace(**fields), array("d", chunk_s), bytearray())
        sent_s = last_s
    recorder.heartbeat_times_s.extend(
        np.unique(apply_stalls(np.arange(0, sent_s + HEARTBEAT_INTERVAL_S, HEARTBEAT_INTERVAL_S)))
    )
    return recorder.build_records(0, cpu_fraction * sent_s, None, None)


def test_metrics_of_four_batches_match_hand_computed_values():
    expected = {
        "requests_ok": 8,
        "duration_s": 0.8,
        "request_s": 10,
        "output_tok_s": 110,
        "total_tok_s": 1110,
        "steady_tok_s": 110,
        "gpu_tok_s": 55,
        "user_tok_s": 100,
        "ttft_ms_p50": 100,
        "tpot_ms_p99": 10,
        "chunk_gap_ms_p99": 10,
        "e2e_ms_mean": 200,
        "concurrency_mean": 2,
        "concurrency_max": 2,
        "isl_mean": 100,
        "osl_max": 11,
        "client_cpu_share": 0.1,
    }
    metrics = summarize_round(build_round(), make_recipe(), num_gpus=2)
    assert {name: metrics[name] for name in expected} == approx(expected, rel=0.01)


def test_steady_state_excludes_ramp_up_and_drain():
    records = build_round(batch_count=5, concurrency=1)
    records.rows["ended_s"][-1] += 1
    metrics, _ = evaluate_records(records)
    assert (metrics["output_tok_s"], metrics["steady_tok_s"]) == approx((27.5, 55))
    assert "steady_tok_s" not in evaluate_records(build_round(batch_count=2))[0]


def test_chunk_gaps_are_correct_across_block_boundaries():
    gaps_ms = build_round(batch_count=3, osl=30_000).compute_chunk_gaps_ms()
    assert (len(gaps_ms), gaps_ms.min(), gaps_ms.max()) == (6 * 29_999, approx(10), approx(10))


def test_peak_memory_grows_by_under_32_bytes_per_token():
    def measure_peak_bytes(batch_count):
        tracemalloc.start()
        try:
            assert evaluate_records(build_round(batch_count, concurrency=128, osl=256))[1] == []
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(40) - measure_peak_bytes(4) < 32 * 36 * 128 * 256


def test_repeats_are_pooled_and_get_students_interval():
    metrics = summarize_rounds(
        [build_round(ttft_s=ttft_s) for ttft_s in (0.09, 0.1, 0.11)], make_recipe(), None
    )
    assert (metrics["requests_ok"], metrics["ttft_ms_mean"]) == (24, approx(100))
    assert metrics["ttft_ms_mean_ci95"] == approx(4.3027 * 10 / 3**0.5, rel=1e-4)
    assert set(metrics) <= set(METRICS)
    assert not [name for name in evaluate_records(build_round())[0] if name.endswith("ci95")]


def test_goodput_counts_requests_within_every_limit_and_a_violation_is_reported():
    slo_recipe = make_recipe(slo={"ttft_ms": 150, "tpot_ms": 15})
    rounds = [build_round(), build_round(), build_round(ttft_s=0.2), build_round(gap_s=0.02)]
    metrics = summarize_rounds(rounds, slo_recipe, None)
    assert (metrics["slo_attainment"], metrics["goodput_request_s"]) == approx((0.5, 16 / 4))
    assert describe_slo_violation(metrics, slo_recipe) == (
        "50% of the requests met the SLO (ttft_ms 150, tpot_ms 15), and 99% must."
    )
    assert (
        describe_slo_violation(metrics, make_recipe(slo={"ttft_ms": 150, "attainment": 0.5}))
        is None
    )


def test_a_single_token_meets_any_limit_on_tpot():
    assert evaluate_records(build_round(osl=1), slo={"tpot_ms": 1})[0]["slo_attainment"] == 1


def test_a_round_without_requests_is_invalid():
    assert evaluate_records(build_round(batch_count=0)) == (
        {"requests_ok": 0, "requests_failed": 0},
        ["No request was sent."],
    )


@pytest.mark.parametrize(
    ("input_tokens", "added_tokens", "options", "is_valid"),
    [
        (101, 1, {}, True),
        (101, 0, {}, False),
        (99, 0, {}, False),
        (128, 30, {"endpoint": "chat"}, True),
        (127, 30, {"endpoint": "chat"}, False),
    ],
)
def test_input_tokens_may_differ_only_by_what_the_server_adds(
    input_tokens, added_tokens, options, is_valid
):
    assert (
        evaluate_records(build_round(input_tokens=input_tokens), added_tokens, **options)[1] == []
    ) == is_valid


@pytest.mark.parametrize(
    ("cached_tokens", "shared_tokens", "added_tokens", "is_valid"),
    [(2, 0, 0, True), (16, 0, 0, False), (64, 64, 0, True), (80, 64, 0, False), (16, 0, 20, True)],
)
@pytest.mark.parametrize("source", ["usage", "prometheus"])
def test_only_an_unplanned_cache_hit_is_a_validation_error(
    source, cached_tokens, shared_tokens, added_tokens, is_valid
):
    usage = {"cached_tokens": cached_tokens} if source == "usage" else {}
    records = build_round(shared_tokens=shared_tokens, input_tokens=100 + added_tokens, **usage)
    metrics = {"cache_hit_rate": cached_tokens / (100 + added_tokens)} | evaluate_records(records)[
        0
    ]
    assert (
        find_validation_errors([records], metrics, make_recipe(), added_tokens) == []
    ) == is_valid


def test_a_shape_miss_is_a_validation_error():
    records = build_round()
    (error,) = find_validation_errors(
        [records], evaluate_records(records)[0] | {"shape_misses": 2}, make_recipe(), 0
    )
    assert "2 steps ran outside" in error


def make_periodic_stalls(interval_s, duration_s):
    return [(start_s, duration_s) for start_s in np.arange(0.003, 10, interval_s)]


@pytest.mark.parametrize(
    "round_options",
    [
        pytest.param({"cpu_fraction": 0.98}, id="busy but on time"),
        pytest.param(
            {"gap_s": 0.02, "stalls": make_periodic_stalls(0.037, 0.015)}, id="shared cores"
        ),
        pytest.param(
            {"ttft_s": 0.005, "stalls": make_periodic_stalls(0.013, 0.008)}, id="tiny model"
        ),
        pytest.param({"ttft_s": 2, "stalls": [(0.5, 0.5)]}, id="stall while no data arrives"),
        pytest.param({"osl": 500, "stalls": [(1, 0.2)]}, id="one stall in long streams"),
    ],
)
def test_lag_that_does_not_distort_metrics_is_valid(round_options):
    assert evaluate_records(build_round(**round_options))[1] == []


@pytest.mark.parametrize(
    ("round_options", "expected_title"),
    [
        ({"stalls": [(0.29, 0.2)]}, "TTFT mean"),
        ({"batch_count": 40, "stalls": [(0.29, 0.2)]}, "TTFT p99"),
        ({"batch_count": 1, "ttft_s": 5, "stalls": [(4.99, 0.08)]}, "from first to last token"),
        ({"ttft_s": 1, "osl": 200, "stalls": make_periodic_stalls(0.47, 0.15)}, "Chunk gap p99"),
        (
            {"ttft_s": 0.05, "cpu_fraction": 0.99, "stalls": make_periodic_stalls(0.0201, 0.02)},
            "TTFT mean",
        ),
    ],
)
def test_lag_that_distorts_a_metric_is_a_validation_error(round_options, expected_title):
    (error,) = evaluate_records(build_round(**round_options))[1]
    assert error.startswith("The client was the limit")
    assert expected_title in error


def test_the_documentation_defines_every_metric():
    documentation = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    families = {re.sub(r"_(mean|p\d+|min|max)$", "_*", name) for name in METRICS}
    assert not [
        name for name in families if f"`{name}`" not in documentation and "ci95" not in name
    ]
