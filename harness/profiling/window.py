"""The requests of a profiled round, and the steps of it that the trace covers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from harness.engines.adapter import ProfileWindow
from harness.planning.plan import Plan
from harness.planning.step_model import get_rank_concurrency
from harness.workload.generator import WorkloadGenerator
from harness.workload.workload import Request, RequestRound

MAX_PREFILL_STEPS = 16


@dataclass(frozen=True)
class ProfiledRound:
    requests: RequestRound
    window: ProfileWindow


def plan_profiled_rounds(
    sides: Sequence[tuple[WorkloadGenerator, Plan]], decode_step_count: int
) -> list[ProfiledRound]:
    """Plan one batch for each side: the last steps of its prefill, then decode at its full size.

    Prompts are whole, so decode has the recipe's context length. Outputs end with the window.
    """
    batches = [_select_requests(workload, decode_step_count) for workload, _ in sides]
    plans = [plan for _, plan in sides]
    prefill_counts = list(map(_estimate_prefill_steps, batches, plans))
    # The first request often arrives one step before the others.
    total_step_count = 1 + max(prefill_counts) + decode_step_count
    step_count = 1 + min(max(prefill_counts), MAX_PREFILL_STEPS) + decode_step_count
    max_tokens = total_step_count * max(plan.tokens_per_request for plan in plans)
    return [
        ProfiledRound(
            _limit_outputs(batch, max_tokens),
            ProfileWindow(max(0, prefill_count - MAX_PREFILL_STEPS), step_count),
        )
        for batch, prefill_count in zip(batches, prefill_counts, strict=True)
    ]


def _select_requests(workload: WorkloadGenerator, decode_step_count: int) -> RequestRound:
    """Return a closed loop of one request for each stream, or more if their outputs are short."""
    concurrency = workload.build_warmup().concurrency or 1
    requests: list[Request] = []
    missing_tokens = concurrency * decode_step_count
    for request in workload.build_round(0).generate_requests():
        requests.append(request._replace(due_s=None))
        missing_tokens -= min(request.output_tokens, decode_step_count)
        if missing_tokens <= 0:
            break
    return RequestRound(lambda: iter(requests), len(requests), concurrency)


def _estimate_prefill_steps(batch: RequestRound, plan: Plan) -> int:
    """Return the steps that one data-parallel rank takes to fill its batch."""
    stream_count = batch.concurrency or 1
    size = min(stream_count, get_rank_concurrency(plan.recipe) or stream_count, plan.max_batch_size)
    has_cache = bool(plan.options.kv_cache_config.enable_block_reuse)
    decode_tokens = plan.capabilities.mixes_prefill_and_decode * plan.tokens_per_request
    step_count = 0.0
    for index, request in enumerate(islice(batch.generate_requests(), size)):
        # The earlier requests decode meanwhile, and take their part of the token budget.
        budget = max(1, plan.max_num_tokens - index * decode_tokens)
        step_count += (request.input_tokens - has_cache * request.shared_tokens) / budget
    return math.ceil(step_count)


def _limit_outputs(batch: RequestRound, max_tokens: int) -> RequestRound:
    requests = [
        request._replace(output_tokens=min(request.output_tokens, max_tokens))
        for request in batch.generate_requests()
    ]
    return RequestRound(lambda: iter(requests), len(requests), batch.concurrency)
