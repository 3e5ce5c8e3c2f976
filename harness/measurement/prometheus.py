"""A server's phase times and its batch, queue and cache metrics, from its Prometheus endpoint."""

import re
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import NamedTuple

from harness.engines.endpoint import Endpoint
from harness.results.metrics import METRICS

_FIRST_SCRAPE_DELAY_S = 0.5
_SCRAPE_INTERVAL_S = 2.0
_TIMEOUT_S = 5.0
_MIN_POLL_COUNT = 5
"""A mean of fewer polls depends on whether one of them saw the batch fill or drain."""

_GAUGES = {
    "vllm:num_requests_waiting": "queue_length",
    "sglang:num_queue_reqs": "queue_length",
    "llamacpp:requests_deferred": "queue_length",
    "trtllm_num_requests_waiting": "queue_length",
    "recipebench:requests_waiting": "queue_length",
    "vllm:num_requests_running": "running_requests",
    "sglang:num_running_reqs": "running_requests",
    "llamacpp:requests_processing": "running_requests",
    # Its num_requests_running also counts admitted requests that no step computes.
    "trtllm_num_scheduled_requests": "running_requests",
    "recipebench:requests_running": "running_requests",
    "vllm:kv_cache_usage_perc": "kv_cache_usage",
    "sglang:token_usage": "kv_cache_usage",
    "trtllm_kv_cache_utilization": "kv_cache_usage",
    "recipebench:kv_cache_usage": "kv_cache_usage",
}
_COUNTERS = {
    "vllm:num_preemptions_total": "preemptions",
    "sglang:num_retracted_requests_total": "preemptions",
    "recipebench:preemptions_total": "preemptions",
    "recipebench:shape_misses_total": "shape_misses",
}
_SUMMARIES = {
    "vllm:request_queue_time_seconds": "queue_ms_mean",
    "sglang:queue_time_seconds": "queue_ms_mean",
    "trtllm_request_queue_time_seconds": "queue_ms_mean",
    "recipebench:request_queue_time_seconds": "queue_ms_mean",
    "vllm:request_prefill_time_seconds": "prefill_ms_mean",
    "trtllm_request_prefill_time_seconds": "prefill_ms_mean",
    "recipebench:request_prefill_time_seconds": "prefill_ms_mean",
    "vllm:request_decode_time_seconds": "decode_ms_mean",
    "trtllm_request_decode_time_seconds": "decode_ms_mean",
    "recipebench:request_decode_time_seconds": "decode_ms_mean",
    "recipebench:step_batch_size": "batch_size_mean",
    "recipebench:step_kv_cache_usage": "kv_cache_usage_mean",
}
"""Summaries and histograms, whose mean is the increase in `_sum` over that in `_count`."""


class _Ratio(NamedTuple):
    """The increase in the sum of `numerators`, over that in the sum of `denominators`."""

    metric: str
    numerators: Sequence[str]
    denominators: Sequence[str]


