"""A profile of the embedded engine on CUDA. It also runs on the CPU, to validate the test."""

import msgspec
import pytest
from embedded_engines import GRAPH_OPTIONS, create_engine, make_random_prompts
from tiny_models import write_tiny_model

from harness.embedded.profiler import StartRequest, StepProfiler
from harness.embedded.scheduler import SequenceState
from harness.engines.adapter import ProfilerConfig
from harness.profiling.ranking import rank_operators
from harness.profiling.trace import TraceEvent, summarize_trace


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_of_graph_replays_are_ranked(device, tmp_path):
    model_directory = write_tiny_model(tmp_path / "model")
    engine = create_engine(model_directory, device=device, load_format="dummy", **GRAPH_OPTIONS)
    profiler = StepProfiler(engine, tmp_path / "traces", lambda: None)
    profiler.submit_command(StartRequest(start_step=1, num_steps=8))  # Only decode steps.
    for prompt in make_random_prompts(5, 9, 20):
        engine.add_sequence(SequenceState(prompt, 12))
    while profiler.run_step() is not None:
        pass
    [path] = (tmp_path / "traces").iterdir()
    events = msgspec.convert(
        msgspec.json.decode(path.read_bytes())["traceEvents"], list[TraceEvent]
    )
    summary = summarize_trace(events, ProfilerConfig().step_pattern)
    assert (summary.step_count, summary.decode_step_count) == (8, 8)
    assert 0 < summary.idle_ms < summary.duration_ms
    costs = rank_operators(summary)
    assert not [cost.name for cost in costs if cost.name.startswith("cuda")]
    kind = "kernel" if device == "cuda" else "operator"
    assert sum(cost.calls for cost in costs if cost.kind == kind) > 10
    assert summary.has_kernels == (device == "cuda")
