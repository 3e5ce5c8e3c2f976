"""Build `fitted` and `linear` buckets, and estimate a plan's padding."""

from itertools import combinations, product

import numpy as np

from harness.errors import InputError
from harness.planning.bucket_optimizer import (
    BucketOptimizer,
    FloatArray,
    IntArray,
    align_lengths,
    compute_padding_fraction,
    fit_bucket_sizes,
    round_up,
)
from harness.planning.engine_flags import PlanInputs
from harness.planning.gaudi_buckets import compute_prompt_padding
from harness.planning.limits import PlanLimits
from harness.planning.plan import Bucket, BucketPlan, GraphPlan, PaddingFractions
from harness.planning.prefill import simulate_prefill
from harness.planning.step_model import DecodeStepModel, compute_chunk_lengths, generate_grid_points
from harness.spec.recipe import BucketConfig, BucketRange
from harness.workload.distributions import Distribution

# The number of candidate values on each axis of a decode bucket.
BATCH_CANDIDATE_COUNT = 12
CONTEXT_CANDIDATE_COUNT = 48
MAX_GRID_SIZE = 2**16
_CELLS_PER_AXIS = 128


def fit_decode_buckets(
    step_model: DecodeStepModel, limits: PlanLimits, max_count: int, block_size: int
) -> tuple[Bucket, ...]:
    """Return up to `max_count` buckets. Lengths are multiples of `block_size`, or `max_seq_len`."""
    longest = step_model.distributions.max_sequence_length
    points = generate_grid_points(step_model.min_context, longest, CONTEXT_CANDIDATE_COUNT)
    contexts = np.unique(np.minimum(round_up(points, block_size), limits.max_seq_len))
    batches = _list_batch_candidates(step_model.max_batch_size)
    weights = step_model.compute_cell_weights(batches, contexts)
    return fit_tiered_buckets(batches, contexts, weights, max_count)


