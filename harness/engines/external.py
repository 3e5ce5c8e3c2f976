"""Connect to an external server: one that is already running at a URL."""

import json
import os
from dataclasses import replace
from functools import cache

from harness.engines.adapter import parse_model_cards
from harness.engines.adapters.custom import CustomAdapter
from harness.engines.endpoint import REQUEST_ERRORS, Endpoint, build_prompt_fields
from harness.engines.model_cards import ModelCard, matches_model, select_model_card
from harness.engines.registry import iter_adapters
from harness.engines.server import Server
from harness.engines.server_url import API_ROUTES, parse_server_url
from harness.errors import EngineError
from harness.spec.benchmark import Benchmark
from harness.spec.recipe import Recipe
from harness.workload.context_limit import ContextLimit
from harness.workload.lengths import compute_length_distributions

_GENERIC_ADAPTER = CustomAdapter("openai")
_ERROR_STATUSES = (401, 403, 502, 503, 504)
_ROUTE_STATUSES = (200, 400, 422, 429, 500)
"""These show that a route exists, even if it rejects the body."""


def attach_server(url: str, recipe: Recipe) -> Server:
    """Identify the server at `url`, and check that it has the recipe's model and context."""
    model, benchmark = recipe.scenario.model, recipe.benchmark
    endpoint, cards = _locate_api(url, recipe)
    card = select_model_card(model, cards, endpoint.url)

    @cache
    def fetch(path: str) -> str | None:
        if path == "/v1/models":  # A gateway's other models may have other engines and limits.
            return json.dumps({"data": [card]})
        return endpoint.fetch_body(path, benchmark.timeouts.connect_s)

    matches = (adapter for adapter in iter_adapters() if adapter.matches_server([card], fetch))
    adapter = next(matches, _GENERIC_ADAPTER)
    reported = adapter.read_reported_config(fetch, "")
    context_limit = card.get("max_model_len") or reported.properties.get("max_seq_len")
    if isinstance(context_limit, int):
        compute_length_distributions(recipe, ContextLimit(context_limit, "the server"))
    server = Server(
        adapter=adapter,
        endpoint=replace(endpoint, model=card["id"], dialect=adapter.dialect),
        redactor=recipe.build_redactor(),
        reported_config=reported,
    ).apply_recipe(recipe)

    notes = []
    has_options = recipe.llm_api_options.dump_configured() or recipe.engine_options
    if has_options or recipe.env or recipe.buckets:
        notes.append(
            "The server was already running, so the recipe's llm_api_options, engine_options, "
            "env and buckets were not applied."
        )
    if not matches_model(card, model):
        notes.append(f"The server calls its model {card['id']!r}.")
    if benchmark.prompt_seed is not None:
        notes.append(
            f"benchmark.prompt_seed={benchmark.prompt_seed} repeats prompts that may be in the "
            "server's prefix cache."
        )
    # A gateway may drop the request fields that bypass the cache.
    return replace(server, notes=tuple(notes), may_cache_prompts=True)


def _locate_api(url: str, recipe: Recipe) -> tuple[Endpoint, list[ModelCard]]:
    """Return the endpoint at whose `api_path` the server answers, and the models that it lists."""
    (root, api_paths), benchmark = parse_server_url(url), recipe.benchmark
    endpoint = Endpoint(root, recipe.scenario.model, api_key=os.environ.get(benchmark.api_key_env))
    endpoint = endpoint.apply_benchmark(benchmark)
    candidates, statuses = [replace(endpoint, api_path=path) for path in api_paths], []
    for candidate in candidates:
        status, body = _request_models(candidate, benchmark)
        if status == 200 and (cards := parse_model_cards(body)):
            return candidate, cards
        statuses.append(status)

    # A gateway may lack /models or deny access to it, so only the measured route is conclusive.
    if len(candidates) > 1 or statuses[0] in _ERROR_STATUSES:
        for candidate in candidates:
            if (status := _probe_route(candidate, benchmark)) in _ROUTE_STATUSES:
                return candidate, []
            statuses.append(status)
    error_status = next((status for status in statuses if status in _ERROR_STATUSES), None)
    if error_status in (401, 403):
        problem = "rejects the API key in" if endpoint.api_key else "requires an API key in"
        raise EngineError(
            f"{root} answers {error_status}: it {problem} the variable {benchmark.api_key_env}. "
            "If it expects another header than 'Authorization: Bearer', check benchmark.headers. "
            "If it allows only /chat/completions, set benchmark.endpoint=chat."
        )
    if error_status:
        raise EngineError(f"{root} answers {error_status}. Wait until it has finished starting.")
    return candidates[0], []


def _request_models(endpoint: Endpoint, benchmark: Benchmark) -> tuple[int, bytes]:
    try:
        return endpoint.send_request("/v1/models", benchmark.timeouts.connect_s)
    except REQUEST_ERRORS as error:
        cause = getattr(error, "strerror", None) or repr(error)
        raise EngineError(
            f"No server answers at {endpoint.url}: {cause}. Check the URL, and that the server "
            "has finished starting."
        ) from None


def _probe_route(endpoint: Endpoint, benchmark: Benchmark) -> int:
    """Request one token from the route of `benchmark.endpoint`, and return the status."""
    fields: dict[str, object] = {"model": endpoint.model, "max_tokens": 1, "stream": True}
    fields |= build_prompt_fields(benchmark.endpoint, "Hello")
    path, timeout_s = "/v1" + API_ROUTES[benchmark.endpoint], benchmark.timeouts.connect_s
    try:
        status, body = endpoint.send_request(path, timeout_s, json.dumps(fields).encode())
    except REQUEST_ERRORS as error:
        return 200 if isinstance(error, TimeoutError) else 404  # The engine may have queued it.
    is_web_page = status == 200 and body.lstrip().startswith(b"<")  # Served for any path.
    return 404 if is_web_page else status
