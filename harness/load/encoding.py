"""Encoding of requests as HTTP/1.1 messages."""

from collections.abc import Callable, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from harness.engines.endpoint import Endpoint, build_prompt_fields
from harness.engines.server_url import API_ROUTES
from harness.workload.workload import Request

ApiKind = Literal["completions", "chat"]


def build_request_encoder(endpoint: Endpoint, api: ApiKind) -> Callable[[Request], bytes]:
    default_headers = {
        "Host": urlsplit(endpoint.url).netloc.rpartition("@")[2].encode("idna").decode(),
        "Content-Type": "application/json",
        "Accept": "text/event-stream",
        "Accept-Encoding": "identity",
    }
    lines = [f"POST {endpoint.resolve_path('/v1' + API_ROUTES[api])} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in endpoint.build_headers(default_headers).items()]
    header_bytes = "\r\n".join(lines).encode()
    length_field, common_fields = select_length_field(endpoint), build_common_fields(endpoint)

    def encode_request(request: Request) -> bytes:
        fields = {length_field: request.output_tokens, **common_fields}
        fields |= build_prompt_fields(api, request.prompt)
        body = msgspec.json.encode(fields)
        return b"%b\r\nContent-Length: %d\r\n\r\n%b" % (header_bytes, len(body), body)

    return encode_request


def select_length_field(endpoint: Endpoint) -> str:
    """`extra_body` can only remove `max_tokens`, and the output length must still be sent."""
    return "max_completion_tokens" if "max_tokens" in endpoint.extra_body else "max_tokens"


def build_common_fields(endpoint: Endpoint) -> dict[str, Any]:
    """Return the body without the prompt and the output length."""
    fields = {
        "model": endpoint.model,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        **endpoint.dialect.request_fields,
    }
    return _apply_merge_patch(fields, endpoint.extra_body)


def _apply_merge_patch(target: Any, patch: Mapping[str, Any]) -> dict[str, Any]:
    """Merge as in RFC 7386: objects recursively, and null removes a field."""
    merged = dict(target) if isinstance(target, Mapping) else {}
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, Mapping):
            merged[name] = _apply_merge_patch(merged.get(name), value)
        else:
            merged[name] = value
    return merged
