"""Check that the measured workload is the requested one."""

import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from harness.errors import EngineError
from harness.load.records import Records
from harness.measurement.aggregation import RowArray
from harness.measurement.timing_error import describe_timing_error
from harness.results.result import MetricValues
from harness.spec.recipe import Recipe

_BOUNDARY_TOKENS = 2
"""A chat template can merge or trim one token at each end of the message."""
_ESTIMATE_TOLERANCE = 0.2
_RANDOM_PREFIX_TOKENS = 3
"""Unrelated prompts can begin with the same few tokens."""
_MAX_UNPLANNED_HIT_RATE = 0.01
_MAX_REPORTED_ERRORS = 3


def count_added_tokens(probe: Records, remedies: Sequence[str] = ()) -> int:
    """Return the number of tokens that the server adds to every prompt (chat template or BOS).

    If no request succeeded, raise EngineError with `remedies` after the server's message.
    """
    rows = probe.successful_rows
    if probe.abort_reason:
        raise EngineError(probe.abort_reason)
    if not len(rows):
        summary = f"The probe request failed: {_summarize_errors([probe])}"
        raise EngineError(" ".join([summary, *remedies]))
    return max(0, int(statistics.median_high(rows["input_tokens"] - rows["asked_input_tokens"])))


def find_validation_errors(
    rounds: Sequence[Records], metrics: MetricValues, recipe: Recipe, added_tokens: int
) -> list[str]:
    rows = np.concatenate([records.successful_rows for records in rounds])
    errors = [
        next((records.abort_reason for records in rounds if records.abort_reason), None),
        _check_request_failures(rounds, len(rows)),
        _check_output_lengths(rows, recipe),
        _check_input_lengths(rows, recipe, added_tokens),
        _check_cache_hits(rows, metrics, added_tokens),
        _check_shape_misses(metrics),
        describe_timing_error(rounds, metrics),
    ]
    return [error for error in errors if error]


def build_measurement_notes(rounds: Sequence[Records], added_tokens: int) -> list[str]:
    rows = np.concatenate([records.rows for records in rounds])
    notes = []
    if added_tokens:
        notes.append(
            f"The server adds {_format_count(added_tokens, 'token')} to each prompt "
            "(a chat template or BOS). The input counts include that."
        )
    for column, template in (
        ("output_estimated", "Output tokens are estimated from the text for {} without usage."),
        ("input_estimated", "Input tokens are the client's count for {} without usage."),
        ("resent", "Resent because the server had closed a keep-alive connection: {}."),
    ):
        if count := int(rows[column].sum()):
            notes.append(template.format(_format_count(count, "request")))
    return notes


def describe_slo_violation(metrics: MetricValues, recipe: Recipe) -> str | None:
    slo, attainment = recipe.benchmark.slo, metrics.get("slo_attainment")
    if slo is None or attainment is None or attainment >= slo.attainment:
        return None
    limits = ", ".join(f"{name} {limit:g}" for name, limit in slo.limits.items())
    return (
        f"{100 * attainment:.4g}% of the requests met the SLO ({limits}), "
        f"and {100 * slo.attainment:g}% must."
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _summarize_errors(rounds: Sequence[Records]) -> str:
    counts = Counter(error for records in rounds for error in records.errors.values())
    if len(counts) == 1:
        return next(iter(counts)).rstrip(".") + "."
    summaries = [f"{error} ({count})" for error, count in counts.most_common(_MAX_REPORTED_ERRORS)]
    return "; ".join(summaries + ["and others"] * (len(counts) > _MAX_REPORTED_ERRORS)) + "."


def _check_request_failures(rounds: Sequence[Records], ok_count: int) -> str | None:
    if failed_count := sum(len(records.errors) for records in rounds):
        summary = f"{failed_count} of {_format_count(failed_count + ok_count, 'request')} failed"
        is_cause_reported = any(records.abort_reason for records in rounds)
        return f"{summary}." if is_cause_reported else f"{summary}: {_summarize_errors(rounds)}"
    return None if ok_count else "No request was sent."


def _check_output_lengths(rows: RowArray, recipe: Recipe) -> str | None:
    requested = rows["asked_output_tokens"]
    deviation = np.abs(rows["output_tokens"] - requested)
    # Tokenization rarely round-trips, so check an estimate by its chunk count or finish reason.
    is_close = deviation <= np.maximum(_ESTIMATE_TOLERANCE * requested, _BOUNDARY_TOKENS)
    is_plausible = (rows["chunks"] == requested) | ((rows["hit_length"] == 1) & is_close)
    mismatches = rows[(deviation > 0) & ~((rows["output_estimated"] == 1) & is_plausible)]
    if not len(mismatches):
        return None
    actual, expected = mismatches[0]["output_tokens"], mismatches[0]["asked_output_tokens"]
    if actual > expected:
        remedy = "The server exceeded max_tokens."
    elif mismatches[0]["hit_length"]:
        remedy = "The server truncated the output: check its context length."
    elif not recipe.benchmark.extra_body.get("ignore_eos", True):
        remedy = (
            "The server stopped early, since benchmark.extra_body disables ignore_eos. Lower "
            f"--osl, or pass --set benchmark.extra_body.min_tokens={expected:.0f} if it accepts it."
        )
    else:
        remedy = "The server stopped early: check that it honours ignore_eos."
    return (
        f"{len(mismatches)} of {_format_count(len(rows), 'request')} got a different number of "
        f"output tokens than requested, such as {actual:.0f} for {expected:.0f}. {remedy}"
    )


def _check_input_lengths(rows: RowArray, recipe: Recipe, added_tokens: int) -> str | None:
    tolerance = _BOUNDARY_TOKENS if recipe.benchmark.endpoint == "chat" else 0
    deviation = np.abs(rows["input_tokens"] - rows["asked_input_tokens"] - added_tokens)
    mismatches = rows[(deviation > tolerance) & (rows["input_estimated"] == 0)]
    if not len(mismatches):
        return None
    return (
        f"The server counted a different number of input tokens than was sent in {len(mismatches)} "
        f"of {_format_count(len(rows), 'request')}, such as {mismatches[0]['input_tokens']:.0f} "
        f"for {mismatches[0]['asked_input_tokens'] + added_tokens:.0f}. Check that the tokenizer "
        "is the server's, and that it does not truncate prompts."
    )


def _check_cache_hits(rows: RowArray, metrics: MetricValues, added_tokens: int) -> str | None:
    if not len(rows):
        return None
    total_tokens = rows["input_tokens"].sum()
    allowed_hits = rows["shared_tokens"] + added_tokens + _RANDOM_PREFIX_TOKENS
    if np.isnan(rows["cached_tokens"]).all():
        excess_rate = metrics.get("cache_hit_rate", 0) - allowed_hits.sum() / total_tokens
    else:
        excess_rate = np.nansum(np.maximum(rows["cached_tokens"] - allowed_hits, 0)) / total_tokens
    if excess_rate <= _MAX_UNPLANNED_HIT_RATE:
        return None
    return (
        f"{excess_rate:.0%} of the input tokens were unplanned hits in the server's prefix cache. "
        "Disable the cache, restart the server, or change benchmark.seed."
    )


def _check_shape_misses(metrics: MetricValues) -> str | None:
    if miss_count := int(metrics.get("shape_misses", 0)):
        return (
            f"{_format_count(miss_count, 'step')} ran outside the planned shapes. "
            "Widen the buckets, or use strategy: fitted."
        )
    return None
