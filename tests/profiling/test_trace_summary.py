"""Self times, idle time and steps of synthetic traces."""

import gzip
import json

import pytest

from harness.engines.adapter import ProfilerConfig, ProfileWindow
from harness.engines.registry import BUILTIN_ADAPTERS
from harness.errors import EngineError
from harness.profiling import trace
from harness.profiling.trace import TraceEvent, merge_summaries, read_trace_events, summarize_trace

STEP_PATTERN = ProfilerConfig().step_pattern


def make_event(category, name, start_ms, duration_ms, thread_id=1):
    return TraceEvent("X", category, name, 1, thread_id, 1000 * start_ms, 1000 * duration_ms)


def make_step(start_ms, duration_ms, name="step[DECODE bs=2]"):
    return make_event("user_annotation", name, start_ms, duration_ms)


def get_usage_by_name(summary):
    return {key.name: tuple(usage) for key, usage in summary.operators.items()}


def test_self_time_excludes_children_and_events_outside_the_steps():
    events = [
        make_event("cpu_op", "before", 0, 5),
        make_step(10, 20),
        make_event("cpu_op", "mm", 11, 6),
        make_event("cpu_op", "linear", 11, 10),
        make_event("cpu_op", "copy", 12, 2),
        make_event("cpu_op", "other_thread", 13, 10, thread_id=2),
        make_event("cpu_op", "after", 31, 5),
    ]
    summary = summarize_trace(events, STEP_PATTERN)
    expected = {"linear": (4, 1), "mm": (4, 1), "copy": (2, 1), "other_thread": (10, 1)}
    assert get_usage_by_name(summary) == expected
    assert (summary.duration_ms, summary.idle_ms) == (20, 8)
    merged = merge_summaries([summary, summary])
    assert (merged.step_count, merged.idle_ms, get_usage_by_name(merged)["mm"]) == (2, 16, (8, 2))


def test_a_preempted_call_is_ignored_but_prefill_and_periodic_calls_count():
    events = [make_step(0, 100, "step[EXTEND bs=2 toks=64]"), make_event("cpu_op", "mm", 1, 50)]
    for index, duration_ms in enumerate([2, 40, 2, 2], 1):
        events += [
            make_step(100 * index, 100),
            make_event("cpu_op", "mm", 100 * index, duration_ms),
        ]
    events.append(make_event("cpu_op", "sort", 350, 9))
    summary = summarize_trace(events, STEP_PATTERN)
    assert get_usage_by_name(summary) == {"mm": (58, 5), "sort": (9, 1)}
    assert (summary.step_count, summary.decode_step_count) == (5, 4)


def test_a_wait_for_the_gpu_does_not_hide_the_kernels_of_a_graph():
    events = [
        make_step(0, 20),
        make_event("cuda_runtime", "cudaGraphLaunch", 0, 1),
        make_event("cpu_op", "aten::copy_", 1, 18),
        make_event("cuda_runtime", "cudaStreamSynchronize", 2, 16),
        make_event("gpu_user_annotation", "step[DECODE bs=2]", 2, 15, thread_id=7),
        make_event("kernel", "gemm", 2, 12, thread_id=7),
        make_event("gpu_memcpy", "Memcpy DtoH", 13, 4, thread_id=8),
    ]
    summary = summarize_trace(events, STEP_PATTERN)
    expected = {"aten::copy_": (2, 1), "gemm": (12, 1), "Memcpy DtoH": (4, 1)}
    assert get_usage_by_name(summary) == expected
    assert (summary.step_count, summary.idle_ms, summary.has_kernels) == (1, 5, True)


@pytest.mark.parametrize(
    ("engine", "name", "decode_step_count"),
    [
        ("vllm", "execute_context_2(256)_generation_0(0)", 0),
        ("vllm", "execute_context_1(10)_generation_7(7)", 0),
        ("vllm", "execute_context_0(0)_generation_10(10)", 1),
        ("vllm", "execute_context_0(0)_generation_0(0)", None),
        ("sglang", "step[EXTEND bs=2 toks=256]", 0),
        ("sglang", "step[VERIFY bs=2]", 1),
        ("sglang", "step[DRAFT bs=2]", None),
        ("trtllm", "step[DECODE bs=2]", 1),
        ("trtllm", "step[DECODE bs=2] sample", None),
    ],
)
def test_step_annotations_of_each_engine(engine, name, decode_step_count):
    pattern = BUILTIN_ADAPTERS[engine].configure_profiler(ProfileWindow(0, 1)).step_pattern
    summary = summarize_trace([make_step(0, 1, name)], pattern)
    assert (summary and summary.decode_step_count) == decode_step_count


def test_a_truncated_or_oversized_trace_is_an_error(tmp_path, monkeypatch):
    events = [{"ph": "X", "name": "mm", "pid": "Spans", "args": {}}, {"ph": "M", "name": "label"}]
    data, path = json.dumps({"traceEvents": events}).encode(), tmp_path / "trace.json.gz"
    for damaged_data in (gzip.compress(data)[:-12], gzip.compress(data[:-5]), data):
        path.write_bytes(damaged_data)
        with pytest.raises(EngineError, match="truncated or invalid"):
            read_trace_events(path)
    path.write_bytes(gzip.compress(data))
    assert [event.name for event in read_trace_events(path)] == ["mm"]
    monkeypatch.setattr(trace, "MIB", 0)
    with pytest.raises(EngineError, match=r"exceeds 1024 MiB.*--steps"):
        read_trace_events(path)
