"""Model the shapes of a workload's engine steps, and the frequency of each."""

import math
from dataclasses import dataclass

import numpy as np

from harness.planning.bucket_optimizer import FloatArray, IntArray, downsample_lengths
from harness.planning.engine_flags import PlanInputs
from harness.spec.recipe import Recipe
from harness.workload.distributions import Distribution, LengthDistributions

CHAT_TEMPLATE_TOKENS = 128
SPECIAL_TOKENS = 8
# The fraction of a closed loop's decode steps in which the batch fills or drains.
LOCKSTEP_RAMP_FRACTION = 0.05
STAGGERED_RAMP_FRACTION = 0.25


def get_rank_concurrency(recipe: Recipe) -> int | None:
    """Return the maximum number of concurrent requests on one rank, or None if unlimited."""
    rank_count = recipe.tensor_parallel_size if recipe.llm_api_options.enable_attention_dp else 1
    return recipe.concurrency and math.ceil(recipe.concurrency / rank_count)


def get_prompt_overhead(inputs: PlanInputs) -> int:
    """Return the token count that a server may add to a prompt. It adds none to token ids."""
    benchmark = inputs.recipe.benchmark
    if benchmark.endpoint == "chat":
        return CHAT_TEMPLATE_TOKENS
    is_text = benchmark.prompts == "text" or not inputs.capabilities.accepts_token_ids
    return SPECIAL_TOKENS if is_text or (benchmark.dataset and benchmark.prompts != "ids") else 0


def add_prompt_tokens(distributions: LengthDistributions, token_count: int) -> LengthDistributions:
    """Return `distributions` with every prompt longer by `token_count`."""
    isl = Distribution(distributions.isl.lengths + token_count, distributions.isl.weights)
    max_length = distributions.max_sequence_length + token_count
    return LengthDistributions(
        isl, distributions.osl, max_length, distributions.longest_row_location
    )


def compute_chunk_lengths(prompt_lengths: Distribution, chunk_size: int) -> Distribution:
    """Return the chunk lengths of prompts that are split every `chunk_size` tokens."""
    if prompt_lengths.max_length <= chunk_size:
        return prompt_lengths
    chunk_counts, remainders = np.divmod(prompt_lengths.lengths - 1, chunk_size)
    return Distribution.from_weighted_lengths(
        np.append(remainders + 1, chunk_size),
        np.append(prompt_lengths.weights, chunk_counts @ prompt_lengths.weights),
    )


def generate_grid_points(minimum: int, maximum: int, max_count: int) -> IntArray:
    """Return at most `max_count` evenly spaced integers, including `maximum`."""
    return np.unique(np.linspace(maximum, minimum, max_count).round().astype(np.int64))


@dataclass(frozen=True)
class DecodeStepModel:
    """A model of the decode steps. It weights the fitting; coverage never depends on it."""

    distributions: LengthDistributions
    max_batch_size: int
    is_open_loop: bool

    @property
    def is_lockstep(self) -> bool:
        """In a closed loop, requests with equal outputs start and end together."""
        return not self.is_open_loop and len(self.distributions.osl.lengths) == 1

    @property
    def min_context(self) -> int:
        return min(self.distributions.isl.min_length + 1, self.distributions.max_sequence_length)

    def estimate_batch_sizes(self) -> Distribution:
        sizes = np.arange(1, self.max_batch_size + 1)
        if self.is_open_loop:
            # The batch depends on the engine's speed, so assume a log-uniform distribution.
            return Distribution(sizes, 1 / sizes / (1 / sizes).sum())
        ramp_fraction = LOCKSTEP_RAMP_FRACTION if self.is_lockstep else STAGGERED_RAMP_FRACTION
        is_full = sizes == self.max_batch_size
        return Distribution(sizes, ramp_fraction / len(sizes) + (1 - ramp_fraction) * is_full)

    def compute_cell_weights(self, batch_bounds: IntArray, context_bounds: IntArray) -> FloatArray:
        """Return the fraction of steps in each cell of a grid with these upper bounds."""
        batch_cdf = self.estimate_batch_sizes().weights.cumsum()[batch_bounds - 1]
        isl = downsample_lengths(self.distributions.isl, 128)
        request_cdf = self._compute_generated_cdf(context_bounds[None, :] - isl.lengths[:, None])
        # A step's context is the longest of its requests', and P(max of n <= c) = P(one <= c)^n.
        if self.is_lockstep:
            step_cdf = (
                np.diff(isl.weights.cumsum() ** batch_bounds[:, None], prepend=0) @ request_cdf
            )
        else:
            step_cdf = (isl.weights @ request_cdf) ** batch_bounds[:, None]
        step_cdf[:, -1] = 1
        context_weights = np.diff(step_cdf, prepend=0).clip(0)
        return np.asarray(np.diff(batch_cdf, prepend=0)[:, None] * context_weights)

    def _compute_generated_cdf(self, tokens: IntArray) -> FloatArray:
        """Return P(a request in a random decode step has generated at most `tokens` tokens)."""
        osl = self.distributions.osl
        steps = np.maximum(osl.lengths - 1, 1)
        # E[min(t, steps)] is linear between the output lengths.
        capped_means = (steps * osl.weights).cumsum() + steps * (1 - osl.weights.cumsum())
        fractions = np.append(0, capped_means / capped_means[-1])
        return np.asarray(np.interp(tokens, np.append(0, steps), fractions))
