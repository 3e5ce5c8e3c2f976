"""`benchmark.headers` and `benchmark.extra_body`: a recipe's additions to every request."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from harness.errors import InputError
from harness.redaction.names import HEADER_VARIABLE, is_header_template
from harness.spec.section import FieldError

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = re.compile(
    r"(?i)content-(length|type|encoding)|(accept|transfer)-encoding"
    r"|connection|keep-alive|expect|upgrade|te|trailer"
)
_PROMPT_REMEDY = "Set the prompts with --isl or benchmark.dataset."
_RESERVED_FIELDS = {
    "model": "Name the model with --model.",
    "prompt": _PROMPT_REMEDY,
    "prompt_embeds": _PROMPT_REMEDY,
    "messages": _PROMPT_REMEDY,
    "stream": "Every response must be streamed. Remove it.",
}
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")
_FIXED_VALUES = {"n": 1, "best_of": 1, "echo": False, "use_beam_search": False}


def validate_headers(headers: Mapping[str, str]) -> None:
    """No message contains a value or an invalid name, because either may be a secret."""
    lowercase_names = set()
    for name, template in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise FieldError("headers", "has an invalid header name. Write 'X-Api-Key: VARIABLE'.")
        key = f"headers.{name}"
        if _FRAMING_HEADERS.fullmatch(name):
            raise FieldError(key, "would change the framing of HTTP messages. Remove it.")
        if name.lower() in lowercase_names:
            raise FieldError(key, "is set twice: header names are case-insensitive. Keep one.")
        if not is_header_template(template):
            raise FieldError(
                key,
                "should be the upper-case name of an environment variable, or one line of ASCII "
                "text with ${VARIABLE}. Export the value, and name its variable here.",
            )
        lowercase_names.add(name.lower())


def validate_extra_body(extra_body: Mapping[str, Any]) -> None:
    for name, value in extra_body.items():
        key = f"extra_body.{name}"
        if name in _RESERVED_FIELDS:
            raise FieldError(key, f"cannot be changed. {_RESERVED_FIELDS[name]}")
        if name in _LENGTH_FIELDS and value is not None:
            raise FieldError(
                key,
                "cannot be set. Set the output length with --osl. To send it as "
                "max_completion_tokens, set benchmark.extra_body.max_tokens=null.",
            )
        if name in _FIXED_VALUES and value not in (None, _FIXED_VALUES[name]):
            raise FieldError(
                key,
                f"should be {json.dumps(_FIXED_VALUES[name])}: a response must stream one "
                "sequence of generated tokens.",
            )
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise FieldError(key, "should be a JSON value, with finite numbers.") from None
    if all(name in extra_body for name in _LENGTH_FIELDS):
        raise FieldError(
            "extra_body.max_completion_tokens",
            "cannot be removed along with max_tokens: one of them carries the output length.",
        )


def read_header_variables(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each variable that `headers` name. It is empty if unset."""
    names = (name for template in headers.values() for name in _list_variables(template))
    return {name: os.environ.get(name, "").strip() for name in names}


def resolve_headers(headers: Mapping[str, str]) -> dict[str, str]:
    values = read_header_variables(headers)
    for name, template in headers.items():
        for variable in _list_variables(template):
            if not re.fullmatch(r"[ -~]+", value := values[variable]):
                problem = (
                    "contains a line break or a non-ASCII character" if value else "is not set"
                )
                raise InputError(
                    f"benchmark.headers.{name}: the environment variable {variable} {problem}. "
                    "Export the header's value in it.",
                    f"benchmark.headers.{name}",
                )
    return {
        name: values.get(template) or HEADER_VARIABLE.sub(lambda match: values[match[1]], template)
        for name, template in headers.items()
    }


def _list_variables(template: str) -> list[str]:
    return HEADER_VARIABLE.findall(template) or [template]
