"""The reason of a case whose output is wrong."""

import json
import math
from collections.abc import Iterator

from harness.correctness.divergence import compute_token_divergence, iterate_compared_tokens
from harness.results.result import GeneratedToken, OutputCheck, OutputDifference

_MAX_TEXT_LENGTH = 80
_SHOWN_ALTERNATIVE_COUNT = 3


def describe_mismatch(check: OutputCheck, remedy: str) -> str:
    """Show the worst difference, with the two outputs aligned."""
    difference = check.differences[0]
    expected, actual = format_outputs(difference)
    lines = [
        f"Wrong output: {check.reason}.",
        f"Prompt:   {quote_text(difference.prompt)}",
        f"Expected: {expected} (from {difference.expected.source})" if difference.expected else "",
        f"Actual:   {actual}",
        *_describe_worst_token(difference),
        remedy,
    ]
    return "\n".join(filter(None, lines))


def format_outputs(difference: OutputDifference) -> tuple[str, str]:
    """Return the expected and the actual text."""
    expected, actual = (
        quote_text(output.text[:_MAX_TEXT_LENGTH]) if output else ""
        for output in (difference.expected, difference.actual)
    )
    return expected, actual


def quote_text(text: str) -> str:
    """Make leading spaces and line breaks visible."""
    return json.dumps(text, ensure_ascii=False)


def _describe_worst_token(difference: OutputDifference) -> Iterator[str]:
    """The texts can be equal while their probabilities differ."""
    expected, actual = difference.expected, difference.actual
    if pairs := expected and list(iterate_compared_tokens(expected, actual)):
        index = max(range(len(pairs)), key=lambda index: compute_token_divergence(pairs[index]))
        for label, position in zip(("expected:", "actual:  "), pairs[index], strict=True):
            yield f"Token {index + 1}, {label} {_format_alternatives(position)}"


def _format_alternatives(position: GeneratedToken) -> str:
    descending = sorted(position.top.items(), key=lambda item: -item[1])
    return ", ".join(
        f"{quote_text(text)} {100 * math.exp(min(logprob, 0)):.3g}%"
        for text, logprob in descending[:_SHOWN_ALTERNATIVE_COUNT]
    )
