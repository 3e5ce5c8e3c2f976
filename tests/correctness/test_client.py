"""The output check's requests, to a server with scripted faults."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.correctness.client import CheckClient
from harness.correctness.prompts import Prompt, PromptLimits
from harness.engines.adapters.custom import CustomAdapter
from harness.engines.endpoint import Endpoint
from harness.engines.server import Server
from harness.errors import DeadlineExceededError, EngineError
from harness.redaction.text import Redactor

SECRET = "k3yW0rdSecret"


@contextmanager
def open_client(respond, concurrency=2, timeout_s=60, check_abort=lambda: None, extra_body=()):
    """`respond` maps a request's fields to a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.wfile.write(f"HTTP/1.0 {status} X\r\n\r\n{json.dumps(body)}".encode())

    class HttpServer(ThreadingHTTPServer):
        request_queue_size = 128

    with HttpServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = Endpoint(
            f"http://127.0.0.1:{http.server_port}", "m", extra_body=dict(extra_body)
        )
        server = Server(
            adapter=CustomAdapter("test"), endpoint=endpoint, redactor=Redactor([SECRET])
        )
        try:
            yield CheckClient(server, PromptLimits(concurrency, 1, 1, 99), timeout_s, check_abort)
        finally:
            http.shutdown()


def make_prompts(count, api="completions"):
    return [Prompt("test", str(index), api) for index in range(count)]


def test_all_requests_of_the_concurrency_are_in_flight_together():
    barrier = threading.Barrier(64)

    def respond(fields):
        barrier.wait(60)
        return 200, {"choices": [{"text": f"{fields['prompt']}:{fields['max_tokens']}"}]}

    with open_client(respond, concurrency=64) as client:
        responses = client.collect_responses(make_prompts(128))
    assert [r.output.text for r in responses] == [f"{index}:16" for index in range(128)]


def test_a_chat_request_is_greedy_whatever_the_extra_body_sets():
    requests = []
    extra_body = {
        "temperature": 1,
        "min_tokens": 99,
        "ignore_eos": None,
        "max_tokens": None,
        "n": 1,
    }
    answer = 200, {"choices": [{"message": {"content": "a"}}]}
    with open_client(lambda f: requests.append(f) or answer, extra_body=extra_body) as client:
        client.collect_responses(make_prompts(1, "chat"))
    assert requests == [
        {"model": "m", "messages": [{"role": "user", "content": "0"}], "n": 1, "temperature": 0}
        | {"stream": False, "max_completion_tokens": 8, "logprobs": True, "top_logprobs": 5}
    ]


@pytest.mark.parametrize(
    ("message", "is_finite"),
    [("Out of range float values are not JSON compliant: nan", False), ("No finance", True)],
)
def test_an_error_is_redacted_and_may_show_non_finite_logprobs(message, is_finite):
    with open_client(lambda _: (400, {"message": f"{message} {SECRET}"})) as client:
        (response,) = client.collect_responses(make_prompts(1))
    assert (response.error, response.is_finite) == (f"HTTP 400: {message} ***", is_finite)


def raise_deadline_error():
    raise DeadlineExceededError


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"timeout_s": 0.1}, EngineError),
        ({"check_abort": raise_deadline_error}, DeadlineExceededError),
    ],
)
def test_a_server_that_does_not_answer_ends_the_check(options, error_type):
    with (
        open_client(lambda _: threading.Event().wait(), **options) as client,
        pytest.raises(error_type),
    ):
        client.collect_responses(make_prompts(4))
