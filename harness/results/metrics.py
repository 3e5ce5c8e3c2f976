"""Every metric that a case can report, with its unit and direction."""

from typing import Literal, NamedTuple

from harness.errors import InputError, format_suggestions

PERCENTILES = (50, 90, 95, 99)
STATISTICS = ("mean", *(f"p{percentile}" for percentile in PERCENTILES))


class Metric(NamedTuple):
    name: str
    title: str
    unit: str
    better: Literal["higher", "lower"] | None = None
    """None for a descriptive metric, which cannot regress."""


def _build_latency_metrics(name: str, title: str) -> list[Metric]:
    return [Metric(f"{name}_{s}", f"{title} {s}", "ms", "lower") for s in STATISTICS]


def _build_statistics(name: str, title: str, unit: str, *statistics: str) -> list[Metric]:
    return [Metric(f"{name}_{s}", f"{title} {s}", unit) for s in statistics]


METRICS = {
    metric.name: metric
    for metric in (
        Metric("requests_ok", "Requests ok", "requests"),
        Metric("requests_failed", "Requests failed", "requests"),
        Metric("input_tokens", "Input tokens", "tokens"),
        Metric("output_tokens", "Output tokens", "tokens"),
        Metric("duration_s", "Duration", "s"),
        Metric("request_s", "Requests", "req/s", "higher"),
        Metric("output_tok_s", "Output throughput", "tok/s", "higher"),
        Metric("total_tok_s", "Total throughput", "tok/s", "higher"),
        *_build_latency_metrics("ttft_ms", "TTFT"),
        *_build_latency_metrics("tpot_ms", "TPOT"),
        *_build_latency_metrics("chunk_gap_ms", "Chunk gap"),
        *_build_latency_metrics("e2e_ms", "Request latency"),
        *_build_latency_metrics("first_answer_ms", "First answer token"),
        Metric("steady_tok_s", "Steady-state output throughput", "tok/s", "higher"),
        Metric("user_tok_s", "Per-user throughput", "tok/s", "higher"),
        Metric("gpu_tok_s", "Output throughput per GPU", "tok/s", "higher"),
        Metric("goodput_request_s", "Goodput", "req/s", "higher"),
        Metric("slo_attainment", "Requests within the SLO", "share", "higher"),
        # Open loop, measured from each request's scheduled time
        *_build_latency_metrics("wait_ms", "Wait before sending"),
        *_build_latency_metrics("scheduled_ttft_ms", "TTFT from schedule"),
        *_build_latency_metrics("scheduled_e2e_ms", "Request latency from schedule"),
        Metric("offered_request_s", "Scheduled rate", "req/s"),
        Metric("sent_request_s", "Achieved rate", "req/s"),
        # The measured workload
        *_build_statistics("isl", "ISL", "tokens", "min", "mean", "max"),
        Metric("isl_asked_mean", "ISL as sent, mean", "tokens"),
        *_build_statistics("osl", "OSL", "tokens", "min", "mean", "max"),
        Metric("requests_estimated", "Requests with an estimated token count", "requests"),
        *_build_statistics("concurrency", "Achieved concurrency", "requests", "mean", "max"),
        # The client
        *_build_statistics("loop_lag_ms", "Client loop lag", "ms", "mean", "p99", "max"),
        *_build_statistics("send_delay_ms", "Client send delay", "ms", "mean", "p99", "max"),
        Metric("client_cpu_share", "Client's use of one core", "share"),
        # The engine
        Metric("cache_hit_rate", "Input tokens from the prefix cache", "share"),
        Metric("preemptions", "Preemptions", "requests"),
        *_build_statistics("queue_length", "Engine queue length", "requests", "mean", "max"),
        *_build_statistics("running_requests", "Running in the engine", "requests", "mean", "max"),
        Metric("batch_size_mean", "Requests per engine step", "requests"),
        *_build_statistics("kv_cache_usage", "KV cache use", "share", "mean", "max"),
        Metric("queue_ms_mean", "Time in the engine's queue", "ms", "lower"),
        Metric("prefill_ms_mean", "Time in prefill", "ms", "lower"),
        Metric("decode_ms_mean", "Time in decode", "ms", "lower"),
        Metric("startup_s", "Start-up", "s", "lower"),
        Metric("shape_warmup_s", "Shape warm-up", "s", "lower"),
        Metric("graph_hit_rate", "Decode steps on a planned shape", "share", "higher"),
        Metric("padding_share", "Padding among computed tokens", "share", "lower"),
        Metric("shape_misses", "Steps outside the planned shapes", "steps"),
        Metric("memory_predicted_gib", "Predicted memory", "GiB"),
        Metric("memory_measured_gib", "Measured memory", "GiB", "lower"),
        # The devices
        Metric("gpu_memory_peak_gib", "Peak GPU memory", "GiB", "lower"),
        Metric("gpu_utilization", "GPU utilisation", "share"),
        Metric("gpu_sm_clock_mhz", "SM clock", "MHz"),
        Metric("gpu_memory_clock_mhz", "Memory clock", "MHz"),
        Metric("gpu_temperature_max_c", "Highest temperature", "°C"),
        Metric("gpu_throttled_share", "Time throttled", "share"),
        Metric("gpu_power_w", "Power", "W"),
        Metric("joules_per_token", "Energy per output token", "J", "lower"),
    )
}

CI95_METRICS = (
    "request_s",
    "output_tok_s",
    "total_tok_s",
    *(f"{name}_{s}" for name in ("ttft_ms", "tpot_ms", "e2e_ms") for s in ("mean", "p50")),
)
"""With repeats, each of these has a `NAME_ci95`: the half-width of its 95% confidence interval."""
METRICS |= {
    f"{name}_ci95": Metric(f"{name}_ci95", f"{title} ± (95%)", unit)
    for name, title, unit, _ in map(METRICS.__getitem__, CI95_METRICS)
}


def get_metric_definition(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"Unknown metric {name!r}.{format_suggestions(name, METRICS)}")
    return METRICS[name]


def format_metric_value(value: float) -> str:
    return f"{value:,.0f}" if value > 999 else f"{value:.4g}"
