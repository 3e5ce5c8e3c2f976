import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from planned import make_recipe

from harness.engines.external import attach_server
from harness.errors import EngineError, InputError

RECIPE = make_recipe()


@pytest.fixture
def server():
    """Respond to each path in `routes` with its JSON value, or with an integer as the status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.auth_headers.append(self.headers["Authorization"])
            response = http_server.routes.get(self.path, 404)
            self.send_response(response if isinstance(response, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.routes, http_server.auth_headers = {}, []
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


def make_model_routes(*cards):
    return {"/v1/models": {"data": [{"id": "org/model"} | card for card in cards]}}


@pytest.mark.parametrize(
    "suffix", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions "]
)
def test_url_scheme_and_route_suffix_are_optional(server, suffix):
    assert attach_server(server.url + suffix, RECIPE).endpoint.url == server.url
    assert (
        attach_server(server.url.removeprefix("http://") + suffix, RECIPE).endpoint.url
        == server.url
    )


def test_url_path_prefix_is_preserved(server):
    server.routes = {"/team/v1/models": {"data": [{"id": "alias"}]}}
    endpoint = attach_server(f"{server.url}/team/v1", RECIPE).endpoint
    assert (endpoint.url, endpoint.model) == (f"{server.url}/team", "alias")


@pytest.mark.parametrize(
    "url",
    ["", "ftp://127.0.0.1", "http://", "127.0.0.1:port", "127.0.0.1:99999", "a b", "http://[::1"],
)
def test_invalid_url_is_rejected(url):
    with pytest.raises(InputError, match=r"The server URL .* is not an HTTP address"):
        attach_server(url, RECIPE)


@pytest.mark.parametrize(
    "url", ["http://me:secret-value@127.0.0.1", "127.0.0.1/v1?key=secret-value"]
)
def test_secret_in_the_url_is_rejected_and_not_echoed(url):
    with pytest.raises(InputError, match="api_key_env") as raised:
        attach_server(url, RECIPE)
    assert "secret-value" not in str(raised.value)


def test_connection_error_names_the_url():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(EngineError, match=f"{url}: Connection refused"):
            attach_server(url, RECIPE)


@pytest.mark.parametrize(
    ("status", "remedy"), [(401, "RECIPEBENCH_API_KEY"), (503, "finished starting")]
)
def test_error_status_is_reported_with_a_remedy(server, status, remedy):
    server.routes = {"/v1/models": status}
    with pytest.raises(EngineError, match=remedy):
        attach_server(server.url, RECIPE)


def test_the_api_key_comes_from_the_variable_that_the_recipe_names(server, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "secret-value\n")
    attached = attach_server(server.url, make_recipe(benchmark={"api_key_env": "TEAM_KEY"}))
    assert set(server.auth_headers) == {"Bearer secret-value"}
    assert attached.endpoint.api_key == "secret-value"


def test_unidentified_server_uses_the_generic_adapter(server):
    attached = attach_server(server.url, RECIPE)
    assert (attached.adapter.name, attached.endpoint.model) == ("openai", "org/model")
    assert "max_seq_len" not in attached.reported_config.properties
    assert attached.endpoint.dialect.request_fields == {"ignore_eos": True}
    assert attached.notes == ()


@pytest.mark.parametrize(
    ("owner", "name"),
    [("vllm",) * 2, ("sglang",) * 2, ("llamacpp",) * 2, ("tensorrt_llm", "trtllm")],
)
def test_engine_is_detected_from_the_model_owner(server, owner, name):
    server.routes = make_model_routes({"owned_by": owner})
    assert attach_server(server.url, RECIPE).adapter.name == name


def test_each_vllm_attachment_has_a_new_cache_salt(server):
    server.routes = make_model_routes({"owned_by": "vllm", "max_model_len": 4096})
    server.routes["/version"] = {"version": "0.32.0"}
    first, second = attach_server(server.url, RECIPE), attach_server(server.url, RECIPE)
    assert (first.reported_config.version, first.notes) == ("0.32.0", ())
    assert first.reported_config.properties["max_seq_len"] == 4096
    salts = {attached.endpoint.dialect.request_fields["cache_salt"] for attached in (first, second)}
    assert len(salts) == 2


@pytest.mark.parametrize("owner", ["vllm", "unknown"])
def test_requests_beyond_the_servers_context_limit_are_rejected(server, owner):
    server.routes = make_model_routes({"owned_by": owner, "max_model_len": 4096})
    attach_server(server.url, make_recipe(isl=4064, osl=32))
    with pytest.raises(InputError, match=r"4,?096"):
        attach_server(server.url, make_recipe(isl=4065, osl=32))


def test_unapplied_engine_options_get_a_note(server):
    server.routes = make_model_routes({"owned_by": "vllm"})
    (note,) = attach_server(
        server.url, make_recipe(engine="vllm", options={"max_batch_size": 4})
    ).notes
    assert "not applied" in note


@pytest.mark.parametrize(
    ("cards", "expected_model"),
    [
        ([{"id": "adapter", "root": "org/model"}, {}], "org/model"),
        ([{"id": "other"}, {"id": "/models/Model"}], "/models/Model"),
        ([{"id": "other"}, {"id": "prod", "root": "org/model"}], "prod"),
        ([{"id": "alias"}], "alias"),
    ],
)
def test_requests_use_the_servers_model_name(server, cards, expected_model):
    server.routes = make_model_routes(*cards)
    assert attach_server(server.url, RECIPE).endpoint.model == expected_model


@pytest.mark.parametrize(
    "cards",
    [[{"id": "org/other"}], [{"id": "prod", "root": "org/other"}], [{"id": "a"}, {"id": "b"}]],
)
def test_server_with_another_model_is_rejected(server, cards):
    server.routes = make_model_routes(*cards)
    with pytest.raises(EngineError, match="not org/model"):
        attach_server(server.url, RECIPE)
