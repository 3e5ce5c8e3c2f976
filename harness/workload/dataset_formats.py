"""The row formats of datasets, and their conversion to a prompt and an output length."""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec

from harness.errors import InputError
from harness.spec.section import MAX_TOKENS
from harness.workload.dataset_fields import (
    OUTPUT_LENGTH_FIELDS,
    drop_empty_fields,
    normalize_field_name,
    reject_request_fields,
    reject_turn_fields,
)
from harness.workload.rows import TokenCount, convert_field

_USER_ROLES = ("human", "user")
_SYSTEM_ROLES = ("system", "developer")
_KNOWN_ROLES = (*_USER_ROLES, *_SYSTEM_ROLES, "gpt", "assistant", "chatgpt", "bing", "bard")
_TokenIds = Annotated[
    list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]], msgspec.Meta(max_length=MAX_TOKENS)
]
_Text = str | int | float
_Objects = list[dict[str, Any]]


class DatasetRow(NamedTuple):
    prompt: list[int] | str | None
    """None for a conversation that is skipped."""
    output: int | str | None = None
    """The output length, or an answer to tokenize for its length."""
    omissions: tuple[str, ...] = ()
    """The notes under which this row is counted, because a part of it is not sent."""


class _Turn(NamedTuple):
    role: str
    text: str


class _Format(NamedTuple):
    name: str
    fields: tuple[str, ...]
    """A row has this format if one of these fields has a value of `json_type`."""
    json_type: Any
    value_type: Any
    convert: Callable[[str, Any], DatasetRow]
    """Takes the value's source location and the value."""
    descriptive_fields: tuple[str, ...] = ()
    """Fields that other formats reject, mostly because they repeat the prompt in another form."""


def _convert_ids(location: str, token_ids: list[int]) -> DatasetRow:
    return DatasetRow(token_ids)


def _convert_text(location: str, text: str | float) -> DatasetRow:
    return DatasetRow(str(text))


def _convert_content_parts(location: str, parts: _Objects) -> DatasetRow:
    return DatasetRow(_join_text_parts(location, parts))


def _convert_questions(location: str, questions: list[str]) -> DatasetRow:
    omissions = ("rows whose later turns are not sent",) if questions[1:] else ()
    return DatasetRow(questions[0] if questions else "", omissions=omissions)


def _convert_conversation(location: str, items: _Objects) -> DatasetRow:
    """Select the first answered question. The turns after it are not parsed."""
    turns = (_parse_turn(location, index, item) for index, item in enumerate(items))
    for index, (question, answer) in enumerate(pairwise(turns)):
        is_exchange = question.role in _USER_ROLES and answer.role not in _USER_ROLES
        is_answered = is_exchange and answer.role not in _SYSTEM_ROLES and answer.text.strip()
        if is_answered and question.text.strip():
            omissions = {
                "conversations whose system prompt or earlier turns are not sent": index,
                "conversations whose later turns are not sent": len(items) - index - 2,
            }
            return DatasetRow(question.text, answer.text, tuple(filter(omissions.get, omissions)))
    for index, item in enumerate(items):
        if (role := _parse_turn(location, index, item).role) not in _KNOWN_ROLES:
            raise InputError(
                f"{location}[{index}]: unknown role {role!r:.40}. Use {', '.join(_KNOWN_ROLES)}."
            )
    return DatasetRow(None, omissions=("skipped conversations without an answered question",))


def _convert_messages(location: str, items: _Objects) -> DatasetRow:
    """Convert a request with one user message, or a conversation that ends in an answer."""
    turns = [_parse_turn(location, index, item) for index, item in enumerate(items)]
    roles = [turn.role for turn in turns]
    if len(turns) == 1 and roles[0] in _USER_ROLES:
        return DatasetRow(turns[0].text)
    if roles and (roles[-1] in _USER_ROLES or not set(roles).isdisjoint(_SYSTEM_ROLES)):
        raise InputError(
            f"{location}: a system prompt or a chat history is not supported (found the roles "
            f"{', '.join(roles[:8]):.80}). Keep one user message."
        )
    return _convert_conversation(location, items)


