"""The fields of a dataset row that would change its request. Any other field is descriptive."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.workload.rows import format_value

OUTPUT_LENGTH_FIELDS = (
    *("output_tokens", "output_length", "output_len", "output_tokens_count", "osl"),
    *("completion_tokens", "completion_tokens_count", "expected_output_len"),
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict"),
)


class _FieldGroup(NamedTuple):
    pattern: str
    """Matches a whole normalized name, without a plural ending or a turn number."""
    remedy: str
    applies_to_turns: bool = False


def _build_word_pattern(words: str) -> str:
    return rf"(.*_)?({words})s?(_.*)?"


_FIELD_GROUPS = (
    _FieldGroup(
        _build_word_pattern(
            "image|img|picture|photo|pixel|video|audio|media|mm|multi_?modal|attachment|embed"
        )
        + "|(input_)?(clip|movie|footage|frame|sound|voice|speech|wav|mp3|mp4|mov|avi)",
        "Images, audio and video cannot be sent. Remove the field to measure only the text.",
        applies_to_turns=True,
    ),
    _FieldGroup(
        "(parallel_)?(tool|function)(_(call|choice|definition|response|result|output))?",
        "Tools cannot be sent. Remove the field to measure only the text.",
        applies_to_turns=True,
    ),
    _FieldGroup(
        _build_word_pattern("lora|adapter") + "|model",
        "Every request goes to scenario.model. Remove the field.",
    ),
    _FieldGroup(
        "system(_(prompt|message|instruction))?|prefix|suffix|history|document|role|"
        "prompt|text|text_input|question|instruction|input|context|content|"
        "message|conversation|turns",
        "A request is one prompt. Merge this field into the prompt, or remove it.",
    ),
    _FieldGroup(
        "(relative_)?timestamp(_m?s)?|arriv(al|ed)(_.*)?|delay(_m?s)?|session_id|hash_id",
        "A dataset has no arrival times or sessions. Remove the field, or use benchmark.trace.",
    ),
    _FieldGroup(
        "temperature|(top|min|typical)_[pka]|.*_penalty|seed|n|best_of|do_sample|num_beam|"
        "num_return_sequence|beam_width|use_beam_search|logit_bias|logits_processor|bad_word|"
        "allowed_token_id|(top_|prompt_)?logprob|echo|stream|priority|cache_salt|"
        "stop(_(token_id|token|sequence|word|string|regex))?|ignore_eos|min(_new)?_token|"
        "response_format|structured_output|guided_.*|(json_)?schema|grammar|regex|ebnf|"
        "reasoning_effort|enable_thinking|thinking_(token_)?budget|chat_template(_kwarg)?|"
        "add_special_token|add_generation_prompt|continue_final_message|truncate_prompt_token|"
        "sampling|((sampling|generation|request)_)?(param|parameter|kwarg)|generation_config|"
        "extra(_(request_)?body|_arg|_input)?|body|payload|nvext|vllm_xarg",
        "Rows cannot have their own request parameters. Remove the field, or give it the same "
        "value in every row and in benchmark.extra_body.",
    ),
)


def drop_empty_fields(item: Mapping[str, Any]) -> dict[str, Any]:
    """Data frames and Parquet write every column in every row."""
    return {field: value for field, value in item.items() if value not in (None, "", [], {})}


@lru_cache(maxsize=1024)
def normalize_field_name(field: str) -> str:
    """Return `field` in snake case: `maxTokens` and `Max-Tokens` become `max_tokens`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z][a-z])", "_", field[:100].strip()).lower()


def reject_request_fields(
    location: str, values: Mapping[str, Any], sent_values: Mapping[str, Any]
) -> None:
    for field, value in values.items():
        if (group := _find_group(field)) and sent_values.get(field) != value:
            raise _build_error(location, field, value, group)


def reject_turn_fields(location: str, values: Mapping[str, Any]) -> None:
    for field, value in values.items():
        if (group := _find_group(field)) and group.applies_to_turns:
            raise _build_error(location, field, value, group)


@lru_cache(maxsize=1024)
def _find_group(field: str) -> _FieldGroup | None:
    name = re.sub(r"(?<!mp)_?(?<!\d)\d++$", "", normalize_field_name(field))
    groups = (group for group in _FIELD_GROUPS if re.fullmatch(f"({group.pattern})(e?s)?", name))
    return next(groups, None)


def _build_error(location: str, field: str, value: Any, group: _FieldGroup) -> InputError:
    return InputError(
        f"{location}: {field:.100} is not supported (found {format_value(value)}). {group.remedy}"
    )
