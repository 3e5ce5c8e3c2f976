"""The subset of OpenAI's completion and chat requests that greedy decoding supports."""

from typing import Annotated, Any

import msgspec

from harness.embedded.codec import TextCodec
from harness.embedded.config import EngineConfig, PositiveInt
from harness.embedded.scheduler import SequenceState
from harness.errors import InputError

# Unsupported fields that affect the output, each with the value at which it has no effect.
_NO_OP_VALUES: dict[str, Any] = {
    "temperature": 0,
    "n": 1,
    "best_of": 1,
    "stop": [],
    "stop_token_ids": [],
    "min_tokens": 0,
    "echo": False,
    "logit_bias": {},
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "tools": [],
    "response_format": {"type": "text"},
}
_LogprobCount = Annotated[int, msgspec.Meta(ge=0, le=20)]


class TextPart(msgspec.Struct):
    text: str


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[TextPart]

    def to_dict(self) -> dict[str, str]:
        parts = [TextPart(self.content)] if isinstance(self.content, str) else self.content
        return {"role": self.role, "content": "".join(part.text for part in parts)}


class StreamOptions(msgspec.Struct):
    include_usage: bool = False


class CompletionRequest(msgspec.Struct):
    model: str | None = None
    prompt: str | list[int] | None = None
    messages: list[ChatMessage] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    logprobs: bool | _LogprobCount | None = None
    """A count in a completion request. A chat request sends true, and `top_logprobs`."""
    top_logprobs: _LogprobCount | None = None

    @property
    def top_logprob_count(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return (self.top_logprobs or 0) if self.logprobs else None
        return self.logprobs


def parse_request(body: bytes) -> CompletionRequest:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
        request = msgspec.convert(fields, CompletionRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The body is not a valid request: {error}.") from None
    for name, no_op_value in _NO_OP_VALUES.items():
        if fields.get(name) not in (None, no_op_value):
            raise InputError(
                f"{name} is not supported: this engine returns one greedy text completion. "
                f"Omit it, or send {msgspec.json.encode(no_op_value).decode()}."
            )
    return request


def build_sequence(
    request: CompletionRequest,
    codec: TextCodec,
    config: EngineConfig,
    vocab_size: int,
    *,
    is_chat: bool,
) -> SequenceState:
    if is_chat:
        messages = [message.to_dict() for message in request.messages or ()]
        prompt = codec.encode_chat(messages) if messages else []
    else:
        raw_prompt = request.prompt or []
        prompt = codec.encode_text(raw_prompt) if isinstance(raw_prompt, str) else raw_prompt
    if not prompt:
        raise InputError(f"{'messages' if is_chat else 'prompt'} is missing or empty.")
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < vocab_size:
            raise InputError(f"Token id {token} is outside the vocabulary, 0 to {vocab_size - 1}.")
    available_tokens = config.max_seq_len - len(prompt)
    default_max_tokens = max(1, available_tokens if is_chat else min(16, available_tokens))
    max_tokens = request.max_completion_tokens or request.max_tokens or default_max_tokens
    if max_tokens > available_tokens:
        raise InputError(
            f"The prompt's {len(prompt)} tokens and max_tokens={max_tokens} exceed the context of "
            f"{config.max_seq_len}. Reduce them, or raise llm_api_options.max_seq_len."
        )
    if len(prompt) > config.max_num_tokens and not config.chunked_prefill:
        raise InputError(
            f"The prompt's {len(prompt)} tokens exceed max_num_tokens={config.max_num_tokens}. "
            "Raise llm_api_options.max_num_tokens, or set enable_chunked_prefill: true."
        )
    stop_tokens = frozenset() if request.ignore_eos else codec.eos_tokens
    return SequenceState(prompt, max_tokens, stop_tokens, request.top_logprob_count)
