"""Parse a server URL: a base URL as an OpenAI client takes it, or the URL of a route."""

import re
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.spec.case import Case

API_ROUTES = {"completions": "/completions", "chat": "/chat/completions"}
"""By `benchmark.endpoint`, relative to the base URL."""

# After no version, `/models` belongs to the base URL, as on Azure AI Foundry.
_ROUTE_SUFFIX = re.compile(r"((?:/chat)?/completions|(?<=/v\d)/models)$")
_UNSUPPORTED_ROUTE = re.compile(
    r"(/(embeddings|responses|messages|rerank|score|classify|pooling|moderations|realtime|batches"
    r"|(de)?tokenize|invocations|completion|generate(_stream)?|api/chat"
    r"|audio/(speech|transcriptions|translations)|images/(generations|edits|variations))"
    r"|:(streamG|g)enerateContent)$"
)


class ServerUrl(NamedTuple):
    root: str
    """Without the route, a final `/v1` or a trailing slash. It identifies the server."""
    api_paths: tuple[str, ...]
    """The paths that may lie between `root` and a route, in order of preference."""


def parse_server_url(url: str) -> ServerUrl:
    url, example = url.strip(), "Write it like http://127.0.0.1:8000."
    if re.search(r"[@?#]", url):  # These components can hold secrets, so `url` is not echoed.
        raise InputError(
            f"The server URL takes no user, password or query. {example} An API key goes into the "
            "variable that benchmark.api_key_env names."
        )
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url):
        raise InputError(f"The server URL {url!r} is not an HTTP address. {example}")
    base_path, route = _split_route(url)
    root = f"{parts.scheme}://{parts.netloc}{base_path.removesuffix('/v1')}"
    if base_path.endswith("/v1"):
        return ServerUrl(root, ("/v1",))
    return ServerUrl(root, ("",) if route else ("/v1", ""))


def set_server_url(case: Case, url: str | None) -> Case:
    """Return `case` for the server at `url`. A route in `url` sets `benchmark.endpoint`."""
    benchmark, (_, route) = case.recipe.benchmark, _split_route(url or "")
    api = next((name for name, path in API_ROUTES.items() if path == route), benchmark.endpoint)
    if api == benchmark.endpoint:
        return replace(case, url=url)
    if "endpoint" in benchmark.model_fields_set:
        error = InputError(
            f"benchmark.endpoint={benchmark.endpoint} contradicts the server URL, which ends in "
            f"{route}. Remove {route} from the URL, or set benchmark.endpoint={api}.",
            "benchmark.endpoint",
        )
        raise InputError(case.add_source_location(error))
    benchmark = benchmark.model_copy(update={"endpoint": api})
    return replace(case, url=url, recipe=case.recipe.model_copy(update={"benchmark": benchmark}))


def _split_route(url: str) -> tuple[str, str]:
    """Return the base path and the route, which may be empty. `url` may be malformed."""
    path = re.sub(r"^(\w+://)?[^/]*", "", url.strip()).rstrip("/")
    if match := _UNSUPPORTED_ROUTE.search(path):
        raise InputError(
            f"The server URL ends in the route {match[0]}, which cannot be measured. Give the base "
            "URL, such as http://127.0.0.1:8000/v1, and set benchmark.endpoint to completions or "
            "chat."
        )
    base_path = _ROUTE_SUFFIX.sub("", path)
    return base_path, path.removeprefix(base_path)
