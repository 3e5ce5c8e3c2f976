from itertools import chain
from pathlib import Path

import pytest
from projects import wait_until
from wire import encode_response, run_mock_server

from harness.engines.endpoint import Endpoint
from harness.measurement import prometheus
from harness.measurement.prometheus import PrometheusMonitor

WIRE_DIRECTORY = Path(__file__).parents[1] / "load/wire"


def observe_responses(*responses):
    """Return the metrics of one round. The last of `responses` is the scrape after the round."""
    pending = list(responses)
    with run_mock_server(metrics=lambda: pending.pop(0) if pending[1:] else pending[0]) as server:
        monitor = PrometheusMonitor(Endpoint(server.url, "m"))
        with monitor.observe_round():
            wait_until(lambda: len(pending) == 1)
    return {} if monitor.find_inconsistency({}) else monitor.compute_metrics()


def observe_counter_rounds(*rounds):
    """Each round is a pair of (preemptions, cache hits, cache queries), before and after it."""
    names = "num_preemptions", "prefix_cache_hits", "prefix_cache_queries"
    responses = [
        encode_metrics(
            **{f"vllm__{name}_total": count for name, count in zip(names, counts, strict=True)}
        )
        for counts in chain(*rounds)
    ]
    with run_mock_server(metrics=lambda: responses.pop(0)) as server:
        monitor = PrometheusMonitor(Endpoint(server.url, "m"))
        for _ in rounds:
            with monitor.observe_round():
                pass
    return {} if monitor.find_inconsistency({}) else monitor.compute_metrics()


def encode_metrics(**values):
    lines = (f'{name.replace("__", ":")}{{a="x y"}} {value}\n' for name, value in values.items())
    return encode_response(200, "".join(lines).encode())


def test_counter_metrics_are_the_increase_during_the_round():
    before = (WIRE_DIRECTORY / "vllm/metrics.http").read_bytes()
    after = encode_metrics(
        vllm__prefix_cache_queries_total=2156,
        vllm__prefix_cache_hits_total=250,
        vllm__num_preemptions_total=3,
    )
    assert observe_responses(before, after) == {"cache_hit_rate": 0.25, "preemptions": 3}


def test_counters_accumulate_over_rounds_and_exclude_the_time_between_them():
    rounds = [(1, 0, 0), (3, 10, 100)], [(50, 500, 600), (53, 590, 900)]
    assert observe_counter_rounds(*rounds) == {"preemptions": 5, "cache_hit_rate": 0.25}


def test_counter_that_decreases_in_any_round_discards_all_metrics():
    rounds = [(9, 0, 0), (8, 10, 100)], [(8, 10, 100), (20, 20, 200)]
    assert observe_counter_rounds(*rounds) == {}


def test_embedded_engine_reports_graph_hits_and_padding():
    names = "decode_steps", "decode_steps_planned", "tokens_computed", "tokens_padding"
    responses = [
        encode_metrics(
            **{f"recipebench__{name}_total": n for name, n in zip(names, counts, strict=True)}
        )
        for counts in [(10, 0, 100, 50), (20, 9, 300, 70)]
    ]
    assert observe_responses(*responses) == {"graph_hit_rate": 0.9, "padding_share": 0.1}


def test_queue_length_is_sampled_during_the_round(monkeypatch):
    monkeypatch.setattr(prometheus, "_FIRST_SCRAPE_DELAY_S", 0.01)
    idle = (WIRE_DIRECTORY / "llama.cpp/metrics.http").read_bytes()
    metrics = observe_responses(idle, encode_metrics(llamacpp__requests_deferred=6), idle)
    assert metrics == {"queue_length_mean": 6, "queue_length_max": 6}


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_the_running_gauge_is_found_in_recorded_metrics(monkeypatch, engine):
    monkeypatch.setattr(prometheus, "_FIRST_SCRAPE_DELAY_S", 0.01)
    recorded = (WIRE_DIRECTORY / engine / "metrics.http").read_bytes()
    assert observe_responses(recorded, recorded, recorded)["running_requests_max"] == 0


@pytest.mark.parametrize(
    "after",
    [
        encode_response(500, b""),
        b"no HTTP at all\r\n\r\n",
        encode_response(200, b'vllm:num_preemptions_total{a=" many\n'),
        encode_metrics(vllm__num_preemptions_total="NaN"),
        encode_metrics(vllm__num_preemptions_total=1),
    ],
)
def test_missing_malformed_or_reset_counters_have_no_metric(after):
    assert observe_responses(encode_metrics(vllm__num_preemptions_total=5), after) == {}


