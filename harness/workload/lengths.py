"""Input and output lengths: their distributions, and seeded sampling from them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.models.hub import read_context_length
from harness.models.references import get_model_reference
from harness.spec.case import Case
from harness.spec.recipe import Recipe
from harness.spec.section import MAX_TOKENS
from harness.workload.context_limit import ContextLimit
from harness.workload.datasets import read_dataset
from harness.workload.distributions import Distribution, LengthDistributions
from harness.workload.traces import read_trace
from harness.workload.vocabulary import has_model_reference
from harness.workload.workload import compute_configured_count

TRUNCATION_STDEVS = 3
"""Normal lengths lie within this many standard deviations of their mean."""

_STRATUM_COUNT = 128
_LENGTH_RNG_STREAM = 0
_OSL_FIELD = "scenario.target_osl"


def compute_length_distributions(
    recipe: Recipe, context_limit: ContextLimit | None = None
) -> LengthDistributions:
    """Raise InputError if a request can exceed `context_limit`."""
    benchmark = recipe.benchmark
    compute_configured_count(benchmark)  # Reject too many requests before a server starts.
    if benchmark.dataset:
        records = read_dataset(benchmark.dataset, recipe, context_limit).records
        lengths = np.array([(len(row.token_ids), row.output_tokens) for row in records])
        return _build_from_rows(lengths, lambda i: records[i].source_location, context_limit)
    if benchmark.trace:
        trace = read_trace(benchmark.trace, recipe)
        return _build_from_rows(trace.lengths, trace.get_source_location, context_limit)
    distributions = _build_synthetic_distributions(recipe)
    if context_limit and distributions.max_sequence_length > context_limit.length:
        raise _build_context_error(recipe, distributions, context_limit)
    return distributions


def read_context_limit(recipe: Recipe) -> ContextLimit | None:
    """Return the context in the model's config, or None if it is unknown."""
    if has_model_reference(recipe) and (length := read_context_length(get_model_reference(recipe))):
        return ContextLimit(length, recipe.scenario.model)
    return None


def check_case_lengths(case: Case, context_limit: ContextLimit | None) -> LengthDistributions:
    """Like `compute_length_distributions`, but also reject an OSL override that no row takes."""
    recipe, dataset = case.recipe, case.recipe.benchmark.dataset
    distributions = compute_length_distributions(recipe, context_limit)
    is_overridden = case.overrides.get(_OSL_FIELD)
    if dataset and is_overridden and not read_dataset(dataset, recipe).uses_target_osl:
        raise InputError(
            f"target_osl has no effect: every row of {dataset} has an output length or an "
            "answer. Remove --osl or the override.",
            _OSL_FIELD,
        )
    return distributions


def _build_synthetic_distributions(recipe: Recipe) -> LengthDistributions:
    scenario, benchmark = recipe.scenario, recipe.benchmark
    prefix = benchmark.shared_prefix
    if mix := benchmark.mix:
        pairs = [(part.isl, part.osl) for part in mix]
        distributions = _build_from_pairs(pairs, [part.weight for part in mix])
    else:
        isl = _build_distribution(
            scenario.target_isl, benchmark.isl_stdev, benchmark.isl_range, prefix + 1
        )
        osl = _build_distribution(scenario.target_osl, benchmark.osl_stdev, benchmark.osl_range, 1)
        distributions = LengthDistributions(isl, osl, isl.max_length + osl.max_length)
    if prefix >= (min_isl := distributions.isl.min_length):
        raise InputError(
            f"benchmark.shared_prefix: {prefix} must be less than the shortest prompt's {min_isl} "
            "tokens. The prefix counts towards the ISL, so shorten it or raise the ISL.",
            "benchmark.shared_prefix",
        )
    return distributions


def _build_context_error(
    recipe: Recipe, distributions: LengthDistributions, context_limit: ContextLimit
) -> InputError:
    if recipe.benchmark.isl_stdev or recipe.benchmark.osl_stdev:
        remedy = (
            f"Lengths reach {TRUNCATION_STDEVS} standard deviations above their mean. Lower the "
            "ISL, the OSL or their standard deviations"
        )
    else:
        remedy = "Lower the ISL or the OSL"
    return InputError(
        f"The longest request takes {distributions.max_sequence_length} tokens (ISL up to "
        f"{distributions.isl.max_length}, OSL up to {distributions.osl.max_length}), but the "
        f"context length of {context_limit.source} is {context_limit.length}. "
        f"{remedy}, or use a longer context."
    )