def fit_prompt_buckets(
    chunk_lengths: Distribution, max_batch: int, limits: PlanLimits, max_count: int, block_size: int
) -> tuple[Bucket, ...]:
    """Return up to `max_count` buckets. Lengths are multiples of `block_size`, or a limit."""
    longest = min(limits.max_num_tokens, limits.max_seq_len)
    lengths = fit_bucket_sizes(align_lengths(chunk_lengths, block_size, longest), max_count)
    # A batch pads all its prompts to the longest, so only prompts of one length are batched.
    largest = min(max_count, max_batch, limits.max_num_tokens // lengths[0])
    batches = range(1, largest + 1) if len(lengths) == 1 else (1,)
    return tuple(Bucket(batch, seq) for batch in batches for seq in lengths)


def _list_batch_candidates(max_size: int) -> IntArray:
    if max_size <= BATCH_CANDIDATE_COUNT:
        return np.arange(1, max_size + 1)
    small_sizes = np.geomspace(1, max_size / 4, BATCH_CANDIDATE_COUNT // 2).round().astype(np.int64)
    large_sizes = generate_grid_points(max_size // 4, max_size, BATCH_CANDIDATE_COUNT // 2 + 1)
    return np.union1d(small_sizes, large_sizes)


def fit_tiered_buckets(
    batch_sizes: IntArray, contexts: IntArray, weights: FloatArray, bucket_count: int
) -> tuple[Bucket, ...]:
    """Return the `bucket_count` buckets of minimum cost for step frequencies `weights`.

    `weights` is indexed by [batch, context]. The batches are split into tiers. Each tier is padded
    to its largest batch, and has separate context sizes up to the longest. For the first j batches
    and k buckets, with c(i, j, n) the cost of n context sizes for the tier from i to j,
    cost(j, k) = min over i < j and n <= k of cost(i, k - n) + batch j x c(i, j, n).
    """
    tiers = list(combinations(range(len(batch_sizes) + 1), 2))
    tier_weights = np.array([weights[i:j].sum(axis=0) for i, j in tiers])
    optimizer = BucketOptimizer(contexts, tier_weights, bucket_count)
    cost = np.full((len(batch_sizes) + 1, bucket_count + 1), np.inf)
    cost[0] = 0
    last_tier = np.zeros(cost.shape, dtype=int)
    last_count = np.zeros(cost.shape, dtype=int)
    size_counts = np.arange(1, optimizer.costs.shape[1] + 1)
    remaining = np.arange(bucket_count + 1)[:, None] - size_counts
    for row, (i, j) in enumerate(tiers):
        tier_costs = batch_sizes[j - 1] * optimizer.costs[row]
        candidates = np.where(remaining >= 0, cost[i, remaining] + tier_costs, np.inf)
        is_better = candidates.min(axis=1) < cost[j]
        cost[j, is_better] = candidates.min(axis=1)[is_better]
        last_tier[j, is_better] = row
        last_count[j, is_better] = size_counts[candidates.argmin(axis=1)][is_better]

    buckets, j = [], len(batch_sizes)
    while j:
        row, size_count = last_tier[j, bucket_count], last_count[j, bucket_count]
        buckets += [
            Bucket(int(batch_sizes[j - 1]), seq) for seq in optimizer.get_sizes(row, size_count)
        ]
        j, bucket_count = tiers[row][0], bucket_count - size_count
    return tuple(sorted(buckets))


def build_linear_buckets(config: BucketConfig, limits: PlanLimits) -> tuple[BucketPlan, list[str]]:
    """Return the buckets of each phase's grid whose `token_count` is within `max_num_tokens`."""
    budget, buckets, notes = limits.max_num_tokens, {}, []
    for phase, grid in build_bucket_grids(config, limits).items():
        buckets[phase] = tuple(bucket for bucket in grid if bucket.token_count <= budget)
        if not buckets[phase]:
            raise InputError(
                f"llm_api_options.max_num_tokens: {budget} admits no {phase} bucket. The smallest, "
                f"{grid[0]}, needs {grid[0].token_count}. Raise it to that, or lower "
                f"buckets.{phase}.",
                "llm_api_options.max_num_tokens",
            )
        if dropped_count := len(grid) - len(buckets[phase]):
            notes.append(
                f"{dropped_count} of {len(grid)} {phase} buckets are dropped: their batch x seq "
                f"exceeds max_num_tokens {budget}."
            )
    return BucketPlan(buckets["prompt"], buckets["decode"]), notes


def build_bucket_grids(config: BucketConfig, limits: PlanLimits) -> dict[str, list[Bucket]]:
    """Return each phase's buckets in ascending order, before the budget is applied."""
    prompt, decode, batch = config.prompt, config.decode, limits.max_batch_size
    return {
        "prompt": _build_phase_grid(
            "prompt", prompt.batch or (1, 32, min(batch, 64)), prompt.seq or (128, 128, 1024)
        ),
        "decode": _build_phase_grid(
            "decode", decode.batch or (1, 128, batch), decode.seq or (128, 128, 2048)
        ),
    }


def _build_phase_grid(phase: str, batch: BucketRange, seq: BucketRange) -> list[Bucket]:
    batches, seqs = _expand_axis(f"{phase}.batch", batch), _expand_axis(f"{phase}.seq", seq)
    if len(batches) * len(seqs) > MAX_GRID_SIZE:
        raise _build_grid_size_error(phase)
    return [Bucket(*pair) for pair in product(batches, seqs)]


def _expand_axis(field: str, axis: BucketRange) -> list[int]:
    """Return min x 2^n for the values below the step, then every multiple of the step."""
    minimum, step, maximum = axis
    if minimum > maximum:
        message = f"buckets.{field}: {list(axis)} should be [min, step, max], with min <= max."
        raise InputError(message, f"buckets.{field}")
    if maximum // step > MAX_GRID_SIZE:
        raise _build_grid_size_error(field)
    doublings = (minimum << power for power in range(step.bit_length()))
    return [*(n for n in doublings if n < step and n <= maximum), *range(step, maximum + 1, step)]


def _build_grid_size_error(field: str) -> InputError:
    message = f"buckets.{field}: generates over {MAX_GRID_SIZE} buckets. Use a larger step."
    return InputError(message, f"buckets.{field}")


def estimate_padding(
    inputs: PlanInputs,
    step_model: DecodeStepModel,
    limits: PlanLimits,
    graphs: GraphPlan | None,
    buckets: BucketPlan | None,
) -> PaddingFractions:
    if buckets:
        if shapes := buckets.gaudi_prompt_buckets:
            prompt = compute_prompt_padding(simulate_prefill(inputs, step_model, limits), shapes)
        else:
            prompt = _estimate_prompt_padding(step_model.distributions.isl, buckets.prompt)
        return PaddingFractions(prompt, _estimate_decode_padding(step_model, buckets.decode))
    if graphs:
        fraction = compute_padding_fraction(step_model.estimate_batch_sizes(), graphs.sizes)
        return PaddingFractions(graphs=fraction * graphs.uses_padding)
    return PaddingFractions()


def _estimate_prompt_padding(prompts: Distribution, buckets: tuple[Bucket, ...]) -> float:
    """Assume one prompt in each step, split at the longest bucket."""
    chunks = compute_chunk_lengths(prompts, max(bucket.seq_len for bucket in buckets))
    padded = _compute_padded_tokens(buckets, np.array([1]), chunks.lengths)[0]
    return 1 - chunks.mean / float(padded @ chunks.weights)


def _estimate_decode_padding(step_model: DecodeStepModel, buckets: tuple[Bucket, ...]) -> float:
    """Measure the padding in batch x context tokens, which is what attention reads."""
    shortest, longest = step_model.min_context, step_model.distributions.max_sequence_length
    batch_edges, context_edges = np.array(buckets).T
    batches = _compute_cell_bounds(1, step_model.max_batch_size, batch_edges)
    contexts = _compute_cell_bounds(shortest, longest, context_edges)
    weights = step_model.compute_cell_weights(batches, contexts)
    unpadded = np.outer(_compute_midpoints(1, batches), _compute_midpoints(shortest, contexts))
    padded = _compute_padded_tokens(buckets, batches, contexts)
    padded = np.where(padded < np.inf, padded, unpadded)
    return 1 - float((unpadded * weights).sum() / (padded * weights).sum())


def _compute_cell_bounds(minimum: int, maximum: int, edges: IntArray) -> IntArray:
    points = generate_grid_points(minimum, maximum, _CELLS_PER_AXIS)
    return np.union1d(points, edges.clip(minimum, maximum))


def _compute_midpoints(minimum: int, ends: IntArray) -> FloatArray:
    return np.asarray((np.append(minimum, ends[:-1] + 1) + ends) / 2)


def _compute_padded_tokens(
    buckets: tuple[Bucket, ...], batches: IntArray, seqs: IntArray
) -> FloatArray:
    """Return `find_smallest_bucket().token_count` for a grid of shapes; infinity if none fits."""
    batch, seq = np.array(buckets).T
    # Write each bucket to the last cell that it covers, then propagate the minimum in reverse.
    tokens = np.full((len(batches) + 1, len(seqs) + 1), np.inf)
    last = np.searchsorted(batches, batch, "right"), np.searchsorted(seqs, seq, "right")
    np.minimum.at(tokens, last, batch * seq)
    minima = np.minimum.accumulate(np.minimum.accumulate(tokens[::-1, ::-1], axis=0), axis=1)
    return minima[::-1, ::-1][1:, 1:]
