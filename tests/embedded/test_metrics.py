from types import SimpleNamespace

from embedded_engines import create_engine
from prometheus_client.parser import text_string_to_metric_families
from tiny_models import write_tiny_model

from harness.embedded import engine as engine_module
from harness.embedded.scheduler import SequenceState


def test_phase_times_batch_size_and_cache_use_follow_the_steps(tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path)
    engine = create_engine(model, load_format="dummy", max_batch_size=2, max_num_tokens=16)
    clock = SimpleNamespace(time_s=0, perf_counter=lambda: clock.time_s)

    def run_one_second_step(chunks):
        clock.time_s += 1
        return [5] * len(chunks)

    monkeypatch.setattr(engine_module, "time", clock)
    monkeypatch.setattr(engine.runner, "run_batch", run_one_second_step)
    # The chunk widths are [16], [4, 4], [1, 1], [1, 4] and [1].
    for prompt_length, max_tokens in ((20, 3), (4, 2), (4, 2)):
        engine.add_sequence(SequenceState([3] * prompt_length, max_tokens, arrival_s=0))
    while engine.run_step() is not None:
        pass
    families = text_string_to_metric_families(engine.metrics.format_text(0, 0))
    values = {sample.name: sample.value for family in families for sample in family.samples}
    expected_values = {
        "request_queue_time_seconds_sum": 0 + 1 + 3,
        "request_prefill_time_seconds_sum": 2 + 1 + 1,
        "request_decode_time_seconds_sum": 2 + 1 + 1,
        "request_decode_time_seconds_count": 3,
        "step_batch_size_sum": 1 + 2 + 2 + 2 + 1,
        "step_batch_size_count": 5,
        "step_kv_cache_usage_sum": 4 * 1 + 0.5,
        "kv_cache_usage": 0,
    }
    assert {name: values[f"recipebench:{name}"] for name in expected_values} == expected_values
