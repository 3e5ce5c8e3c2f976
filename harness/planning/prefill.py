"""The prefill chunks that the scheduler makes of a workload on Gaudi.

Decodes consume the token budget first. Prompts take the remainder in arrival order, and the last
one is split where the budget ends, however short it is.
"""

import heapq
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from harness.planning.engine_flags import PlanInputs
from harness.planning.limits import PlanLimits
from harness.planning.plan import GAUDI_BLOCK_SIZE
from harness.planning.step_model import DecodeStepModel
from harness.workload.distributions import Distribution
from harness.workload.workload import compute_default_count

MIN_SAMPLED_REQUESTS = 2048
MAX_SIMULATED_CHUNKS = 16_384
UNIFORM_WEIGHT = 0.25
"""For each chunk with context, the weight that is spread evenly over all chunk lengths."""


class PrefillChunk(NamedTuple):
    query_tokens: int
    context_tokens: int


PrefillStep = list[PrefillChunk]


def simulate_prefill(
    inputs: PlanInputs, step_model: DecodeStepModel, limits: PlanLimits
) -> list[PrefillStep]:
    """Return the prefill steps of closed-loop rounds at concurrency `step_model.max_batch_size`.

    The result depends on neither `benchmark.seed` nor `benchmark.num_requests`.
    """
    round_size = compute_default_count(step_model.max_batch_size)
    sample_size = min(max(round_size, MIN_SAMPLED_REQUESTS), MAX_SIMULATED_CHUNKS)
    generator = random.Random(0)
    prompt_lengths = _sample_lengths(step_model.distributions.isl, sample_size, generator)
    output_lengths = _sample_lengths(step_model.distributions.osl, sample_size, generator)
    requests = list(zip(prompt_lengths, output_lengths, strict=True))
    steps, chunk_count = [], 0
    for start in range(0, sample_size, round_size):
        round_requests = requests[start : start + round_size]
        for step in _schedule_round(round_requests, inputs, step_model.max_batch_size, limits):
            steps.append(step)
            chunk_count += len(step)
            if chunk_count >= MAX_SIMULATED_CHUNKS:
                return steps
    return steps


def estimate_chunk_lengths(
    inputs: PlanInputs, step_model: DecodeStepModel, limits: PlanLimits
) -> Distribution:
    """Return the distribution to fit prompt buckets to. It ends with the longest possible chunk.

    The offset of a split depends on arrival times, so a workload with splits gives some weight
    to every length.
    """
    chunks = [chunk for step in simulate_prefill(inputs, step_model, limits) for chunk in step]
    context_chunk_count = sum(chunk.context_tokens > 0 for chunk in chunks)
    longest = min(step_model.distributions.isl.max_length, limits.max_num_tokens)
    block_lengths = range(GAUDI_BLOCK_SIZE, longest, GAUDI_BLOCK_SIZE)
    spread_lengths = [*block_lengths, longest] if context_chunk_count else [longest]
    spread_weight = UNIFORM_WEIGHT * context_chunk_count / len(spread_lengths)
    return Distribution.from_weighted_lengths(
        np.array([chunk.query_tokens for chunk in chunks] + spread_lengths),
        np.repeat([1, spread_weight], [len(chunks), len(spread_lengths)]),
    )


def _sample_lengths(distribution: Distribution, count: int, generator: random.Random) -> list[int]:
    """Return `count` evenly spaced quantiles of `distribution`, shuffled."""
    indices = np.searchsorted(distribution.weights.cumsum()[:-1], (np.arange(count) + 0.5) / count)
    lengths: list[int] = distribution.lengths[indices].tolist()
    generator.shuffle(lengths)
    return lengths


def _schedule_round(
    requests: Iterable[tuple[int, int]], inputs: PlanInputs, concurrency: int, limits: PlanLimits
) -> Iterator[PrefillStep]:
    """Yield the steps with prefill, for requests of the form (prompt length, output length)."""
    is_chunked, cached_tokens = inputs.uses_chunked_prefill, _count_cached_tokens(inputs)
    waiting, context_tokens, step_index = deque(requests), cached_tokens, 0
    end_steps: list[int] = []  # A heap: for each decoding request, the first step without it.
    while waiting:
        while end_steps and end_steps[0] <= step_index:
            heapq.heappop(end_steps)
        budget = limits.max_num_tokens - len(end_steps) * limits.tokens_per_request
        chunks = []
        while waiting and budget > 0 and len(end_steps) < concurrency:
            prompt_length, output_length = waiting[0]
            query_tokens = min(prompt_length - context_tokens, limits.max_num_tokens)
            if query_tokens > budget and not is_chunked:
                break
            query_tokens = min(query_tokens, budget)
            chunks.append(PrefillChunk(query_tokens, context_tokens))
            budget -= query_tokens
            context_tokens += query_tokens
            if context_tokens == prompt_length:
                waiting.popleft()
                context_tokens = cached_tokens
                heapq.heappush(end_steps, step_index + output_length)
        if chunks:
            yield chunks
        step_index = step_index + 1 if chunks else end_steps[0]


def _count_cached_tokens(inputs: PlanInputs) -> int:
    """Return the tokens of each prompt that hit the prefix cache, which holds whole blocks."""
    if not inputs.options.kv_cache_config.enable_block_reuse:
        return 0
    return inputs.recipe.benchmark.shared_prefix // GAUDI_BLOCK_SIZE * GAUDI_BLOCK_SIZE
