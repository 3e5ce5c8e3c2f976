"""Base URLs, rejected requests, headers and body fields of servers behind a gateway."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from wire import make_recipe

from harness.engines.external import attach_server
from harness.engines.model_cards import select_model_card
from harness.engines.server_url import set_server_url
from harness.errors import EngineError, InputError
from harness.measurement.measurement import Measurement
from harness.redaction.commands import format_command
from harness.redaction.values import redact_recipe
from harness.results.series import compute_workload_key
from harness.results.servers import normalize_address
from harness.spec.case import Case
from harness.spec.layers import parse_assignments
from harness.spec.lists import ListOptions, read_list
from harness.spec.loading import load_case
from harness.spec.settings import Settings
from harness.workload.generator import _derive_seed
from harness.workload.workload import Request, RequestRound

SECRET = "s3cr3t-value"


class GatewayHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        gateway = self.server
        gateway.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=None))
        if self.path == f"{gateway.base_path}/models" and gateway.models_status == 200:
            self.send_body(200, json.dumps({"data": gateway.cards}))
        else:
            self.send_body(404 if gateway.models_status == 200 else gateway.models_status, "")

    def do_POST(self):
        gateway = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        gateway.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        if self.path not in [gateway.base_path + route for route in gateway.routes]:
            self.send_body(404, "Not Found")
        elif error := gateway.validate_body(body):
            self.send_body(400, json.dumps(error))
        else:
            usage = {"prompt_tokens": 2, "completion_tokens": 1}
            event = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}
            self.send_body(200, f"data: {json.dumps(event)}\n\n")

    def send_body(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def gateway():
    with ThreadingHTTPServer(("127.0.0.1", 0), GatewayHandler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.base_path, server.routes = "/v1", ["/completions", "/chat/completions"]
        server.models_status, server.cards = 200, [{"id": "m", "owned_by": "vllm"}]
        server.validate_body = lambda body: None
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


def load_flags(*assignments):
    flags = ["model=m", "isl=2", "osl=1", "concurrency=1", *assignments]
    return load_case(None, parse_assignments(flags, "--set"), Settings.from_cwd())


def send_probe(url, *assignments):
    case = set_server_url(load_flags(*assignments), url)
    benchmark = case.recipe.benchmark
    prompt = "a b" if benchmark.endpoint == "chat" or benchmark.prompts == "text" else [1, 2]
    workload = SimpleNamespace(
        build_probe=lambda _: RequestRound(lambda: iter([Request(prompt, 2, 1)]), 1, 1),
        build_warmup=lambda _: RequestRound(lambda: iter(()), 0, 1),
        count_tokens=None,
    )
    prepared_case = SimpleNamespace(case=case, workload=workload)
    Measurement(attach_server(url, case.recipe), prepared_case, None).run_warmup()


@pytest.mark.parametrize("models_status", [200, 404])
@pytest.mark.parametrize(
    ("url_path", "expected_path"),
    [
        ("", "/v1/completions"),
        ("", "/completions"),
        ("/team", "/team/v1/completions"),
        ("/openai/v1", "/openai/v1/completions"),
        ("/v1beta/openai/", "/v1beta/openai/completions"),
        ("/api/v3", "/api/v3/completions"),
        ("/models", "/models/completions"),
        ("/inference/chat/completions/", "/inference/chat/completions"),
    ],
)
def test_routes_are_appended_to_the_base_url(gateway, url_path, expected_path, models_status):
    gateway.base_path = re.sub("(/chat)?/completions", "", expected_path)
    gateway.models_status = models_status
    send_probe(gateway.url + url_path)
    assert gateway.requests[-1].path == expected_path


def test_denied_models_route_is_not_an_error(gateway):
    gateway.models_status = 403
    send_probe(gateway.url + "/v1")


def test_chat_route_has_the_series_of_the_chat_endpoint():
    by_route = set_server_url(load_flags(), "gateway.test/api/v3/chat/completions")
    by_setting = set_server_url(load_flags("endpoint=chat"), "gateway.test/api/v3")
    assert by_route.recipe == by_setting.recipe
    assert normalize_address(by_route.url) == normalize_address(by_setting.url)


@pytest.mark.parametrize(
    ("route", "assignment", "message"),
    [
        ("chat/completions", "endpoint=completions", "benchmark.endpoint=completions contradicts"),
        ("completions", "endpoint=chat", "benchmark.endpoint=chat contradicts"),
        ("embeddings", "seed=0", "/embeddings, which cannot be measured"),
        ("responses/", "seed=0", "/responses, which cannot be measured"),
    ],
)
def test_contradicting_or_unsupported_route_is_rejected(route, assignment, message):
    with pytest.raises(InputError, match=message):
        set_server_url(load_flags(assignment), f"gateway.test/v1/{route}")


def test_other_models_of_a_gateway_do_not_set_the_engine_or_context_limit(gateway):
    gateway.cards = [{"id": f"x{n}", "owned_by": "vllm", "max_model_len": 4} for n in range(500)]
    gateway.cards.append({"id": "provider/m"})
    server = attach_server(gateway.url, make_recipe())
    assert (server.adapter.name, server.endpoint.model) == ("openai", "provider/m")


def test_model_is_selected_among_similar_names():
    cards = [{"id": f"org/x{n}"} for n in range(500)] + [{"id": "a/llama"}, {"id": "p/b/Llama"}]
    assert select_model_card("b/llama", cards, "S")["id"] == "p/b/Llama"
    with pytest.raises(EngineError, match="several models that match llama"):
        select_model_card("llama", cards, "S")
    with pytest.raises(EngineError, match=r"serves a/llama, .* and 492 more"):
        select_model_card("a/lama", cards, "S")


def apply_suggested_settings(url):
    """Return the settings that the error suggests, after checking that they work."""
    with pytest.raises(EngineError) as raised:
        send_probe(url)
    settings = re.findall(r"--set ([\w.]+=\w+)", str(raised.value))
    send_probe(url, *settings)
    return settings


@pytest.mark.parametrize(
    ("field", "build_error"),
    [
        ("ignore_eos", lambda body: {"detail": [{"loc": ["body", "ignore_eos"], "input": body}]}),
        ("stream_options", lambda _: {"error": "Unknown name include_usage"}),
        ("cache_salt", lambda _: {"error": "Bad Request", "message": ["cache_salt is unknown"]}),
        ("temperature", lambda _: {"error": {"message": "Unsupported.", "param": "temperature"}}),
        ("max_tokens", lambda _: {"error": {"message": "Use 'max_completion_tokens' instead."}}),
    ],
)
def test_rejected_field_names_the_setting_that_removes_it(gateway, field, build_error):
    gateway.validate_body = lambda body: field in body and build_error(body)
    assert apply_suggested_settings(gateway.url) == [f"benchmark.extra_body.{field}=null"]
    length_field = "max_completion_tokens" if field == "max_tokens" else "max_tokens"
    assert gateway.requests[-1].body[length_field] == 1


def test_rejected_token_ids_name_the_prompts_setting(gateway):
    gateway.validate_body = lambda body: body["prompt"] == [1, 2] and "prompt must be a string"
    assert apply_suggested_settings(gateway.url) == ["benchmark.prompts=text"]


def test_missing_completions_route_names_the_endpoint_setting(gateway):
    gateway.routes = ["/chat/completions"]
    assert apply_suggested_settings(gateway.url) == ["benchmark.endpoint=chat"]


def test_rejection_without_a_cause_names_every_setting(gateway):
    gateway.validate_body = lambda body: "ignore_eos" in body and "Bad Request"
    assert "benchmark.extra_body.ignore_eos=null" in apply_suggested_settings(gateway.url)


def test_headers_are_sent_with_every_request_and_redacted_in_errors(gateway, monkeypatch):
    monkeypatch.setenv("TENANT", f"{SECRET}\n")
    monkeypatch.setenv("RECIPEBENCH_API_KEY", "replaced-key")
    gateway.validate_body = lambda body: f"unknown tenant {SECRET}"
    with pytest.raises(EngineError, match=r"unknown tenant \*\*\*"):
        send_probe(gateway.url, "headers.authorization=Token ${TENANT}", "headers.X-Id=TENANT")
    assert {request.body is None for request in gateway.requests} == {True, False}
    for request in gateway.requests:
        assert request.headers.get_all("Authorization") == [f"Token {SECRET}"]
        assert request.headers["X-Id"] == SECRET


@pytest.mark.parametrize(("value", "problem"), [("", "is not set"), (f"{SECRET}\r\nA: b", "break")])
def test_invalid_header_variable_is_rejected_before_a_request(gateway, monkeypatch, value, problem):
    monkeypatch.setenv("TENANT", value)
    with pytest.raises(InputError, match=f"headers.X-Id: .* TENANT .*{problem}") as raised:
        send_probe(gateway.url, "headers.X-Id=TENANT")
    assert (SECRET in str(raised.value), gateway.requests) == (False, [])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        (f"headers.X-Id={SECRET}", "headers.X-Id: should be the upper-case name"),
        ("headers.X-Id=hf_s3cr3t", "headers.X-Id: should be the upper-case name"),
        (f'headers.X-Id="{SECRET}\\n${{A}}"', "headers.X-Id: should be the upper-case name"),
        (f"headers.X-Id=[{SECRET}]", "headers.X-Id: should be a valid string"),
        (f'headers="X-Id: {SECRET}"', "headers: should be lines"),
        (f'headers={{"X-Id: {SECRET}": A}}', "headers: has an invalid header name"),
        ("headers.content-length=A", "framing"),
        ("headers={X-Id: A, x-id: B}", "set twice"),
        ("extra_body.messages=[]", "messages: cannot be changed"),
        ("extra_body.stream=null", "stream: cannot be changed"),
        ("extra_body.n=2", "n: should be 1"),
        ("extra_body.max_completion_tokens=5", "--osl"),
        ("extra_body={max_tokens: null, max_completion_tokens: null}", "output length"),
    ],
)
def test_invalid_header_or_body_field_is_rejected_and_not_echoed(assignment, message):
    with pytest.raises(InputError, match=message) as raised:
        load_flags(assignment)
    assert "s3cr3t" not in str(raised.value)


def test_extra_body_is_merged_recursively(gateway):
    fields = "{ignore_eos: null, cache_salt: null, n: 1, stream_options: {a: 2}, b: {c: null}}"
    send_probe(gateway.url, f"extra_body={fields}", "extra_body.temperature=0.5")
    assert gateway.requests[-1].body == {
        "model": "m",
        "prompt": [1, 2],
        "max_tokens": 1,
        "temperature": 0.5,
        "stream": True,
        "stream_options": {"include_usage": True, "a": 2},
        "n": 1,
        "b": {},
    }


def test_list_overrides_remove_a_field_and_keep_headers_out_of_the_id(tmp_path):
    (tmp_path / "chat.yaml").write_text(
        "scenario: {model: m, target_isl: 2, target_osl: 1, target_concurrency: 1}\n"
        "benchmark: {extra_body: {top_k: 1, ignore_eos: true}}"
    )
    (path := tmp_path / "list.yml").write_text(
        f"- recipe: {tmp_path}/chat.yaml\n"
        "  overrides: {extra_body: {ignore_eos: null}, headers: {X-Id: TENANT}}"
    )
    (case,) = read_list(path, Settings.from_cwd(), ListOptions())
    assert case.recipe.benchmark.extra_body == {"top_k": 1, "ignore_eos": None}
    assert case.id == "chat[extra_body.ignore_eos:none]"


def test_extra_body_changes_the_series_and_headers_do_not():
    settings = {}, {"headers": {"X-Id": "TENANT"}}, {"extra_body": {"ignore_eos": None}}
    recipes = [make_recipe(**benchmark) for benchmark in settings]
    keys = [compute_workload_key(Case("id", recipe), "CPU", False) for recipe in recipes]
    assert keys[0] == keys[1] != keys[2]
    assert len({_derive_seed(recipe, None) for recipe in recipes}) == 1


def test_stored_values_follow_the_allow_list():
    public = ["headers.Authorization=Token ${A}", "extra_body.reasoning_effort=low"]
    case = load_flags(*public, f"extra_body.user={SECRET}", "extra_body.ignore_eos=null")
    stored = redact_recipe(case.recipe.dump_resolved())["benchmark"]
    assert stored["headers"] == {"Authorization": "Token ${A}"}
    assert stored["extra_body"] | {"user": ""} == {
        "reasoning_effort": "low",
        "ignore_eos": None,
        "user": "",
    }
    overrides = f"extra_body.user={SECRET}", f"benchmark={{extra_body: {{user: {SECRET}}}}}"
    commands = [format_command(["recipebench", "--set", override]) for override in overrides]
    assert SECRET not in repr([stored, case.reproduce_command, commands])
    assert "Token ${A}" in case.reproduce_command


def test_each_case_of_a_shared_server_has_its_own_headers_and_body_fields(gateway, monkeypatch):
    monkeypatch.setenv("TENANT", SECRET)
    shared_server = attach_server(gateway.url, make_recipe())
    recipe = make_recipe(headers={"X-Id": "TENANT"}, extra_body={"cache_salt": None})
    first, second = shared_server.apply_recipe(recipe), shared_server.apply_recipe(make_recipe())
    assert (first.endpoint.headers, second.endpoint.headers) == ({"X-Id": SECRET}, {})
    assert (first.may_cache_prompts, second.may_cache_prompts) == (True, False)
    assert second.redactor.redact(f"log {SECRET}") == "log ***"
