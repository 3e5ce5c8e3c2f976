"""The HTTP server. Its event loop runs in a separate thread, so it responds during model steps."""

import asyncio
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import uvloop
from aiohttp import web
from msgspec.json import encode

from harness.embedded.codec import TextCodec
from harness.embedded.engine import InferenceEngine, TokenOutput
from harness.embedded.logprobs import format_chat_logprobs, format_completion_logprobs
from harness.embedded.profiler import StepProfiler
from harness.embedded.protocol import CompletionRequest, build_sequence, parse_request
from harness.embedded.scheduler import SequenceState, TopLogprobs
from harness.errors import InputError


class CompletionDelta(NamedTuple):
    tokens: list[int]
    text: str
    finish_reason: str | None
    logprobs: list[TopLogprobs]


class CompletionServer:
    def __init__(
        self, engine: InferenceEngine, codec: TextCodec, trace_directory: Path | None = None
    ) -> None:
        self.engine, self.codec, self.config = engine, codec, engine.config
        self.queues: dict[SequenceState, asyncio.Queue[TokenOutput]] = {}
        self.has_work = threading.Event()
        self.profiler = trace_directory and StepProfiler(engine, trace_directory, self.has_work.set)

    def serve_forever(self, listener: socket.socket) -> NoReturn:
        """Run the engine on the calling thread, so that a failed step terminates the process."""
        loop = uvloop.new_event_loop()
        application = self._build_application()
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listener, backlog=4096).start())
        threading.Thread(target=loop.run_forever, daemon=True).start()
        run_step = (self.profiler or self.engine).run_step
        while True:
            self.has_work.wait()
            self.has_work.clear()
            while (outputs := run_step()) is not None:
                loop.call_soon_threadsafe(self._dispatch_outputs, outputs)

    def _dispatch_outputs(self, outputs: list[TokenOutput]) -> None:
        for output in outputs:
            if queue := self.queues.get(output.sequence):
                queue.put_nowait(output)

    def _build_application(self) -> web.Application:
        model = {"id": self.config.model, "object": "model", "owned_by": "recipebench"}
        card = model | {"created": int(time.time()), "max_model_len": self.config.max_seq_len}
        static_bodies = {
            "/health": {},
            "/version": {"version": version("pytest-recipebench")},
            "/v1/models": {"object": "list", "data": [card]},
            "/facts": self.engine.get_runtime_info(),
        }

        async def handle_static_route(http: web.Request) -> web.Response:
            return web.json_response(static_bodies[http.path])

        application = web.Application(client_max_size=2**20 + 64 * self.config.max_seq_len)
        application.add_routes(web.get(path, handle_static_route) for path in static_bodies)
        application.router.add_get("/metrics", self._handle_metrics)
        application.router.add_post("/v1/completions", self._handle_completion)
        application.router.add_post("/v1/chat/completions", self._handle_completion)
        if self.profiler:
            application.router.add_post("/start_profile", self.profiler.handle_request)
            application.router.add_post("/stop_profile", self.profiler.handle_request)
        return application

    async def _handle_metrics(self, http: web.Request) -> web.Response:
        waiting_count = sum(not sequence.computed_tokens for sequence in self.queues)
        running_count = len(self.queues) - waiting_count
        return web.Response(text=self.engine.metrics.format_text(waiting_count, running_count))

    async def _handle_completion(self, http: web.Request) -> web.StreamResponse:
        is_chat, vocab_size = http.path == "/v1/chat/completions", self.engine.model.arch.vocab_size
        try:
            request = parse_request(await http.read())
            if request.model not in (None, self.config.model):
                message = f"The served model is {self.config.model}, not {request.model}."
                return _build_error_response(404, message)
            sequence = build_sequence(request, self.codec, self.config, vocab_size, is_chat=is_chat)
        except InputError as error:
            return _build_error_response(400, str(error))
        self.queues[sequence] = asyncio.Queue()
        self.engine.add_sequence(sequence)
        self.has_work.set()
        try:
            return await self._send_response(http, request, sequence, is_chat)
        finally:
            sequence.is_aborted = True
            del self.queues[sequence]

    async def _send_response(
        self, http: web.Request, request: CompletionRequest, sequence: SequenceState, is_chat: bool
    ) -> web.StreamResponse:
        kind = "chat.completion" + ".chunk" * request.stream if is_chat else "text_completion"
        envelope = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        envelope["model"] = self.config.model

        def build_body(delta: CompletionDelta) -> dict[str, Any]:
            choice: dict[str, Any] = {"index": 0, "finish_reason": delta.finish_reason}
            if is_chat:
                message = {"role": "assistant", "content": delta.text}
                choice["delta" if request.stream else "message"] = message
            else:
                choice["text"] = delta.text
            if request.return_token_ids:
                choice["token_ids"] = delta.tokens
            if delta.logprobs:
                format_logprobs = format_chat_logprobs if is_chat else format_completion_logprobs
                choice["logprobs"] = format_logprobs(delta.logprobs, self.codec.decode_token)
            return envelope | {"choices": [choice]}

        if not request.stream:
            (delta,) = [delta async for delta in self._iter_deltas(sequence, interval=None)]
            body = encode(build_body(delta) | {"usage": _build_usage(sequence)})  # NaN is null.
            return web.json_response(body=body)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(http)
            async for delta in self._iter_deltas(sequence, self.config.stream_interval):
                await response.write(_encode_event(build_body(delta)))
            if request.stream_options and request.stream_options.include_usage:
                usage_body = envelope | {"choices": [], "usage": _build_usage(sequence)}
                await response.write(_encode_event(usage_body))
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _iter_deltas(
        self, sequence: SequenceState, interval: int | None
    ) -> AsyncIterator[CompletionDelta]:
        """Yield the first token, then every `interval` tokens; all at the end if it is None."""
        queue, decode_token = self.queues[sequence], self.codec.create_decoder()
        tokens: list[int] = []
        start, delta_size, finish_reason = 0, 1 if interval else None, None
        while not finish_reason:
            _, token, finish_reason = await queue.get()
            tokens.append(token)
            if finish_reason or len(tokens) == delta_size:
                text, end = "".join(map(decode_token, tokens)), start + len(tokens)
                yield CompletionDelta(tokens, text, finish_reason, sequence.logprobs[start:end])
                tokens, start, delta_size = [], end, interval


def _build_usage(sequence: SequenceState) -> dict[str, int]:
    prompt, total = sequence.prompt_length, len(sequence.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": total - prompt, "total_tokens": total}


def _encode_event(body: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % encode(body)


def _build_error_response(status: int, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "code": status}
    return web.json_response({"error": error}, status=status)
