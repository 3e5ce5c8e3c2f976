"""HTTP responses for client tests: replayed on a fake clock, or sent by a loopback server."""

import asyncio
import json
import math
import socket
import struct
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

from harness.engines.endpoint import ApiDialect, Endpoint
from harness.load.client import run_load
from harness.load.connection import Connection, PoolState
from harness.load.exchange import ExchangeContext, HttpExchange
from harness.load.records import RoundRecorder
from harness.load.spool import EncodedRequest
from harness.measurement.aggregation import summarize_round
from harness.measurement.validation import find_validation_errors
from harness.redaction.text import Redactor
from harness.spec.benchmark import Timeouts
from harness.spec.recipe import Recipe
from harness.workload.workload import Request, RequestRound

STREAM_HEADERS = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
LAST_CHUNK = b"0\r\n\r\n"


def encode_chunk(body):
    return b"%x\r\n%b\r\n" % (len(body), body)


def encode_event(**fields):
    return encode_chunk(b"data: %b\n\n" % json.dumps(fields).encode())


def encode_token(text=" the", finish_reason=None):
    return encode_event(choices=[{"text": text, "finish_reason": finish_reason}])


def encode_delta(**fields):
    return encode_event(choices=[{"delta": fields}])


DONE_EVENT = encode_chunk(b"data: [DONE]\n\n")


def encode_stream_end(completion_tokens, prompt=8, finish="length", **usage):
    usage |= {"prompt_tokens": prompt, "completion_tokens": completion_tokens}
    return (
        encode_token("", finish) + encode_event(choices=[], usage=usage) + DONE_EVENT + LAST_CHUNK
    )


def encode_response(status, body):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


def make_recipe(model="m", isl=8, osl=4, streams=1, **benchmark):
    scenario = {"model": model, "target_isl": isl, "target_osl": osl, "target_concurrency": streams}
    return Recipe.model_validate({"scenario": scenario, "benchmark": benchmark})


def evaluate_records(records, added_tokens=0, **benchmark):
    """Return the metrics and validation errors of a round."""
    metrics = summarize_round(records, make_recipe(**benchmark), None)
    return metrics, find_validation_errors(
        [records], metrics, make_recipe(**benchmark), added_tokens
    )


def replay_response(
    timeline, requested_tokens, *, isl=8, shared_tokens=0, reads_per_parse=1, count_tokens=None
):
    """Return the records of one request, sent at time 0, that reads `timeline` and then EOF.

    `timeline` has (milliseconds, bytes) pairs. Deferred parsing runs every `reads_per_parse` reads.
    """
    sock = mock.Mock(**{"send.side_effect": len, "fileno.return_value": 0})
    pool_state, recorder, end_calls, tasks = PoolState(), RoundRecorder(), [], deque()
    pool_state.clock.offset_s = 0
    connection = pool_state.connections_by_fd[0] = Connection(sock, None, pool_state)
    pool = SimpleNamespace(acquire_connection=lambda: connection, release_connection=lambda _: None)
    task_queue = SimpleNamespace(defer_task=tasks.append)
    context = ExchangeContext(
        pool,
        recorder,
        Timeouts(),
        Redactor(),
        task_queue,
        lambda *arguments: end_calls.append(arguments),
        None,
    )
    with (
        mock.patch("harness.load.exchange.monotonic", return_value=0.0) as clock,
        mock.patch("asyncio.get_running_loop"),
    ):
        HttpExchange(
            context,
            0,
            EncodedRequest(b"", isl, requested_tokens, shared_tokens, math.nan),
            math.nan,
            0,
        ).start_request()
        for count, (ms, data) in enumerate([*timeline, (timeline[-1][0], b"")], 1):
            clock.return_value = ms / 1e3
            timestamp = struct.pack("ll", *divmod(round(ms * 1e6), 10**9))
            sock.recvmsg.return_value = data, [(0, 0, timestamp)], 0, None
            connection.receive_data()
            if count % reads_per_parse == 0:
                connection.flush_reads()
            while tasks and (end_calls or count % reads_per_parse == 0):
                tasks.popleft()()
            if end_calls:
                break
    recorder.heartbeat_times_s.extend([0, 0.001])
    return recorder.build_records(0, 0, None, count_tokens)


def make_round(count, concurrency=1, osl=4, due_s=lambda index: None):
    def generate_requests():
        return (Request([index] * 8, 8, osl, due_s(index)) for index in range(count))

    return RequestRound(generate_requests, count, concurrency)


def send_round(
    url, request_round, *, timeouts=None, dialect=None, api_key=None, api="completions", **options
):
    endpoint = Endpoint(url, "m", dialect or ApiDialect(), api_key)
    return run_load(
        endpoint, request_round, api=api, timeouts=Timeouts(**timeouts or {}), **options
    )


class ServerRequest:
    """A request received by the mock server. `sent_s` has the write time of each token."""

    def __init__(self, index, headers, body, reader, writer):
        self.index, self.headers, self.body = index, headers, body
        self.arrived_s, self.sent_s = time.monotonic(), []
        self.peer = writer.get_extra_info("peername")
        self.reader, self.writer = reader, writer

    async def write_bytes(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def stream_tokens(self, first_s=0.0, gap_s=0.0, **usage):
        await self.write_bytes(STREAM_HEADERS)
        for index in range(self.body["max_tokens"]):
            await asyncio.sleep(gap_s if index else first_s)
            self.sent_s.append(time.monotonic())
            await self.write_bytes(encode_token())
        usage.setdefault("prompt", len(self.body.get("prompt", ())))
        await self.write_bytes(encode_stream_end(self.body["max_tokens"], **usage))

    def reset_connection(self):
        sock = self.writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()


@contextmanager
def run_mock_server(handler=ServerRequest.stream_tokens, *, metrics=None, tls=None):
    """Run a server on a thread that calls `await handler(request)` for every POST."""
    state = SimpleNamespace(requests=[], in_flight=0, max_in_flight=0)

    async def serve_request(reader, writer):
        headers = (await reader.readuntil(b"\r\n\r\n")).decode()
        if headers.startswith("GET /v1/models"):
            return writer.write(encode_response(200, b'{"data": [{"id": "m"}]}'))
        if headers.startswith("GET"):
            has_metrics = metrics and headers.startswith("GET /metrics")
            return writer.write(metrics() if has_metrics else encode_response(404, b""))
        length = int(headers.lower().split("content-length:")[1].split()[0])
        body = json.loads(await reader.readexactly(length))
        state.requests.append(
            request := ServerRequest(len(state.requests), headers, body, reader, writer)
        )
        state.in_flight += 1
        state.max_in_flight = max(state.max_in_flight, state.in_flight)
        try:
            return await handler(request)
        finally:
            state.in_flight -= 1

    async def serve_connection(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while not writer.is_closing():
                await serve_request(reader, writer)
        writer.close()

    async def run_server():
        state.loop, state.stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(serve_connection, "127.0.0.1", 0, ssl=tls, backlog=1024)
        state.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        listening.set()
        await state.stop.wait()
        server.close()

    listening = threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(run_server(),))
    thread.start()
    listening.wait()
    try:
        yield state
    finally:
        state.loop.call_soon_threadsafe(state.stop.set)
        thread.join()
