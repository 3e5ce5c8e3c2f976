"""Send the output check's requests: concurrent, greedy, untimed and not streamed."""

import json
import re
import selectors
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

from harness.correctness.prompts import Prompt, PromptLimits
from harness.correctness.responses import TOP_LOGPROB_COUNT, Response, parse_response
from harness.engines.endpoint import REQUEST_ERRORS, build_prompt_fields, read_response
from harness.engines.server import Server
from harness.engines.server_url import API_ROUTES
from harness.errors import EngineError
from harness.load.encoding import build_common_fields, select_length_field
from harness.load.hangs import CHECK_INTERVAL_S
from harness.load.sse import ServerError

_LOGPROB_FIELDS = {
    "completions": {"logprobs": TOP_LOGPROB_COUNT},
    "chat": {"logprobs": True, "top_logprobs": TOP_LOGPROB_COUNT},
}
_MAX_ERROR_LENGTH = 300
_NON_FINITE_ERROR = re.compile(r"(?i)\bnan\b|out of range float")
"""Python's JSON encoder raises this for a log-probability, and the server returns it."""


@dataclass(frozen=True)
class CheckClient:
    server: Server
    limits: PromptLimits
    timeout_s: float
    check_abort: Callable[[], None]
    """Called while a response is pending. It may raise."""

    def collect_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        """Ask for text alone if the server rejects log-probabilities."""
        responses = list(self._send_requests(prompts, has_logprobs=True))
        if all(response.output is None and response.is_finite for response in responses):
            return list(self._send_requests(prompts, has_logprobs=False))
        return responses

    def _send_requests(self, prompts: Sequence[Prompt], has_logprobs: bool) -> Iterator[Response]:
        """Read the responses in order. Those that arrive early wait in their sockets."""
        in_flight: deque[tuple[Prompt, HTTPConnection]] = deque()
        with ExitStack() as cleanup:
            for prompt in prompts:
                if len(in_flight) >= self.limits.concurrency:
                    yield self._receive_response(*in_flight.popleft())
                path = f"/v1{API_ROUTES[prompt.api]}"
                body = json.dumps(self._build_fields(prompt, has_logprobs)).encode()
                try:
                    connection = self.server.endpoint.start_request(path, self.timeout_s, body)
                except REQUEST_ERRORS as error:
                    yield self._build_failure(prompt, error)
                else:
                    cleanup.callback(connection.close)
                    in_flight.append((prompt, connection))
            for request in in_flight:
                yield self._receive_response(*request)

    def _build_fields(self, prompt: Prompt, has_logprobs: bool) -> dict[str, Any]:
        fields = build_common_fields(endpoint := self.server.endpoint)
        for name in ("stream_options", "min_tokens", "logprobs", "top_logprobs"):
            fields.pop(name, None)
        fields |= {"stream": False, "temperature": 0}
        fields[select_length_field(endpoint)] = self.limits.output_tokens
        fields |= build_prompt_fields(prompt.api, prompt.text)
        return fields | _LOGPROB_FIELDS[prompt.api] if has_logprobs else fields

    def _receive_response(self, prompt: Prompt, connection: HTTPConnection) -> Response:
        try:
            self._wait_until_readable(connection)
            status, body = read_response(connection)
            if status != 200:
                raise ServerError(body, f"HTTP {status}")
            return parse_response(prompt, body)
        except (*REQUEST_ERRORS, ServerError) as error:
            return self._build_failure(prompt, error)

    def _wait_until_readable(self, connection: HTTPConnection) -> None:
        deadline_s = time.monotonic() + self.timeout_s
        with selectors.PollSelector() as selector:
            selector.register(connection.sock, selectors.EVENT_READ)
            while not selector.select(CHECK_INTERVAL_S):
                self.check_abort()
                if time.monotonic() > deadline_s:
                    raise TimeoutError

    def _build_failure(self, prompt: Prompt, error: Exception) -> Response:
        if isinstance(error, TimeoutError):
            timeout = f"benchmark.timeouts.stall_s={self.timeout_s:g}"
            problem = f"did not answer a request of the output check within {timeout}"
            raise EngineError(self.server.describe_failure(problem)) from None
        message = self.server.redactor.redact(str(error) or repr(error))
        is_finite = not _NON_FINITE_ERROR.search(message)
        return Response(prompt, None, message[:_MAX_ERROR_LENGTH], is_finite)
