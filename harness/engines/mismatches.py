"""Compare a started server's reported configuration with its plan."""

from harness.engines import gaudi
from harness.engines.adapter import ReportedConfig
from harness.planning.plan import Plan

_MAX_KV_BLOCK_TOKENS = 256


def find_config_mismatches(plan: Plan, reported_config: ReportedConfig) -> list[str]:
    """Return a message for each reported value that differs from the planned one."""
    reported, cache_config = reported_config.properties, plan.options.kv_cache_config
    mismatches = [
        f"{limit} is {reported[limit]}, not the planned {value}."
        for limit, value in plan.explicit_limits.items()
        # Engines may round a limit up, which does not affect the workload.
        if reported.get(limit, value) < value
    ]
    if (caching := reported.get("prefix_caching")) not in (None, cache_config.enable_block_reuse):
        mismatches.append(f"prefix cache is {'on' if caching else 'off'}, against the recipe.")
    expected: dict[str, object] = {}
    # With speculation, engines differ in whether a size counts requests or tokens.
    if plan.tokens_per_request == 1 and (plan.graphs is None or plan.graphs.is_explicit):
        expected["cuda_graph_batch_sizes"] = list(plan.graphs.sizes) if plan.graphs else []
        if plan.graphs and plan.capabilities.reports_prefill_graph_sizes:
            sizes = reported.get("cuda_graph_batch_sizes") or ()
            if decode_sizes := [size for size in sizes if size <= plan.graphs.sizes[-1]]:
                reported = {**reported, "cuda_graph_batch_sizes": decode_sizes}
    if plan.buckets:
        for phase, shapes in gaudi.list_bucket_shapes(plan, plan.buckets).items():
            expected[f"hpu_{phase}_buckets"] = [list(shape) for shape in shapes]
    tokens = cache_config.max_tokens
    if tokens and abs(reported.get("kv_cache_tokens", tokens) - tokens) > _MAX_KV_BLOCK_TOKENS:
        expected["kv_cache_tokens"] = tokens
    mismatches += [
        f"{name} is {reported[name]}, not the planned {value}."
        for name, value in expected.items()
        if reported.get(name) not in (None, value)
    ]
    return [f"The engine's {mismatch}" for mismatch in mismatches]
