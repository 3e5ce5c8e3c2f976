"""The distance between two outputs for one prompt.

Greedy outputs of a correct engine diverge where two tokens are almost equally probable. So
log-probabilities are compared only while both outputs have the same prefix.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix
from statistics import fmean

from harness.results.result import GeneratedToken, Output

_MIN_LOGPROB = -20
_CERTAIN_LOGPROB = -0.2
_MAX_TOKEN_GAP = 2.0
"""A repetition penalty can move the greedy token about this far from the most probable one."""
_SPECIAL_TOKEN = re.compile(r"|<.+>|.*\ufffd.*", re.DOTALL)
"""Engines write a special token or a part of a character in different and ambiguous ways."""

TokenPair = tuple[GeneratedToken, GeneratedToken]


def compute_divergence(expected: Output, actual: Output) -> float:
    """Return the mean absolute difference of the top log-probabilities, in nats.

    If an output chose a token that the other finds improbable, return at least that gap, because
    a faulty sampler leaves the log-probabilities correct.
    """
    pairs = list(iterate_compared_tokens(expected, actual))
    divergence = fmean(map(compute_token_divergence, pairs))
    gap = max(_compute_gap(*pairs[-1]), _compute_gap(*reversed(pairs[-1])))
    return max(divergence, gap) if gap > _MAX_TOKEN_GAP else divergence


def iterate_compared_tokens(expected: Output, actual: Output) -> Iterator[TokenPair]:
    """Yield the positions with equal prefixes, which include the first different token."""
    for first, second in zip(expected.tokens, actual.tokens, strict=False):
        yield first, second
        # Two special tokens can have one text, but not if either is almost certain.
        is_certain = max(first.top.values()) > _CERTAIN_LOGPROB
        if first.text != second.text or (_SPECIAL_TOKEN.fullmatch(first.text) and not is_certain):
            return


def compute_token_divergence(pair: TokenPair) -> float:
    """Return a lower bound: a token outside a top list may be as probable as its last entry."""
    first, second = map(_normalize_top, pair)
    differences = [
        max(first.get(text, _MIN_LOGPROB) - _get_max_logprob(pair[1], text), 0)
        + max(second.get(text, _MIN_LOGPROB) - _get_max_logprob(pair[0], text), 0)
        for text in (first | second)
        if text
    ]
    return fmean(differences or [0])


def compute_text_divergence(expected: Output, actual: Output) -> float:
    """Return the fraction of the shorter text that follows the common prefix."""
    texts = [expected.text.strip(), actual.text.strip()]
    shortest = min(map(len, texts))
    common_length = len(commonprefix(texts))  # noqa: RUF071 - They are not paths.
    return 1 - common_length / shortest if shortest else float(any(texts))


def has_wrong_text(expected: Output, actual: Output) -> bool:
    """Return whether `actual` has the expected tokens, but its text does not consist of them."""
    tokens = [token.text for token in expected.tokens]
    if tokens != [t.text for t in actual.tokens] or any(map(_SPECIAL_TOKEN.fullmatch, tokens)):
        return False
    prefix = "".join(tokens).strip()
    return expected.text.strip().startswith(prefix) and not actual.text.strip().startswith(prefix)


def _compute_gap(first: GeneratedToken, second: GeneratedToken) -> float:
    """Return how much less probable `second` is than `first`, in the top list of `first`."""
    first_text, second_text = _normalize_token(first.text), _normalize_token(second.text)
    return _get_max_logprob(first, first_text) - _get_max_logprob(first, second_text)


def _get_max_logprob(position: GeneratedToken, normalized_text: str) -> float:
    floor = max(min(position.top.values()), _MIN_LOGPROB)
    return _normalize_top(position).get(normalized_text, floor)


def _normalize_top(position: GeneratedToken) -> dict[str, float]:
    ascending = sorted(position.top.items(), key=lambda item: item[1])
    return {_normalize_token(text): max(logprob, _MIN_LOGPROB) for text, logprob in ascending}


def _normalize_token(text: str) -> str:
    """Strip it, because some engines omit a SentencePiece token's leading space."""
    return "" if _SPECIAL_TOKEN.fullmatch(text.strip()) else text.strip()
