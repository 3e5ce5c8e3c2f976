"""Decide whether a server's responses match their reference."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from harness.correctness.divergence import (
    compute_divergence,
    compute_text_divergence,
    has_wrong_text,
)
from harness.correctness.responses import Response
from harness.printable import truncate_text
from harness.results.result import Output, OutputCheck, OutputDifference, Outputs

NO_REFERENCE = "no reference yet"
TEXT_ONLY = "text only, without log-probabilities"
MAX_TEXT_DIVERGENCE = 0.5
_MAX_DIFFERENCES = 5
_MAX_PROMPT_LENGTH = 160


class _Comparison(NamedTuple):
    response: Response
    expected: Output
    actual: Output
    divergence: float

    @property
    def has_logprobs(self) -> bool:
        return bool(self.expected.tokens and self.actual.tokens)


def evaluate_responses(
    responses: Sequence[Response], reference: Outputs, max_divergence: float
) -> OutputCheck:
    """Return the check, with the `outputs` that are fit to become a reference."""
    if invalid := [response for response in responses if not response.is_finite]:
        problem = "have log-probabilities that are not finite"
        return _build_failure(invalid, responses, reference, problem)
    failed = [response for response in responses if response.output is None]
    if any(response.prompt.id in reference for response in failed):
        return _build_failure(failed, responses, reference, "are errors")
    outputs = {r.prompt.id: r.output for r in reversed(responses) if r.output}
    failure = [f"a request failed: {response.error}" for response in failed[:1]]
    if not outputs:
        return OutputCheck(reason=failure[0])
    check = _compare_responses(responses, reference, max_divergence)
    if _compare_responses(responses, outputs, max_divergence).status == "mismatch":
        outputs, failure = {}, ["equal prompts had different outputs"]
    reason = "; ".join(filter(None, (check.reason, *failure)))
    return check.replace(reason=reason, outputs=dict(sorted(outputs.items())))


def _compare_responses(
    responses: Sequence[Response], reference: Outputs, max_divergence: float
) -> OutputCheck:
    comparisons = [
        _compare_output(response, expected, response.output)
        for response in responses
        if (expected := reference.get(response.prompt.id))
        and response.output
        and response.output is not expected
    ]
    if not comparisons:
        return OutputCheck(reason=NO_REFERENCE)
    with_logprobs = [item for item in comparisons if item.has_logprobs]
    text_only = [item for item in comparisons if not item.has_logprobs]
    divergence = max((item.divergence for item in with_logprobs), default=None)
    check = OutputCheck(status="match", reason=TEXT_ONLY * bool(text_only), divergence=divergence)
    if wrong := [item for item in with_logprobs if item.divergence > max_divergence]:
        problem = (
            f"differ from the reference: their log-probabilities by up to {divergence:.3g}, "
            f"where output_check.max_divergence={max_divergence:g}"
        )
    elif wrong := [item for item in with_logprobs if has_wrong_text(item.expected, item.actual)]:
        problem = "have the reference's tokens, but another text"
    elif text_only and fmean(item.divergence for item in text_only) > MAX_TEXT_DIVERGENCE:
        wrong = [item for item in text_only if item.divergence]
        problem = f"differ from the reference ({TEXT_ONLY})"
    else:
        return check
    wrong.sort(key=lambda item: -item.divergence)
    failure = _build_failure([item.response for item in wrong], responses, reference, problem)
    return failure.replace(divergence=divergence)


def _compare_output(response: Response, expected: Output, actual: Output) -> _Comparison:
    compute = compute_divergence if expected.tokens and actual.tokens else compute_text_divergence
    return _Comparison(response, expected, actual, compute(expected, actual))


def _build_failure(
    wrong: Sequence[Response], responses: Sequence[Response], reference: Outputs, problem: str
) -> OutputCheck:
    """`wrong` starts with the worst response."""
    differences: dict[str, OutputDifference] = {}
    for prompt, output, error, _ in wrong:
        if len(differences) < _MAX_DIFFERENCES and prompt.id not in differences:
            expected, actual = reference.get(prompt.id), output or Output(text=error)
            has_logprobs = actual.tokens and expected and expected.tokens
            differences[prompt.id] = OutputDifference(
                prompt=truncate_text(prompt.text, _MAX_PROMPT_LENGTH),
                expected=expected,
                actual=actual,
                divergence=compute_divergence(expected, actual)
                if expected and has_logprobs
                else None,
            )
    reason = f"{len(wrong)} of {len(responses)} responses {problem}"
    return OutputCheck(status="mismatch", reason=reason, differences=tuple(differences.values()))
