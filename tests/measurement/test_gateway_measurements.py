"""Buffered and held-back streams on a fake clock, and the counters of several replicas."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from wire import (
    DONE_EVENT,
    LAST_CHUNK,
    STREAM_HEADERS,
    encode_delta,
    encode_event,
    encode_stream_end,
    encode_token,
    evaluate_records,
    replay_response,
)

from harness.engines.endpoint import ApiDialect
from harness.measurement.buffering import describe_buffering
from harness.measurement.observers import PrometheusObserver


def replay_bursts(*bursts, tokens_per_event=1):
    """Each burst is (milliseconds, event count)."""
    token_count = tokens_per_event * sum(count for _, count in bursts)
    timeline = [(ms, encode_token() * count) for ms, count in bursts]
    end = bursts[-1][0], encode_stream_end(token_count)
    return replay_response([(0, STREAM_HEADERS), *timeline, end], token_count)


def detect_buffering(*rounds):
    return describe_buffering(rounds, replay_bursts((20, 1)))


@pytest.mark.parametrize(
    ("bursts", "tokens_per_event"),
    [([(320, 16)], 1), ([(340, 17), (680, 17), (700, 1)], 1), ([(1280, 1)], 64)],
    ids=["whole", "blocks", "one event"],
)
def test_buffered_stream_is_detected(bursts, tokens_per_event):
    (error,) = detect_buffering(replay_bursts(*bursts, tokens_per_event=tokens_per_event))
    assert "buffered" in error


@pytest.mark.parametrize(
    ("bursts", "tokens_per_event"),
    [
        pytest.param([(21, 64)], 1, id="no decode time"),
        pytest.param([(900 + index / 2, 1) for index in range(64)], 1, id="long prefill"),
        pytest.param([(90, 1), (110, 16), (130, 16)], 1, id="speculative"),
        pytest.param([(90 + 20 * index, 5) for index in range(8)], 1, id="speculative first step"),
        pytest.param([(200 * index, 1) for index in range(1, 11)], 10, id="stream interval"),
        pytest.param([(90, 3)], 1, id="short output"),
    ],
)
def test_unbuffered_stream_is_not_reported(bursts, tokens_per_event):
    assert detect_buffering(replay_bursts(*bursts, tokens_per_event=tokens_per_event)) == []


def test_queue_of_a_fast_engine_is_not_buffering():
    assert detect_buffering(*(replay_bursts((ms, 16)) for ms in (20, 40, 60, 80))) == []


def test_chunks_coalesced_by_a_client_stall_are_not_buffering():
    records = replace(replay_bursts((320, 16)), heartbeat_times_s=np.array([0, 0.005, 0.4]))
    assert detect_buffering(records) == []


def encode_step(completion_tokens=None, **delta):
    usage = None if completion_tokens is None else {"completion_tokens": completion_tokens}
    return encode_event(choices=[{"delta": delta}], usage=usage)


def measure_events(events, token_count):
    """Return TTFT and TPOT of `events`, which arrive every 100 ms from time 0."""
    timeline = [(100 * index, event) for index, event in enumerate(events)]
    end = timeline[-1][0], encode_stream_end(token_count)
    records = replay_response([(0, STREAM_HEADERS), *timeline, end], token_count)
    metrics, _ = evaluate_records(records)
    return approx((metrics["ttft_ms_mean"], metrics["tpot_ms_mean"]))


CALL = {"tool_calls": [{"index": 0, "id": "call-1", "function": {"arguments": "1"}}]}


@pytest.mark.parametrize("has_usage", [True, False])
@pytest.mark.parametrize("held_delta", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize(
    "visible_delta", [CALL, {"reasoning": "a"}, {"function_call": {"name": "f"}}]
)
def test_held_back_steps_are_tokens(has_usage, held_delta, visible_delta):
    deltas = [{"role": "assistant"}, *[held_delta] * 3, *[visible_delta] * 2]
    events = [encode_step(n if has_usage else None, **delta) for n, delta in enumerate(deltas)]
    assert measure_events(events, 5) == (100, 100)


def test_only_events_whose_running_usage_grew_are_tokens():
    events = [encode_step(0, content=""), encode_step(4), encode_step(7, **CALL), encode_step(7)]
    assert measure_events(events, 7) == (100, 100 / 6)


def test_keep_alive_delta_before_chunks_of_several_tokens_is_not_a_token():
    assert measure_events([encode_step(), *[encode_step(content="abc")] * 2], 6) == (100, 20)


def test_only_generated_text_of_a_tool_call_is_tokenized():
    call = encode_delta(tool_calls=[{"id": "call-1", "function": {"name": "f", "arguments": "{}"}}])
    timeline = [(5, STREAM_HEADERS + call + DONE_EVENT + LAST_CHUNK)]
    assert replay_response(timeline, 3, count_tokens=len).rows["output_tokens"] == [3]


def observe_scrapes(initial_values, final_values):
    """Return the report for 8 input and 4 output tokens. By default 4 tokens hit the cache."""
    names = "prefix_cache_queries", "prefix_cache_hits", "num_preemptions"
    scrapes = [
        {f"vllm:{name}_total": count for name, count in zip(names, counts, strict=True)} | values
        for counts, values in [((100, 10, 1), initial_values), ((108, 14, 1), final_values)]
    ]
    bodies = iter("\n".join(f"{name} {n}" for name, n in scrape.items()) for scrape in scrapes)
    endpoint = SimpleNamespace(dialect=ApiDialect(), fetch_body=lambda *_: next(bodies, None))
    observer = PrometheusObserver(SimpleNamespace(endpoint=endpoint))
    with observer.observe_round():
        pass
    return observer.build_report([replay_bursts((20, 4))], {})


@pytest.mark.parametrize(
    ("name", "initial_value", "final_value", "evidence"),
    [
        ("process_start_time_seconds", 5, 6, "changed"),
        ("vllm:num_preemptions_total", 5, 4, "decreased"),
        ("vllm:prefix_cache_queries_total", 100, 9000, "grew by 8,900 for 8"),
        ("vllm:prompt_tokens_total", 100, 104, "grew by 4 for 8"),
        ("vllm:generation_tokens_total", 100, 100, "grew by 0 for 4"),
    ],
)
def test_counters_of_replicas_give_a_note_and_no_metric(name, initial_value, final_value, evidence):
    report = observe_scrapes({name: initial_value}, {name: final_value})
    assert report.metrics == {}
    assert f"{name} {evidence}" in report.notes[0]


def test_counters_that_match_the_requests_are_used():
    report = observe_scrapes({"process_start_time_seconds": 5}, {"process_start_time_seconds": 5})
    assert (report.metrics, report.notes) == ({"cache_hit_rate": 0.5, "preemptions": 0}, [])


def test_disabled_prefix_cache_is_no_evidence_of_replicas():
    values = {"vllm:prefix_cache_queries_total": 0, "vllm:prefix_cache_hits_total": 0}
    assert observe_scrapes(values, values).metrics == {"preemptions": 0}
