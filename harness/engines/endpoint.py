"""A server's address and API dialect, and untimed requests to it."""

import re
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, Self
from urllib.parse import quote, urlsplit

from harness.errors import InputError
from harness.spec.benchmark import Benchmark
from harness.spec.request_options import resolve_headers

REQUEST_ERRORS = (OSError, HTTPException, UnicodeError)
_MAX_BODY_BYTES = 2**24


@dataclass(frozen=True)
class ApiDialect:
    request_fields: Mapping[str, Any] = field(default_factory=lambda: {"ignore_eos": True})
    """Added to every request, so that the server generates exactly `max_tokens`."""
    supports_keep_alive: bool = True
    metrics_path: str | None = "/metrics"
    """The path of the Prometheus metrics, or None if the engine has none."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    """The root of paths such as `/metrics`, without a trailing slash."""
    model: str
    """The value of `model` in requests."""
    dialect: ApiDialect = ApiDialect()
    api_key: str | None = field(default=None, repr=False)
    api_path: str = "/v1"
    """The path between `url` and the routes of the OpenAI API."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """`benchmark.headers`, resolved."""
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        # Redaction must search for the same value that requests send.
        object.__setattr__(self, "api_key", (self.api_key or "").strip() or None)

    def build_headers(self, default_headers: Mapping[str, str]) -> dict[str, str]:
        """`headers` replace the defaults and the API key's header, in any letter case."""
        if not re.fullmatch(r"[ -~]*", self.api_key or ""):
            raise InputError(
                "The API key contains a line break or a non-ASCII character. Correct the variable "
                "that benchmark.api_key_env names, or the --api-key flag."
            )
        auth_headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        headers = {"User-Agent": "recipebench", **default_headers, **auth_headers, **self.headers}
        return dict({name.lower(): (name, value) for name, value in headers.items()}.values())

    def resolve_path(self, path: str) -> str:
        """Return the request target for `path`, in which a leading `/v1` means `api_path`."""
        if path.startswith("/v1/"):
            path = self.api_path + path.removeprefix("/v1")
        return quote(urlsplit(self.url).path, safe="/%:@!$&'()*+,;=") + path

    def apply_benchmark(self, benchmark: Benchmark) -> Self:
        headers = resolve_headers(benchmark.headers)
        return replace(self, headers=headers, extra_body=benchmark.extra_body)

    def add_request_fields(self, extra_fields: Mapping[str, Any] | None) -> Self:
        request_fields = {**self.dialect.request_fields, **(extra_fields or {})}
        return replace(self, dialect=replace(self.dialect, request_fields=request_fields))

    def send_request(
        self, path: str, timeout_s: float, body: bytes | None = None
    ) -> tuple[int, bytes]:
        """Send GET, or POST with a JSON `body`, and return the response's status and body."""
        return read_response(self.start_request(path, timeout_s, body))

    def start_request(self, path: str, timeout_s: float, body: bytes | None) -> HTTPConnection:
        """Send without waiting. No proxy or redirect is used, so credentials cannot leak."""
        url = urlsplit(self.url)
        connection_type = HTTPSConnection if url.scheme == "https" else HTTPConnection
        content_headers = {"Content-Type": "application/json"} if body else {}
        headers = self.build_headers({"Connection": "close", **content_headers})
        with ExitStack() as cleanup:
            cleanup.enter_context(
                closing(connection := connection_type(url.netloc, timeout=timeout_s))
            )
            connection.request("POST" if body else "GET", self.resolve_path(path), body, headers)
            cleanup.pop_all()
        return connection

    def fetch_status(self, path: str, timeout_s: float) -> int | None:
        with suppress(*REQUEST_ERRORS):
            return self.send_request(path, timeout_s)[0]
        return None

    def fetch_body(self, path: str, timeout_s: float) -> str | None:
        """Return None if the request fails or the status is not 200."""
        with suppress(*REQUEST_ERRORS):
            status, body = self.send_request(path, timeout_s)
            return body.decode(errors="replace") if status == 200 else None
        return None


def read_response(connection: HTTPConnection) -> tuple[int, bytes]:
    """Return the status and the body, and close `connection`."""
    with closing(connection), connection.getresponse() as response:
        return response.status, response.read(_MAX_BODY_BYTES)


def build_prompt_fields(api: str, prompt: object) -> dict[str, Any]:
    """Return the request field that carries `prompt` on the route of `api`."""
    if api == "chat":
        return {"messages": [{"role": "user", "content": prompt}]}
    return {"prompt": prompt}