_SGLANG_PREFILL = 'sglang:per_stage_req_latency_seconds_{}{{stage="prefill_forward"}}'
_SGLANG_GRAPH_STEPS = 'sglang:cuda_graph_passes_total{mode="decode_cuda_graph"}'
_SGLANG_EAGER_STEPS = 'sglang:cuda_graph_passes_total{mode="decode_none"}'
_LLAMACPP_STEPS = "llamacpp:n_decode_total"
_LLAMACPP_MEAN_SLOTS = "llamacpp:n_busy_slots_per_decode"
_LLAMACPP_SLOTS = "llamacpp:n_busy_slots_total"
"""Not exported: it is the product of the step count and the mean since the server's start."""
_RATIOS = (
    *(_Ratio(metric, [f"{name}_sum"], [f"{name}_count"]) for name, metric in _SUMMARIES.items()),
    _Ratio("prefill_ms_mean", [_SGLANG_PREFILL.format("sum")], [_SGLANG_PREFILL.format("count")]),
    _Ratio(
        "batch_size_mean",
        # Each request's output of a step is in one of these, also with speculative decoding.
        ["vllm:inter_token_latency_seconds_count", "vllm:time_to_first_token_seconds_count"],
        ["vllm:iteration_tokens_total_count"],
    ),
    _Ratio("batch_size_mean", [_LLAMACPP_SLOTS], [_LLAMACPP_STEPS]),
    _Ratio("cache_hit_rate", ["vllm:prefix_cache_hits_total"], ["vllm:prefix_cache_queries_total"]),
    _Ratio("cache_hit_rate", ["sglang:cached_tokens_total"], ["sglang:prompt_tokens_total"]),
    _Ratio("graph_hit_rate", [_SGLANG_GRAPH_STEPS], [_SGLANG_GRAPH_STEPS, _SGLANG_EAGER_STEPS]),
    _Ratio(
        "graph_hit_rate",
        ["recipebench:decode_steps_planned_total"],
        ["recipebench:decode_steps_total"],
    ),
    _Ratio(
        "padding_share", ["recipebench:tokens_padding_total"], ["recipebench:tokens_computed_total"]
    ),
)
_SELECTOR_LABELS = ("stage", "mode")
"""Their values distinguish quantities, whereas other labels distinguish ranks and engines."""
_START_TIMES = ("process_start_time_seconds", "vllm:prompt_tokens_created")
_TOKEN_COUNTERS = {
    # In order of preference: some vLLM versions repeat a cache query while its request waits.
    "input_tokens": (
        "vllm:prompt_tokens_total",
        "sglang:prompt_tokens_total",
        "vllm:prefix_cache_queries_total",
    ),
    "output_tokens": (
        "vllm:generation_tokens_total",
        "sglang:generation_tokens_total",
        "llamacpp:tokens_predicted_total",
        "trtllm_generation_tokens_total",
    ),
}
_TOKEN_COUNT_TOLERANCE = 0.1
_COUNTER_NAMES = {
    *_COUNTERS,
    *chain(*_TOKEN_COUNTERS.values()),
    *(name for ratio in _RATIOS for name in (*ratio.numerators, *ratio.denominators)),
}
_NAME_PATTERN = "|".join(
    name.partition("{")[0]
    for name in (*_GAUGES, *sorted(_COUNTER_NAMES), *_START_TIMES, _LLAMACPP_MEAN_SLOTS)
)
_METRIC_LINE = re.compile(rf"\n((?:{_NAME_PATTERN})[{{ ][^\n]*)")


