"""One streamed completion: its token events, their arrival times and the reported usage."""

import json
import math
from array import array
from typing import Any

import msgspec

from harness.load.sse import ServerError, StreamError

_MAX_USAGE_TOKENS = 2**40
_MIN_STEP_S = 0.002
_DECODE_ERRORS = (ValueError, RecursionError, msgspec.DecodeError)


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _CompletionEvent(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None


_decode_event = msgspec.json.Decoder(_CompletionEvent).decode


def _decode_event_leniently(data: bytes) -> _CompletionEvent:
    """Also accept engine output that msgspec rejects: invalid UTF-8, lone surrogates and NaN."""
    try:
        return _decode_event(data)
    except _DECODE_ERRORS:
        text = data.decode(errors="replace")
    try:
        return msgspec.convert(json.loads(text), _CompletionEvent)
    except _DECODE_ERRORS:
        raise StreamError(f"an event is not a completion chunk: {text}") from None


def _validate_token_count(count: int | None) -> int | None:
    if count is not None and not 0 <= count < _MAX_USAGE_TOKENS:
        raise StreamError(f"the usage reports an invalid token count: {count}")
    return count


def _join_call_text(delta: _Delta) -> str:
    """Return the generated text of a delta with tool calls: without their ids, types and keys."""
    functions = [call.function for call in delta.tool_calls or ()]
    texts = [f"{call.name or ''}{call.arguments or ''}" for call in functions if call]
    return "".join([delta.content or "", *texts])


class TokenStream:
    """Accumulates the events of one response with their arrival times."""

    def __init__(self, requested_tokens: int) -> None:
        self.text = bytearray()
        self.first_answer_s: float | None = None
        """The arrival time of the first text that is not reasoning."""
        self.done_s: float | None = None
        self.finish_reason: str | None = None
        self.prompt_tokens: int | None = None
        self.completion_tokens: int | None = None
        self.cached_tokens: int | None = None
        self._requested_tokens = requested_tokens
        self._token_times_s = array("d")
        """Events with text, or whose running usage grew."""
        self._empty_times_s = array("d")
        self._null_times_s = array("d")
        """Events with a null text or a usage of 0, which may also be keep-alive events."""
        self._empty_finish_s: float | None = None
        self._count_before_finish: int | None = None
        """The running usage before the finish event."""

    @property
    def last_progress_s(self) -> float:
        """The arrival time of the latest event that may contain a token."""
        return max([-math.inf, *self._token_times_s[-1:], *self._empty_times_s[-1:]])

    def add_events(self, events: list[bytes], times_s: list[float]) -> None:
        # Exclude [DONE] and the finish and usage events before it, which would fail the fast path.
        text_count = max(0, len(events) - 3) if events[-1:] == [b"[DONE]"] else len(events)
        if not self._try_add_text_events(events[:text_count], times_s[:text_count]):
            text_count = 0
        for index in range(text_count, len(events)):
            self._add_event(events[index], times_s[index])
        if len(self._token_times_s) + len(self._empty_times_s) > 2 * self._requested_tokens + 256:
            raise StreamError(f"the stream far exceeds max_tokens={self._requested_tokens}")

    def _try_add_text_events(self, events: list[bytes], times_s: list[float]) -> bool:
        """Fast path (2x): add `events` and return True if all contain only answer text."""
        try:
            texts = [
                (choice.delta.content if choice.delta else choice.text) or ""
                for event in map(_decode_event, events)
                if event.choices
                and not (event.usage or event.error or (choice := event.choices[0]).finish_reason)
            ]
        except _DECODE_ERRORS:
            return False
        if not texts or len(texts) < len(events) or not all(texts):
            return False
        self._token_times_s.fromlist(times_s)
        self.text += "".join(texts).encode()
        if self.first_answer_s is None:
            self.first_answer_s = times_s[0]
        return True

    def _add_event(self, data: bytes, now_s: float) -> None:
        if data.strip() == b"[DONE]":
            self.done_s = now_s
        elif data.strip():
            event = _decode_event_leniently(data)
            if event.error or (event.message and not event.choices):
                raise ServerError(data)
            if event.choices:
                self._add_choice(event.choices[0], event.usage, now_s)
            if event.usage:
                self._add_usage(event.usage)

    def _add_choice(self, choice: _Choice, usage: _Usage | None, now_s: float) -> None:
        answer = text = choice.text
        if delta := choice.delta:
            answer = _join_call_text(delta) if delta.tool_calls else delta.content
            reasoning = delta.reasoning or delta.reasoning_content
            text = reasoning + (answer or "") if reasoning else answer
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            if self.finish_reason in ("error", "abort"):
                raise StreamError(f"the server reported finish_reason {self.finish_reason}")
        if text:
            self._token_times_s.append(now_s)
            self.text += text.encode("utf-8", "replace")
            if self.first_answer_s is None and answer:
                self.first_answer_s = now_s
        elif choice.finish_reason:
            self._empty_finish_s, self._count_before_finish = now_s, self.completion_tokens
        elif usage and self._is_running_usage(usage):
            if (usage.completion_tokens or 0) > (self.completion_tokens or 0):
                self._token_times_s.append(now_s)
        elif not (delta and delta.role):
            (self._null_times_s if text is None or usage else self._empty_times_s).append(now_s)

    def _is_running_usage(self, usage: _Usage) -> bool:
        """Return False for the total at the end, and for a placeholder of 0 tokens."""
        is_total = self.finish_reason or (self._token_times_s and not self.completion_tokens)
        return bool(usage.completion_tokens) and not is_total

    def _add_usage(self, usage: _Usage) -> None:
        self.prompt_tokens = _validate_token_count(usage.prompt_tokens) or self.prompt_tokens
        self.completion_tokens = _validate_token_count(usage.completion_tokens)
        if usage.prompt_tokens_details:
            self.cached_tokens = _validate_token_count(usage.prompt_tokens_details.cached_tokens)

    def compute_chunk_times_s(self) -> "array[float]":
        """Return the arrival time of each token chunk. Call after the stream has ended.

        An event without text may be a token (an EOS, part of a character, or text that a
        parser holds back) or only framing. Without a running usage, it counts only if the server
        generated more tokens than there are events with text.
        """
        token_count = self.completion_tokens
        if token_count is None:
            token_count = self._requested_tokens if self.finish_reason == "length" else 0
        missing_count = token_count - len(self._token_times_s)
        empty_times_s = sorted(self._empty_times_s + self._null_times_s)
        finish_count = self._empty_finish_s is not None
        if not finish_count < missing_count <= len(empty_times_s) + finish_count:
            # Null events are held-back steps only if there is one for each missing token.
            empty_times_s = list(self._empty_times_s)
        empty_times_s = empty_times_s[-missing_count:] if missing_count > 0 else []
        times_s = self._token_times_s
        if empty_times_s:
            times_s = array("d", sorted([*times_s, *empty_times_s]))
        finish_s = None if self._count_before_finish == token_count else self._empty_finish_s
        if finish_s is not None and _has_trailing_tokens(finish_s, times_s, token_count):
            return times_s + array("d", [finish_s])
        return times_s


def _has_trailing_tokens(finish_s: float, times_s: "array[float]", token_count: int) -> bool:
    """Return whether a finish event without text represents the last tokens.

    If several tokens are unaccounted for, earlier chunks may have contained them, and the finish
    event then follows immediately. If it arrives a step later, the last tokens had no text.
    """
    missing_count = token_count - len(times_s)
    if missing_count <= 1 or not times_s:
        return missing_count == 1
    step_s = (times_s[-1] - times_s[0]) / (token_count - 1)
    return finish_s - times_s[-1] > max(step_s, _MIN_STEP_S)