def sample_lengths(
    recipe: Recipe, distributions: LengthDistributions, request_count: int | None
) -> Iterator[tuple[int, int]]:
    """Yield the ISL and OSL of each synthetic request, indefinitely without `request_count`."""
    rng = np.random.default_rng([_LENGTH_RNG_STREAM, recipe.benchmark.seed])
    mix = recipe.benchmark.mix
    isl, osl = distributions.isl, distributions.osl
    mix_cdf = np.cumsum(_normalize_weights([part.weight for part in mix]))
    isl_cdf, osl_cdf = np.cumsum(isl.weights), np.cumsum(osl.weights)
    for start in itertools.count(0, _STRATUM_COUNT):
        size = min(_STRATUM_COUNT, request_count - start) if request_count else _STRATUM_COUNT
        if size <= 0:
            return
        if mix:
            yield from ((mix[i].isl, mix[i].osl) for i in _sample_indices(rng, mix_cdf, size))
        else:
            isls = isl.lengths[_sample_indices(rng, isl_cdf, size)]
            osls = osl.lengths[_sample_indices(rng, osl_cdf, size)]
            yield from zip(isls.tolist(), osls.tolist(), strict=True)


def describe_reduced_stdevs(recipe: Recipe, distributions: LengthDistributions) -> Iterator[str]:
    """Yield a note for each standard deviation that truncation reduced by more than 10%."""
    for name, requested, actual in (
        ("isl_stdev", recipe.benchmark.isl_stdev, distributions.isl),
        ("osl_stdev", recipe.benchmark.osl_stdev, distributions.osl),
    ):
        stdev = math.sqrt((actual.lengths - actual.mean) ** 2 @ actual.weights)
        if stdev < 0.9 * requested:
            yield (
                f"{name} is {stdev:.3g}, not {requested:g}: to preserve the mean, lengths are "
                f"truncated to {actual.min_length}-{actual.max_length}. A mix can be wider."
            )


def _sample_indices(
    rng: np.random.Generator, cdf: NDArray[np.float64], size: int
) -> NDArray[np.intp]:
    """Sample one index per equally likely stratum, shuffled, so that all seeds do equal work."""
    quantiles = (rng.permutation(size) + rng.random(size)) / size
    return np.searchsorted(cdf[:-1], quantiles, side="right")


def _build_distribution(
    mean: int | None, stdev: float, bounds: tuple[int, int] | None, min_length: int
) -> Distribution:
    if bounds:
        lengths = np.arange(bounds[0], bounds[1] + 1)
        return Distribution(lengths, np.full(len(lengths), 1 / len(lengths)))
    assert mean is not None, "recipe validation requires a mean or bounds"
    # Truncate both tails equally: truncating only the lower one would raise the mean.
    radius = max(0, min(round(TRUNCATION_STDEVS * stdev), mean - min_length, MAX_TOKENS - mean))
    offsets = np.arange(-radius, radius + 1)
    density = np.exp(-0.5 * (offsets / stdev) ** 2) if radius else np.ones(1)
    return Distribution(mean + offsets, density / density.sum())


def _build_from_rows(
    lengths: NDArray[np.int32],
    get_source_location: Callable[[int], str],
    context_limit: ContextLimit | None,
) -> LengthDistributions:
    """`lengths` has the ISL and OSL of each row of a file."""
    totals = lengths.sum(axis=1)
    if context_limit:
        first_index = int((totals > context_limit.length).argmax())
        context_limit.check_row(get_source_location(first_index), *lengths[first_index].tolist())
    location = get_source_location(int(totals.argmax()))
    return replace(_build_from_pairs(lengths), longest_row_location=location)


def _build_from_pairs(
    pairs: Sequence[tuple[int, int]] | NDArray[np.int32], weights: Sequence[float] = ()
) -> LengthDistributions:
    table = np.array(pairs, dtype=np.int64)
    probabilities = _normalize_weights(weights or [1.0] * len(pairs))
    isl, osl = (Distribution.from_weighted_lengths(column, probabilities) for column in table.T)
    return LengthDistributions(isl, osl, int(table.sum(1).max()))


def _normalize_weights(weights: Sequence[float]) -> NDArray[np.float64]:
    # Scale first, so that the sum cannot overflow.
    scaled = np.array(weights) / max(weights, default=1)
    return np.asarray(scaled / scaled.sum())
