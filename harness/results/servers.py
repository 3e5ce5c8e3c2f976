"""Identify an external server by its address."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from harness.engines.server_url import parse_server_url
from harness.errors import InputError
from harness.redaction.commands import redact_url
from harness.results.result import Result
from harness.results.series import normalize_host

_DEFAULT_PORTS = {"http": 80, "https": 443}
_URL_ARGUMENT = re.compile(r" --url '?([^\s']+)'?$")


def normalize_address(url: str) -> str | None:
    """Return `host:port/path`, equal for all spellings of `url`, or None if `url` is invalid."""
    with suppress(InputError):  # The case reports this error when it runs.
        parts = urlsplit(parse_server_url(url).root)
        host, port = normalize_host(parts.netloc) or "", parts.port or _DEFAULT_PORTS[parts.scheme]
        return redact_url(f"{f'[{host}]' if ':' in host else host}:{port}{parts.path}")
    return None


def get_server(result: Result) -> str | None:
    """Release 1 stored the URL only as the last argument of the reproduce command."""
    match = None if result.server else _URL_ARGUMENT.search(result.reproduce)
    return normalize_address(match[1]) if match else result.server
