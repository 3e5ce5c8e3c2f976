"""Replace each value of a recipe that is not known to be safe by a placeholder."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from harness.redaction.names import (
    CREDENTIAL_SUFFIX,
    is_credential,
    is_header_template,
    is_known_option,
    is_known_variable,
    normalize_name,
)
from harness.redaction.text import HIDDEN, URL_LOGIN, Redactor, redact_patterns

KeyPath = tuple[str, ...]
"""The keys that lead from the top of a recipe to a value."""

FREE_FORM_SECTIONS = ("env", "engine_options", "llm_api_options")
DIGEST_PLACEHOLDER = re.compile(r"\*\*\*[0-9a-f]{4}\b")

_PLACEHOLDER = re.compile(r"\*\*\*([0-9a-f]{4})?|\$\{\w+:\?\}")
_VARIABLE_SECTIONS = frozenset(("env", "env_overrides", "env_vars"))
_NUMBER_OR_BOOLEAN = re.compile(
    r"(?i)[-+]?(\d++\.?\d*+|\.\d++)(e[-+]?\d{1,3})?|true|false|yes|no|on|off"
)
_ASSIGNED_NAME = re.compile(r"(?<![\w-])([\w-]++)['\"]?[=:\s]")
_LOGIN = re.compile(r":[^\s:@/]*+@(?!sha256:)")
_BENCHMARK_PATHS = (("benchmark",), ("scenario",))
_MAX_DEPTH = 64


class AllowList:
    """Redacts structured values. Redacting a value twice gives the same result as once."""

    def __init__(self, public_names: Iterable[str] = ()) -> None:
        self._public_names = frozenset(map(normalize_name, public_names))
        self.hidden_values: set[str] = set()
        """The original text of every value that this instance has replaced."""
        self.hidden_option_values: set[str] = set()
        """Those of `hidden_values` that are not from `env`, and so may be in a command."""

    def redact(self, path: KeyPath, value: Any) -> Any:
        """Return a copy of the JSON-like `value` under `path`, whose keys may be dotted."""
        path = tuple(".".join(path).split(".")) if path else ()
        if value in (None, "") or (isinstance(value, str) and _PLACEHOLDER.fullmatch(value)):
            return value
        if get_benchmark_field(path) == "headers":
            if not isinstance(value, Mapping | list | tuple) and not is_header_template(str(value)):
                self.hidden_values.add(str(value))
                return HIDDEN
        elif (is_free_form(path) or path[:1] == ("evidence",)) and self._is_credential(path):
            return self._mask_value(path, value)
        if isinstance(value, Mapping):
            return {key: self.redact((*path, str(key)), item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact(path, item) for item in value]
        return self._redact_string(path, value) if isinstance(value, str) else value

    def redact_public_string(self, path: KeyPath, value: str) -> str:
        """Return the value of a known setting, unless it embeds a login or a credential."""
        embeds_secret = (
            redact_patterns(value) != value
            or _LOGIN.search(value)
            or any(map(is_credential, _ASSIGNED_NAME.findall(value)))
        )
        return self._mask_value(path, value) if embeds_secret else value

    def _is_credential(self, path: KeyPath) -> bool:
        return len(path) > _MAX_DEPTH or any(
            is_credential(name) and normalize_name(name) not in self._public_names for name in path
        )

    def _redact_string(self, path: KeyPath, value: str) -> str:
        is_declared = not self._public_names.isdisjoint(map(normalize_name, path[1:]))
        # `--set benchmark={...}` has the whole section as its text.
        has_extra_body = path in _BENCHMARK_PATHS and "extra_body" in value
        is_unrestricted = is_free_form(path) or has_extra_body
        is_variable = not _VARIABLE_SECTIONS.isdisjoint(path)
        is_known = is_known_variable if is_variable else is_known_option
        if is_unrestricted and value.lstrip().startswith(("{", "[", '"')):
            if is_declared or not is_variable or is_known(path[-1], value):
                with suppress(ValueError, RecursionError):
                    redacted = self.redact(path, data := json.loads(value))
                    return value if redacted == data else json.dumps(redacted)
            if not is_declared:
                return self._mask_value(path, value)
        if is_declared or not is_unrestricted:
            if (redacted := redact_patterns(value)) != value:
                self.hidden_values.add(value)
            return redacted
        if _NUMBER_OR_BOOLEAN.fullmatch(value):
            return value
        if is_known(path[-1], value):
            return self.redact_public_string(path, value)
        return self._mask_value(path, value)

    def _mask_value(self, path: KeyPath, value: Any) -> str:
        self.hidden_values.update(strings := list(_iter_strings(value)))
        if path[0] != "env":
            self.hidden_option_values.update(strings)
        if CREDENTIAL_SUFFIX.search(path[-1]):
            return HIDDEN
        # Older results hold URLs without their logins, and must get the same digest.
        text = URL_LOGIN.sub(HIDDEN, str(value))
        salted = f"{normalize_name(path[-1])}={text}".encode(errors="replace")
        return HIDDEN + hashlib.sha256(salted).hexdigest()[:4]


def is_free_form(path: KeyPath) -> bool:
    """Return whether the recipe schema accepts any name and value at `path`."""
    section = ".".join(path).partition(".")[0]
    return section in FREE_FORM_SECTIONS or get_benchmark_field(path) == "extra_body"


def get_benchmark_field(path: KeyPath) -> str:
    """Return the first key of `path` after `benchmark` or `scenario`, which overrides may omit."""
    keys = tuple(".".join(path).split("."))
    return next(iter(keys[1:] if keys[:1] in _BENCHMARK_PATHS else keys), "")


def redact_recipe(recipe: Mapping[str, Any], allow_list: AllowList | None = None) -> dict[str, Any]:
    """Return the recipe as it may be stored. The default `allow_list` has its `public_names`."""
    allow_list = allow_list or AllowList(recipe.get("public_names", ()))
    redacted: dict[str, Any] = allow_list.redact((), recipe)
    if redacted.get("description"):
        redacted["description"] = Redactor(allow_list.hidden_values).redact(recipe["description"])
    return redacted


def iterate_leaves(tree: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield every value that is not a non-empty mapping, with its path."""
    for key, value in tree.items():
        if value and isinstance(value, Mapping):
            yield from iterate_leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_strings(item)
    else:
        yield str(value)
