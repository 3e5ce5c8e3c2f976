"""Prompt buckets as they are warmed up and selected on Gaudi: (batch, query, context blocks)."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from harness.planning.bucket_optimizer import round_up
from harness.planning.engine_flags import PlanInputs
from harness.planning.limits import PlanLimits
from harness.planning.plan import GAUDI_BLOCK_SIZE, Bucket, GaudiBucket
from harness.planning.prefill import PrefillStep
from harness.planning.step_model import DecodeStepModel

MIN_QUERY_TOKENS = 2
"""A query of 1 marks a decode bucket."""


def count_blocks(token_count: int) -> int:
    return math.ceil(token_count / GAUDI_BLOCK_SIZE)


def compute_model_length(max_seq_len: int, max_num_tokens: int) -> int:
    """Return `--max-model-len`, rounded up to a block: the engine drops any longer bucket.

    Rounding stops at `max_num_tokens`: without chunking, the engine rejects a context above it.
    """
    rounded = round_up(max_seq_len, GAUDI_BLOCK_SIZE)
    return min(rounded, max_num_tokens) if max_seq_len <= max_num_tokens else rounded


def compute_longest_query(step_model: DecodeStepModel, limits: PlanLimits) -> int:
    """Return the length of a bucket that holds every prefill chunk."""
    longest_prefill = round_up(_compute_longest_prefill(step_model, limits), GAUDI_BLOCK_SIZE)
    return min(longest_prefill, limits.max_num_tokens)


def build_gaudi_buckets(
    inputs: PlanInputs, step_model: DecodeStepModel, limits: PlanLimits, buckets: Sequence[Bucket]
) -> tuple[GaudiBucket, ...]:
    """Return sorted shapes that are all warmed up, and that hold every reachable prefill."""
    model_length = compute_model_length(limits.max_seq_len, limits.max_num_tokens)
    longest_prefill = _compute_longest_prefill(step_model, limits)
    buckets = [
        Bucket(batch, min(max(seq, MIN_QUERY_TOKENS), model_length)) for batch, seq in buckets
    ]
    longest_query = min(
        (seq for _, seq in buckets if seq >= min(longest_prefill, limits.max_num_tokens)),
        default=max(compute_longest_query(step_model, limits), MIN_QUERY_TOKENS),
    )
    # The engine batches prompts of any length up to one limit, in its warm-up too. That batch
    # needs a bucket at `longest_query`, and a larger batch would never be warmed up.
    batches = {min(batch, limits.max_batch_size) for batch, _ in buckets}
    max_batch = max((n for n in batches if n * longest_query <= limits.max_num_tokens), default=1)
    min_batch = min(*batches, max_batch)
    pairs = {(min(batch, max_batch), seq) for batch, seq in buckets}
    pairs |= {(min_batch, longest_query), (max_batch, longest_query)}

    # A chunk with context is never batched, so only the smallest batch needs contexts.
    has_context = inputs.uses_chunked_prefill or inputs.options.kv_cache_config.enable_block_reuse
    shapes = [(batch, query, 0) for batch, query in pairs if batch > min_batch]
    queries = sorted(query for batch, query in pairs if batch == min_batch)
    for previous_query, query in pairwise([0, *queries]):
        longest_context = max(0, longest_prefill - previous_query - 1) if has_context else 0
        contexts = _choose_contexts(count_blocks(longest_context), model_length - query)
        shapes += [(min_batch, query, context) for context in contexts]
    return tuple(sorted(shapes))


def compute_prompt_padding(steps: Iterable[PrefillStep], buckets: Sequence[GaudiBucket]) -> float:
    """Return the fraction of computed query tokens that are padding. `buckets` must be sorted."""
    queries_by_batch: dict[int, list[int]] = {}
    for batch, query, _ in buckets:
        queries_by_batch.setdefault(batch, []).append(query)
    real_tokens = padded_tokens = 0
    for step in steps:
        for lengths in _group_forward_passes(step, max_batch=buckets[-1][0]):
            real_tokens += sum(lengths)
            padded_tokens += next(
                (
                    batch * queries[bisect_left(queries, max(lengths))]
                    for batch, queries in queries_by_batch.items()
                    if batch >= len(lengths) and queries[-1] >= max(lengths)
                ),
                sum(lengths),  # Only in a plan with coverage errors.
            )
    return 1 - real_tokens / padded_tokens


def _compute_longest_prefill(step_model: DecodeStepModel, limits: PlanLimits) -> int:
    """A preempted request recomputes its prompt and its output. A single one is never preempted."""
    lengths, is_preemptible = step_model.distributions, step_model.max_batch_size > 1
    longest = lengths.max_sequence_length - 1 if is_preemptible else lengths.isl.max_length
    return min(longest, limits.max_seq_len)


def _choose_contexts(longest_blocks: int, available_tokens: int) -> set[int]:
    """Return the context sizes for one query length, ending with `longest_blocks`.

    The warm-up caps a bucket's context at `available_tokens`, then looks the bucket up. Of the
    contexts at or above the cap it therefore compiles only the smallest.
    """
    cap_blocks = available_tokens // GAUDI_BLOCK_SIZE
    shorter_contexts = (0, math.ceil(longest_blocks / 2))
    return {longest_blocks, *(blocks for blocks in shorter_contexts if blocks < cap_blocks)}


def _group_forward_passes(step: PrefillStep, max_batch: int) -> Iterator[list[int]]:
    """Yield the query lengths of each forward pass. A chunk with context runs alone."""
    yield from ([chunk.query_tokens] for chunk in step if chunk.context_tokens)
    lengths = [chunk.query_tokens for chunk in step if not chunk.context_tokens]
    yield from (lengths[start : start + max_batch] for start in range(0, len(lengths), max_batch))