class PrometheusMonitor:
    """Reads counters before and after each round, and polls gauges during it.

    The polling thread only fetches and filters lines, because parsing would delay the client.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._counter_deltas: dict[str, float] = defaultdict(float)
        self._scrapes: list[dict[str, float]] = []
        """The values of every scrape, in order."""
        self.gauges: dict[str, dict[float, float]] = {}
        """For each gauge, its values by monotonic time."""

    @contextmanager
    def observe_round(self) -> Iterator[None]:
        if not (initial_lines := self._scrape_metrics()):
            yield
            return
        stop_event, scrapes = threading.Event(), list[tuple[float, list[str]]]()

        def poll_metrics() -> None:
            delay_s = _FIRST_SCRAPE_DELAY_S
            while not stop_event.wait(delay_s):
                lines, delay_s = self._scrape_metrics(), _SCRAPE_INTERVAL_S
                scrapes.append((time.monotonic(), lines))

        (thread := threading.Thread(target=poll_metrics, daemon=True)).start()
        try:
            yield
        finally:
            stop_event.set()
        thread.join(_TIMEOUT_S)
        polled_values = {time_s: _parse_values(lines) for time_s, lines in list(scrapes)}
        initial_values = _parse_values(initial_lines)
        final_values = _parse_values(self._scrape_metrics())
        self._scrapes += [initial_values, *polled_values.values(), final_values]
        for name, value in final_values.items():
            # A labelled counter is absent until its first increment.
            self._counter_deltas[name] += value - initial_values.get(name, 0)
        for time_s, values in polled_values.items():
            for name in values.keys() & _GAUGES.keys():
                self.gauges.setdefault(_GAUGES[name], {})[time_s] = values[name]

    def find_inconsistency(self, token_counts: Mapping[str, float]) -> str | None:
        """Return evidence that the scrapes do not describe one server with only our requests.

        `token_counts` has the rounds' `input_tokens` and `output_tokens`, if they are known.
        """
        # _LLAMACPP_SLOTS can decrease by a rounding error.
        for name in sorted({*_COUNTER_NAMES, *_START_TIMES} - {_LLAMACPP_SLOTS}):
            values = [scrape[name] for scrape in self._scrapes if name in scrape]
            if name in _START_TIMES:
                if len(set(values)) > 1:
                    return f"{name} changed"
            elif any(later < earlier for earlier, later in pairwise(values)):
                return f"{name} decreased"
        for metric, token_count in token_counts.items():
            # The cache's counters stay 0 if it is disabled.
            names = (
                name
                for name in _TOKEN_COUNTERS[metric]
                if name in self._counter_deltas
                and ("cache" not in name or self._scrapes[-1].get(name))
            )
            if name := next(names, ""):
                delta = self._counter_deltas[name]
                if abs(delta - token_count) > _TOKEN_COUNT_TOLERANCE * token_count:
                    return f"{name} grew by {delta:,.0f} for {token_count:,.0f} measured tokens"
        return None

    def compute_metrics(self) -> dict[str, float]:
        """The values are meaningless if `find_inconsistency` finds one."""
        deltas = self._counter_deltas
        metrics = {metric: deltas[name] for name, metric in _COUNTERS.items() if name in deltas}
        for metric, numerators, denominators in _RATIOS:
            if all(name in deltas for name in (*numerators, *denominators)) and (
                count := sum(deltas[name] for name in denominators)
            ):
                scale = 1e3 if METRICS[metric].unit == "ms" else 1
                metrics[metric] = scale * sum(deltas[name] for name in numerators) / count
        for gauge, values in self.gauges.items():
            mean, peak = statistics.fmean(values.values()), max(values.values())
            has_enough_polls = len(values) >= _MIN_POLL_COUNT
            # A mean over steps takes precedence, and bounds a peak that the polls missed.
            if has_enough_polls or gauge != "kv_cache_usage":
                metrics.setdefault(f"{gauge}_mean", mean)
            metrics[f"{gauge}_max"] = max(peak, metrics.get(f"{gauge}_mean", 0))
            if has_enough_polls and gauge == "running_requests":
                metrics.setdefault("batch_size_mean", mean)
        return metrics

    def _scrape_metrics(self) -> list[str]:
        """Return the lines of the recognized metrics, or [] if the server has none."""
        path = self._endpoint.dialect.metrics_path
        text = path and self._endpoint.fetch_body(path, _TIMEOUT_S)
        return _METRIC_LINE.findall(f"\n{text or ''}")


def _parse_values(lines: list[str]) -> dict[str, float]:
    """Return the values by name: over ranks and engines, counts are summed, fractions averaged."""
    from prometheus_client.parser import text_string_to_metric_families

    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except ValueError:
        return {}
    groups: dict[str, list[float]] = defaultdict(list)
    for name, labels, value, *_ in chain(*(family.samples for family in families)):
        # SGLang exports a gauge's total with an empty priority, and again for each priority.
        if 0 <= value < float("inf") and not (name in _GAUGES and labels.get("priority")):
            groups[name].append(float(value))
            for label in labels.keys() & _SELECTOR_LABELS:
                groups[f'{name}{{{label}="{labels[label]}"}}'].append(float(value))
    values = {
        name: statistics.fmean(group) if _GAUGES.get(name) == "kv_cache_usage" else sum(group)
        for name, group in groups.items()
    }
    if _LLAMACPP_MEAN_SLOTS in values and _LLAMACPP_STEPS in values:
        values[_LLAMACPP_SLOTS] = values[_LLAMACPP_MEAN_SLOTS] * values[_LLAMACPP_STEPS]
    if "sglang:cuda_graph_passes_total" in values:
        # These labelled counters have no line until their first increment.
        names = _SGLANG_GRAPH_STEPS, _SGLANG_EAGER_STEPS, "sglang:num_retracted_requests_total"
        values = dict.fromkeys(names, 0.0) | values
    return values
