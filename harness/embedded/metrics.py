"""The engine's step and request statistics, in Prometheus text format."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.embedded.scheduler import Scheduler, SequenceState


@dataclass(slots=True)
class _Summary:
    total: float = 0
    count: int = 0

    def add_value(self, value: float) -> None:
        self.total += value
        self.count += 1


class EngineMetrics:
    """The phases have vLLM's boundaries: arrival, first step, first token and last token."""

    def __init__(self, scheduler: Scheduler, counters: Mapping[str, int]) -> None:
        self._scheduler, self._counters = scheduler, counters
        self._batch_size, self._kv_cache_usage = _Summary(), _Summary()
        self._queue_s, self._prefill_s, self._decode_s = _Summary(), _Summary(), _Summary()

    def record_step(self, batch_size: int) -> None:
        self._batch_size.add_value(batch_size)
        self._kv_cache_usage.add_value(self._scheduler.cache_usage)

    def record_request(self, sequence: SequenceState, finished_s: float) -> None:
        self._queue_s.add_value(sequence.scheduled_s - sequence.arrival_s)
        self._prefill_s.add_value(sequence.first_token_s - sequence.scheduled_s)
        self._decode_s.add_value(finished_s - sequence.first_token_s)

    def format_text(self, waiting_count: int, running_count: int) -> str:
        gauges = {
            "requests_waiting": waiting_count,
            "requests_running": running_count,
            "kv_cache_usage": self._scheduler.cache_usage,
        }
        summaries = {
            "step_batch_size": self._batch_size,
            "step_kv_cache_usage": self._kv_cache_usage,
            "request_queue_time_seconds": self._queue_s,
            "request_prefill_time_seconds": self._prefill_s,
            "request_decode_time_seconds": self._decode_s,
        }
        families: list[tuple[str, str, Mapping[str, float]]] = [
            *((f"{name}_total", "counter", {"": n}) for name, n in self._counters.items()),
            *((name, "gauge", {"": value}) for name, value in gauges.items()),
            *(
                (name, "summary", {"_sum": s.total, "_count": s.count})
                for name, s in summaries.items()
            ),
        ]
        lines = []
        for name, kind, values in families:
            lines.append(f"# TYPE recipebench:{name} {kind}\n")
            lines += (f"recipebench:{name}{suffix} {value}\n" for suffix, value in values.items())
        return "".join(lines)
