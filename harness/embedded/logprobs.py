"""The log-probabilities of generated tokens, and their two formats in OpenAI's API."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from harness.embedded.scheduler import SequenceChunk, TopLogprobs


def record_logprobs(chunks: Sequence[SequenceChunk], logits: Tensor, tokens: Sequence[int]) -> None:
    """Append to the `logprobs` of each sequence that requested them and generated a token."""
    for row, (sequence, _, end) in enumerate(chunks):
        if sequence.top_logprob_count is not None and end == len(sequence.tokens):
            logprobs = logits[row].float().log_softmax(-1)
            values, indices = logprobs.topk(min(sequence.top_logprob_count, len(logprobs)))
            alternatives = list(zip(indices.tolist(), values.tolist(), strict=True))
            token = tokens[row]
            sequence.logprobs.append(TopLogprobs(token, logprobs[token].item(), alternatives))


def format_chat_logprobs(
    positions: Sequence[TopLogprobs], decode_token: Callable[[int], str]
) -> dict[str, Any]:
    def format_token(token: int, logprob: float) -> dict[str, Any]:
        text = decode_token(token)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    content = [
        format_token(token, logprob) | {"top_logprobs": [format_token(*pair) for pair in top]}
        for token, logprob, top in positions
    ]
    return {"content": content}


def format_completion_logprobs(
    positions: Sequence[TopLogprobs], decode_token: Callable[[int], str]
) -> dict[str, Any]:
    """Of two tokens with the same text, `top_logprobs` keeps the more probable one."""
    top_logprobs: list[dict[str, float]] = [{} for _ in positions]
    for position, logprobs in zip(positions, top_logprobs, strict=True):
        for token, logprob in position.alternatives:
            logprobs.setdefault(decode_token(token), logprob)
    return {
        "tokens": [decode_token(position.token) for position in positions],
        "token_logprobs": [position.logprob for position in positions],
        "top_logprobs": top_logprobs,
    }
