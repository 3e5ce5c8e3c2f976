"""Remove known secrets from free text, such as logs and error messages."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from harness.errors import InputError
from harness.files import read_text
from harness.redaction.names import is_credential

HIDDEN = "***"
URL_LOGIN = re.compile(r"(?<=://)[^/?#\s'\"]+(?=@)")
"""Setup keys depend on this pattern: do not change it."""
MIN_SECRET_LENGTH = 6
"""Replacing every occurrence of a value such as "1" would make the text unreadable."""

_MAX_REPLACE_PASSES = 256
_URL = re.compile(r"://[^\s'\"]*")
_QUERY_VALUE = re.compile(r"(?<==)[^&#]+|(?<=[?&])[^&#=]++(?!=)")
# Each starts with a literal, which `re` finds quickly in a large log.
_TOKEN_PATTERNS = (
    re.compile(r"hf_[A-Za-z0-9]{30,}"),
    re.compile(r"Bearer [\w.~+/=-]{8,}"),
)
# The secret part of `Name=Bearer VALUE`, `name: VALUE`, `user:VALUE@host` or `://VALUE@host`.
_SECRET_PART = re.compile(
    r"(?i)(?:^(?=bearer |basic )|[=:][\s'\"]*+)(?:(?:bearer|basic|token)(?: |%20))?"
    r"(?!/)([^\s,;&@?'\"=:]+)|://([^\s/:@]++)@"
)
_ESCAPE_FUNCTIONS: tuple[Callable[[str], str], ...] = (
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'"{text}')[2:-1],  # Inside a string that has both kinds of quotes.
    lambda text: text.replace("'", "'\"'\"'"),
)


class Redactor:
    """Replaces `hidden_values`, inherited credentials and the hub's tokens in text.

    `env` holds the server's variables, which may point to another token file.
    """

    def __init__(
        self, hidden_values: Iterable[str] = (), env: Mapping[str, str] | None = None
    ) -> None:
        inherited = (value for name, value in os.environ.items() if is_credential(name))
        tokens = (*_read_hub_tokens(os.environ), *_read_hub_tokens({**os.environ, **(env or {})}))
        self.hidden_values = frozenset((*hidden_values, *inherited, *tokens))

    def add_hidden_values(self, values: Iterable[str]) -> None:
        self.hidden_values = self.hidden_values.union(values)
        vars(self).pop("_secrets", None)

    def redact(self, text: str) -> str:
        if len(self._secrets) > _MAX_REPLACE_PASSES:
            text = self._replace_in_one_pass(text)
        else:
            for secret in self._secrets:
                text = text.replace(secret, HIDDEN)
        return redact_patterns(text)

    @cached_property
    def _secrets(self) -> list[str]:
        """Every form in which a hidden value may be echoed, longest first."""
        parts = {part for value in self.hidden_values for part in _split_secret(value)}
        forms = {
            form
            for part in parts
            if len(part) >= MIN_SECRET_LENGTH
            for form in _generate_escaped_forms(part)
        }
        return sorted(sorted(forms), key=len, reverse=True)

    def _replace_in_one_pass(self, text: str) -> str:
        """Slower than one `str.replace`, but independent of the number of secrets."""
        secrets = set(self._secrets)
        lengths_by_prefix: dict[str, dict[int, None]] = {}
        for secret in self._secrets:
            lengths_by_prefix.setdefault(secret[:MIN_SECRET_LENGTH], {})[len(secret)] = None
        pieces, end = [], 0
        for index in range(len(text)):
            if index >= end:
                for length in lengths_by_prefix.get(text[index : index + MIN_SECRET_LENGTH], ()):
                    if text[index : index + length] in secrets:
                        pieces.append(text[end:index])
                        end = index + length
                        break
        return HIDDEN.join([*pieces, text[end:]])


def redact_patterns(text: str) -> str:
    """Replace the secrets that match a pattern: URL logins, query values, hub and bearer tokens."""
    for pattern in _TOKEN_PATTERNS:
        text = pattern.sub(HIDDEN, text)
    return _URL.sub(_redact_url, text)


def _redact_url(match: re.Match[str]) -> str:
    address, separator, query = URL_LOGIN.sub(HIDDEN, match[0]).partition("?")
    return address + _QUERY_VALUE.sub(HIDDEN, separator + query)


def _split_secret(value: str) -> Iterator[str]:
    """Yield the value and the parts of it that a program may print alone."""
    yield value
    yield from map(str.strip, value.splitlines())
    if " " not in value.replace(", ", ","):
        yield from map(str.strip, value.split(","))
    for match in _SECRET_PART.finditer(value):
        yield from (match[1] or match[2], unquote(match[1] or match[2]))


def _generate_escaped_forms(secret: str) -> set[str]:
    forms = {secret}
    if re.search(r"[^\w.-]", secret, re.ASCII):
        for _ in range(2):  # A log may hold the repr of a JSON string.
            forms |= {escape(form) for form in forms for escape in _ESCAPE_FUNCTIONS}
        forms |= {encode(secret, safe="", errors="replace") for encode in (quote, quote_plus)}
    return forms


def _read_hub_tokens(env: Mapping[str, str]) -> Iterator[str]:
    """Read the files of `hf auth login` without importing huggingface_hub, which is slow."""
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    for token_path in {f"{home}/token", env.get("HF_TOKEN_PATH") or f"{home}/token"}:
        with suppress(RuntimeError):  # There is no home directory.
            path = Path(os.path.expandvars(token_path)).expanduser()
            yield _read_if_present(path).strip()
            stored_tokens = _read_if_present(path.parent / "stored_tokens")
            yield from re.findall(r"token *= *(\S+)", stored_tokens)


def _read_if_present(path: Path) -> str:
    with suppress(InputError, OSError, ValueError):
        return read_text(path, limit_mib=1) if path.is_file() else ""
    return ""
