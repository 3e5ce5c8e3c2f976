"""Parse the text and the log-probabilities of a completion or chat response."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from pydantic import BaseModel

from harness.correctness.prompts import COMPARED_TOKEN_COUNT, Prompt
from harness.load.sse import ServerError, SseParser, StreamError
from harness.results.result import GeneratedToken, Output

TOP_LOGPROB_COUNT = 5
"""The maximum of OpenAI's completions API."""
_CLAMPED_INFINITY = -9999
"""vLLM returns this for minus infinity, and llama.cpp a lower number."""
_DECIMALS = 3


class Response(NamedTuple):
    prompt: Prompt
    output: Output | None
    """None if the request failed."""
    error: str = ""
    is_finite: bool = True


class _TokenLogprob(BaseModel):
    token: str
    logprob: float | None
    """JSON has no NaN, so most servers send null."""
    top_logprobs: list["_TokenLogprob"] | None = None


class _Logprobs(BaseModel):
    """The chat API sets `content`, as llama.cpp does for completions too."""

    content: list[_TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def iterate_positions(self) -> Iterator[_TokenLogprob]:
        yield from self.content or ()
        columns = self.tokens or (), self.token_logprobs or (), self.top_logprobs or repeat(None)
        for token, logprob, top in () if self.content else zip(*columns, strict=False):
            if logprob is None and top is None:  # This format's way to omit a position.
                return
            alternatives = [_TokenLogprob(token=k, logprob=v) for k, v in (top or {}).items()]
            yield _TokenLogprob(token=token, logprob=logprob, top_logprobs=alternatives)


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None

    def join_text(self) -> str:
        message = self.message or self.delta or _Message(content=self.text)
        return (message.reasoning or message.reasoning_content or "") + (message.content or "")


class _Completion(BaseModel):
    choices: list[_Choice] = []


def parse_response(prompt: Prompt, body: bytes) -> Response:
    """Parse a completion, also from a server that always streams, or raise ServerError."""
    try:
        events, _ = SseParser().parse_events([body + b"\n\n"], [0])
        completions = [_parse_completion(data) for data in events or [body] if data != b"[DONE]"]
    except (ValueError, RecursionError, StreamError):
        completions = []
    if not (choices := [choice for item in completions for choice in item.choices[:1]]):
        raise ServerError(body, "the response is not a completion")
    text = "".join(choice.join_text() for choice in choices)
    positions = [p for c in choices if c.logprobs for p in c.logprobs.iterate_positions()]
    if not all(map(_is_finite, positions)):
        return Response(prompt, Output(text=text), is_finite=False)
    return Response(prompt, Output(text=text, tokens=tuple(_convert_positions(positions))))


def build_token(text: str, alternatives: Sequence[tuple[str, float]]) -> GeneratedToken:
    """Of two alternatives with the same text, keep the more probable one."""
    top: dict[str, float] = {}
    for token, logprob in sorted(alternatives, key=lambda pair: -pair[1])[:TOP_LOGPROB_COUNT]:
        top.setdefault(token, round(max(logprob, _CLAMPED_INFINITY), _DECIMALS))
    return GeneratedToken(text=text, top=top)


def _parse_completion(data: bytes) -> _Completion:
    fields: Any = json.loads(data.decode(errors="replace"))  # Unlike msgspec, it accepts NaN.
    return _Completion.model_validate(fields)


def _is_finite(position: _TokenLogprob) -> bool:
    values = [item.logprob for item in (position, *(position.top_logprobs or ()))]
    is_finite = all(value is not None and math.isfinite(value) for value in values)
    return is_finite and (position.logprob or 0) > _CLAMPED_INFINITY


def _convert_positions(positions: Sequence[_TokenLogprob]) -> Iterator[GeneratedToken]:
    """Stop at a position without alternatives, such as a draft token of llama.cpp."""
    for position in positions[:COMPARED_TOKEN_COUNT]:
        if not position.top_logprobs:
            return
        alternatives = [(item.token, item.logprob or 0) for item in position.top_logprobs]
        yield build_token(position.token, alternatives)
