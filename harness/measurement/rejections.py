"""Name the setting that changes the part of a request that a server has rejected."""

import re

from harness.engines.endpoint import Endpoint
from harness.engines.server_url import API_ROUTES
from harness.load.encoding import ApiKind, build_common_fields, select_length_field
from harness.load.records import Records
from harness.workload.workload import RequestRound

_TEXT_SETTING = "--set benchmark.prompts=text"
_PROMPT_NAMES = ("prompt", "prompts", "token ids", "token array", "token arrays")
_ECHOED_VALUE = r"""['"]: ?([\d{]|\[\d|true|false|['"]\w+['"])"""
_LIMIT_VIOLATION = re.compile(
    r"(?i)too (large|small|long)|at (least|most) \d|exceed|(greater|less) than|context (le|size|wi)"
)
_MISSING_ROUTE = re.compile(r"^HTTP (404|405|410|501)|chat template")


def describe_remedies(
    probe: RequestRound, records: Records, endpoint: Endpoint, api: ApiKind
) -> list[str]:
    """Return the sentences that follow the server's messages for the failed `probe` requests."""
    errors = records.errors.values()
    has_token_ids = not isinstance(next(iter(probe.generate_requests())).prompt, str)
    message = "\n".join(e for e in errors if e.startswith(("HTTP ", "error in the stream")))
    fields = {
        name: value
        for name, value in build_common_fields(endpoint).items()
        if name not in ("model", "stream")
    }
    named_fields = [
        name
        for name, value in fields.items()
        if _mentions_field(message, name, *(value if isinstance(value, dict) else ()))
    ]
    remedies = [f"To omit {name}, pass {_format_removal(name)}." for name in named_fields]
    is_over_limit = _LIMIT_VIOLATION.search(message)
    if not is_over_limit and _mentions_field(message, "max_tokens", "max_completion_tokens"):
        remedies.append(_describe_length_remedy(endpoint))
    if not is_over_limit and has_token_ids and _mentions_field(message, *_PROMPT_NAMES):
        remedies.append(f"To send text instead of token ids, pass {_TEXT_SETTING}.")
    if remedies or is_over_limit:
        return remedies

    if _MISSING_ROUTE.search(message) or (api != "chat" and _mentions_field(message, "chat")):
        other_api = "completions" if api == "chat" else "chat"
        return [
            f"The request was for the model {endpoint.model!r} at {endpoint.url}{endpoint.api_path}"
            f"{API_ROUTES[api]}. If the server has only {API_ROUTES[other_api]}, pass its base URL "
            f"and --set benchmark.endpoint={other_api}. Otherwise check --url and --model."
        ]
    if message.startswith(("HTTP 401", "HTTP 403")):
        return ["Check the credentials: benchmark.api_key_env and benchmark.headers."]
    if message.startswith(("HTTP 400", "HTTP 422", "HTTP 500")):
        settings = [_TEXT_SETTING] * has_token_ids + [*map(_format_removal, fields)]
        settings += ["--set benchmark.endpoint=chat"] * (api != "chat")
        return [
            f"If the server rejects a part of the request, try: {', '.join(settings)}.",
            _describe_length_remedy(endpoint),
        ]
    return []


def _mentions_field(message: str, *names: str) -> bool:
    """A quoted key does not count, because a validator may echo the whole request."""
    pattern = "|".join(map(re.escape, names))
    return bool(re.search(rf"(?i)\b({pattern})\b(?!{_ECHOED_VALUE})", message))


def _format_removal(name: str) -> str:
    return f"--set benchmark.extra_body.{name}=null"


def _describe_length_remedy(endpoint: Endpoint) -> str:
    if select_length_field(endpoint) == "max_tokens":
        return f"To send max_completion_tokens instead, pass {_format_removal('max_tokens')}."
    return "To send max_tokens instead, remove benchmark.extra_body.max_tokens."