def encode_lines(*lines):
    return encode_response(200, "".join(f"{line}\n" for line in lines).encode())


@pytest.mark.parametrize("prefix", ["vllm:", "trtllm_", "recipebench:"])
def test_a_phase_time_is_the_mean_over_the_requests_of_the_round(prefix):
    def encode_phases(count, **sums_s):
        return encode_lines(
            *(
                f'{prefix}request_{phase}_time_seconds_{suffix}{{engine="{index}"}} {value}'
                for phase, sum_s in sums_s.items()
                for suffix, value in (("sum", sum_s), ("count", count))
                for index in range(2)
            )
        )

    before = encode_phases(2, queue=9, prefill=9, decode=9)
    after = encode_phases(6, queue=9, prefill=10, decode=17)
    expected_metrics = {"queue_ms_mean": 0, "prefill_ms_mean": 250, "decode_ms_mean": 2000}
    assert observe_responses(before, after) == expected_metrics


def test_recorded_vllm_metrics_have_the_phases_and_the_batch_size():
    idle = encode_metrics(vllm__num_preemptions_total=0)
    metrics = observe_responses(idle, (WIRE_DIRECTORY / "vllm/metrics.http").read_bytes())
    assert metrics["batch_size_mean"] == 1
    assert 0 < metrics["queue_ms_mean"] < 1 < metrics["prefill_ms_mean"]
    assert metrics["decode_ms_mean"] > 1


def test_sglang_stages_and_graph_modes_are_selected_by_label():
    before = encode_lines('sglang:cuda_graph_passes_total{mode="decode_cuda_graph"} 10')
    lines = (
        'sglang:cuda_graph_passes_total{mode="decode_cuda_graph"} 40',
        'sglang:cuda_graph_passes_total{mode="prefill_none"} 70',
        'sglang:per_stage_req_latency_seconds_sum{stage="prefill_forward"} 2',
        'sglang:per_stage_req_latency_seconds_count{stage="prefill_forward"} 4',
        'sglang:per_stage_req_latency_seconds_sum{stage="request_process"} 1',
        'sglang:per_stage_req_latency_seconds_count{stage="request_process"} 4',
        "sglang:queue_time_seconds_sum 1",
        "sglang:queue_time_seconds_count 4",
    )
    assert observe_responses(before, encode_lines(*lines)) == {
        "queue_ms_mean": 250,
        "prefill_ms_mean": 500,
        "graph_hit_rate": 1,
        "preemptions": 0,
    }
    after = encode_lines(*lines, 'sglang:cuda_graph_passes_total{mode="decode_none"} 10')
    assert observe_responses(before, after)["graph_hit_rate"] == 0.75


def test_llamacpp_batch_size_excludes_the_steps_before_the_round():
    before = encode_metrics(llamacpp__n_decode_total=100, llamacpp__n_busy_slots_per_decode=4)
    after = encode_metrics(llamacpp__n_decode_total=200, llamacpp__n_busy_slots_per_decode=3)
    assert observe_responses(before, after) == {"batch_size_mean": 2}


@pytest.mark.parametrize(
    ("min_poll_count", "expected_means"),
    [(1, {"kv_cache_usage_mean": 0.5, "batch_size_mean": 6}), (2, {})],
)
def test_gauges_are_combined_over_ranks_and_a_mean_needs_enough_polls(
    monkeypatch, min_poll_count, expected_means
):
    monkeypatch.setattr(prometheus, "_FIRST_SCRAPE_DELAY_S", 0.01)
    monkeypatch.setattr(prometheus, "_MIN_POLL_COUNT", min_poll_count)
    response = encode_lines(
        'sglang:token_usage{dp_rank="0"} 0.25',
        'sglang:token_usage{dp_rank="1"} 0.75',
        'sglang:num_running_reqs{dp_rank="0",priority=""} 2',
        'sglang:num_running_reqs{dp_rank="0",priority="7"} 2',
        'sglang:num_running_reqs{dp_rank="1",priority=""} 4',
    )
    assert observe_responses(response, response, response) == expected_means | {
        "kv_cache_usage_max": 0.5,
        "running_requests_mean": 6,
        "running_requests_max": 6,
    }
