"""The tables of trace formats and of their optional fields."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeVar

ValueT = TypeVar("ValueT")
Container = Literal["CSV", "JSON Lines"]


class TraceFormat(NamedTuple):
    name: str
    container: Container
    distinguishing_fields: tuple[str, ...]
    """A file has the first format of its container of which it has one of these fields."""
    time_unit: Literal["ISO 8601", "s", "ms"]
    block_tokens: int | None
    """The number of tokens per hash id, or None if the format has no hash ids."""
    columns: tuple[str, str, str]
    """The fields of the arrival time, the input length and the output length."""
    descriptive_fields: tuple[str, ...] = ()
    has_variants: bool = False
    """Whether other tools write the same fields with other block sizes or time units."""

    def describe_fields(self) -> str:
        time, *lengths = self.columns
        markers = [name for name in self.distinguishing_fields[:1] if name not in self.columns]
        fields = [f"{time} ({self.time_unit})", *lengths, *markers]
        return f"{self.name}, {self.container} with {', '.join(fields)}"


TRACE_FORMATS = (
    TraceFormat(
        name="Azure",
        container="CSV",
        distinguishing_fields=("ContextTokens", "GeneratedTokens"),
        time_unit="ISO 8601",
        block_tokens=None,
        columns=("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    ),
    TraceFormat(
        name="BurstGPT",
        container="CSV",
        distinguishing_fields=("Request tokens", "Response tokens"),
        time_unit="s",
        block_tokens=None,
        columns=("Timestamp", "Request tokens", "Response tokens"),
        descriptive_fields=("Session ID", "Elapsed time", "Model", "Total tokens", "Log Type"),
    ),
    TraceFormat(
        name="Bailian",
        container="JSON Lines",
        distinguishing_fields=("chat_id", "parent_chat_id"),
        time_unit="s",
        block_tokens=16,
        columns=("timestamp", "input_length", "output_length"),
        descriptive_fields=("chat_id", "parent_chat_id", "type", "turn"),
    ),
    TraceFormat(
        name="Mooncake",
        container="JSON Lines",
        distinguishing_fields=("timestamp", "input_length"),
        time_unit="ms",
        block_tokens=512,
        columns=("timestamp", "input_length", "output_length"),
        descriptive_fields=("request_id", "session_id", "type"),
        has_variants=True,
    ),
)
FORMAT_HINT = (
    f"The trace formats are: {'; '.join(map(TraceFormat.describe_fields, TRACE_FORMATS))}."
)

_FIELD_ALIASES = {
    "timestamp": "created_time",
    "input_length": "input_tokens input_len prompt_tokens prompt_len",
    "output_length": "output_tokens output_len completion_tokens",
    "block_size": "hash_id_block_size trace_block_size",
}
_UNSUPPORTED_FIELDS = {
    "delay delay_ms wait_for tool_wait_ms think_time": (
        "a request cannot wait for an earlier response. Give each row a timestamp instead."
    ),
    "text_input text texts prompt messages input_ids prompt_token_ids output_token_ids payload": (
        "a trace is replayed with synthetic prompts. Give lengths, or use benchmark.dataset."
    ),
    "num_images image images image_url audio audios video videos multi_modal_data": (
        "multimodal requests cannot be replayed. Use a text-only trace."
    ),
    "extra extra_body sampling_params temperature top_p top_k min_p n best_of stop stream "
    "ignore_eos max_tokens max_completion_tokens min_tokens logprobs repetition_penalty "
    "frequency_penalty presence_penalty response_format tools tool_choice priority "
    "strict_priority cache_salt lora lora_id lora_name lora_path lora_request": (
        "request options cannot be set per row. Remove the field, and set options for all "
        "requests in benchmark.extra_body."
    ),
}
"""The reason for rejecting each group of fields, which would change the measurement."""
_DEFAULT_VALUES = {
    "n best_of top_p repetition_penalty": 1,
    "stream ignore_eos": True,
}
"""The value with which an unsupported field has no effect, if that is not zero."""


def _remove_separators(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


_KEY_BY_ALIAS = {
    _remove_separators(alias): _remove_separators(name)
    for name, aliases in _FIELD_ALIASES.items()
    for alias in aliases.split()
}


def normalize_field(name: str) -> str:
    """Return a key that is equal for all spellings of a field."""
    key = _remove_separators(name)
    return _KEY_BY_ALIAS.get(key, key)


def _index_by_field(groups: Mapping[str, ValueT]) -> dict[str, ValueT]:
    return {
        normalize_field(name): value for names, value in groups.items() for name in names.split()
    }


REJECTION_REASONS = _index_by_field(_UNSUPPORTED_FIELDS)
DEFAULT_VALUES = _index_by_field(_DEFAULT_VALUES)


def find_format(container: Container, field_names: Iterable[str]) -> TraceFormat | None:
    keys = set(map(normalize_field, field_names))
    for trace_format in TRACE_FORMATS:
        distinguishing_keys = map(normalize_field, trace_format.distinguishing_fields)
        if trace_format.container == container and keys.intersection(distinguishing_keys):
            return trace_format
    return None