_ID_FIELDS = ("input_ids", "logits", "prompt_token_ids")
_CHAT_FIELDS = ("conversations", "conversation")
_TEXT_FIELDS = ("text", "text_input", "question", "instruction", "input", "content")
_FORMATS = (
    _Format("trtllm-bench ids", _ID_FIELDS, list, _TokenIds, _convert_ids,
            ("prompt", *_TEXT_FIELDS, *_CHAT_FIELDS, "messages")),
    _Format("vLLM custom or trtllm-bench text", ("prompt",), _Text, _Text, _convert_text,
            (*_CHAT_FIELDS, "messages")),
    # A conversation's `model` is the author of its answers.
    _Format("ShareGPT", _CHAT_FIELDS, list, _Objects, _convert_conversation,
            ("model", "text", "question", "instruction")),
    _Format("MT-Bench or Spec-Bench", ("turns", "prompt"), list, list[str], _convert_questions),
    _Format("OpenAI chat", ("messages",), list, _Objects, _convert_messages),
    _Format("vLLM content parts", ("content",), list, _Objects, _convert_content_parts),
    _Format("aiperf or guidellm text", (*_TEXT_FIELDS, "conversation"), str, str, _convert_text),
)  # fmt: skip
FORMAT_HINT = "Formats and their fields: {}.".format(
    "; ".join(f"{row_format.name} ({', '.join(row_format.fields)})" for row_format in _FORMATS)
)


def parse_row(location: str, item: dict[str, Any], sent_values: Mapping[str, Any]) -> DatasetRow:
    """Convert one row. It may repeat `sent_values`, the fields that every request has."""
    values = drop_empty_fields(item)
    # An empty field selects the format only if no other does: ShareGPT has empty conversations.
    if not (match := _find_format(values) or _find_format(item)):
        raise InputError(
            f"{location}: has no prompt (found the fields {', '.join(item):.200}). {FORMAT_HINT}"
        )
    row_format, prompt_field = match
    lengths, other_values = {}, {}
    for field, value in values.items():
        if (name := normalize_field_name(field)) in OUTPUT_LENGTH_FIELDS:
            # The text "1.000" may have a thousands separator.
            if isinstance(value, str) and not re.fullmatch(r"\d+(\.0)?", value):
                raise InputError(f"{location}: {field}: write plain digits (found {value!r:.40}).")
            lengths[field] = convert_field(location, field, value, TokenCount)
        elif field != prompt_field and name not in row_format.descriptive_fields:
            other_values[field] = value
    reject_request_fields(location, other_values, sent_values)
    if len(set(lengths.values())) > 1:
        raise InputError(f"{location}: the output lengths {lengths} differ. Keep one of them.")
    value = convert_field(location, prompt_field, item[prompt_field], row_format.value_type)
    row = row_format.convert(f"{location}: {prompt_field}", value)
    if row.prompt in ("", []):
        raise InputError(f"{location}: has no prompt: {prompt_field} is empty. Remove the row.")
    return row._replace(output=lengths.popitem()[1]) if lengths else row


def _find_format(values: Mapping[str, Any]) -> tuple[_Format, str] | None:
    """Return the first format that matches, and the field that holds its prompt."""
    fields = {normalize_field_name(field): field for field in values}
    for row_format in _FORMATS:
        for name in row_format.fields:
            if name in fields and isinstance(values[fields[name]], row_format.json_type):
                return row_format, fields[name]
    return None


def _parse_turn(location: str, index: int, item: dict[str, Any]) -> _Turn:
    location, values = f"{location}[{index}]", drop_empty_fields(item)
    reject_turn_fields(location, values)
    if item.keys().isdisjoint(("value", "content", "text")):
        raise InputError(
            f"{location}: has no value or content (found the fields {', '.join(item):.200})."
        )
    content = values.get("value") or values.get("content") or values.get("text") or ""
    content = convert_field(location, "content", content, str | _Objects)
    # Turns without roles alternate, starting with the user's.
    role = values.get("from") or values.get("role") or ("assistant" if index % 2 else "user")
    text = content if isinstance(content, str) else _join_text_parts(location, content)
    return _Turn(str(role).strip().lower(), text)


def _join_text_parts(location: str, parts: _Objects) -> str:
    for part in parts:
        reject_turn_fields(location, drop_empty_fields(part))
        if not isinstance(part.get("text"), str):
            raise InputError(
                f"{location}: a content part of type {part.get('type')!r:.40} is not supported. "
                "Keep only parts that have text."
            )
    return "".join(part["text"] for part in parts)
