import asyncio
import itertools
import multiprocessing
import os
import signal
import socket
import ssl
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013
from wire import (
    LAST_CHUNK,
    STREAM_HEADERS,
    ServerRequest,
    encode_chunk,
    encode_response,
    encode_stream_end,
    encode_token,
    evaluate_records,
    make_round,
    run_mock_server,
    send_round,
)

from harness.engines.endpoint import ApiDialect
from harness.errors import EngineError, InputError
from harness.load import clock, spool
from harness.load.clock import enable_kernel_timestamps
from harness.load.records import write_records
from harness.measurement.validation import count_added_tokens
from harness.workload.workload import Request, RequestRound


@pytest.mark.timing
def test_metrics_match_server_side_timings():
    with run_mock_server(lambda request: request.stream_tokens(0.4, 0.1)) as server:
        metrics, _ = evaluate_records(send_round(server.url, make_round(8, 4, osl=5)))
    arrival_s, first_token_s, last_token_s = np.array(
        [(request.arrived_s, *request.sent_s[::4]) for request in server.requests]
    ).T
    assert (metrics["requests_ok"], metrics["input_tokens"], metrics["output_tokens"]) == (
        8,
        64,
        40,
    )
    assert metrics["ttft_ms_mean"] == approx(1e3 * np.mean(first_token_s - arrival_s), rel=0.1)
    assert metrics["tpot_ms_mean"] == approx(
        1e3 * np.mean(last_token_s - first_token_s) / 4, rel=0.1
    )
    assert metrics["output_tok_s"] == approx(40 / (last_token_s.max() - arrival_s.min()), rel=0.1)
    assert metrics["concurrency_max"] == server.max_in_flight == 4
    assert len({request.peer for request in server.requests}) == 4


@pytest.mark.timing
def test_late_read_keeps_the_token_arrival_time(metronome):
    stall_times_s = iter([1.0])
    # Linux starts to timestamp packets some time after the first socket asks, so ask early.
    with socket.socket() as early_socket:
        enable_kernel_timestamps(early_socket)
        url, request_round = metronome(600, 1), make_round(1, osl=1)
        records = send_round(url, request_round, check=lambda: time.sleep(next(stall_times_s, 0)))
    metrics, errors = evaluate_records(records)
    assert metrics["loop_lag_ms_max"] > 900
    assert (metrics["ttft_ms_mean"], errors) == (approx(600, rel=0.3), [])


@pytest.mark.timing
def test_unread_token_backlog_is_reported_as_a_client_bottleneck(metronome):
    stall_times_s = iter([1.0])
    request_round = make_round(1, osl=40)
    _, (error,) = evaluate_records(
        send_round(
            metronome(600, 5), request_round, check=lambda: time.sleep(next(stall_times_s, 0))
        )
    )
    assert error.startswith("The client was the limit")


@pytest.mark.timing
def test_wall_clock_step_does_not_change_metrics(metronome, monkeypatch):
    def measure_stepped_offset_s():
        # Kernel timestamps cannot be shifted, so simulate a clock step at every offset measurement.
        return -3600.0 * next(step_counter)

    step_counter = itertools.count()
    monkeypatch.setattr(clock, "_measure_clock_offset_s", measure_stepped_offset_s)
    records = send_round(metronome(300, 1), make_round(1))
    assert not records.has_kernel_timestamps
    assert evaluate_records(records)[0]["ttft_ms_mean"] == approx(300, rel=0.5)


@pytest.mark.timing
def test_tokens_read_before_a_wall_clock_step_keep_their_times(metronome, monkeypatch):
    def set_wall_clock():
        monkeypatch.setattr(
            clock, "_measure_clock_offset_s", lambda: offset_s - 3600.0 * next(step_counter)
        )

    offset_s, step_counter = clock._measure_clock_offset_s(), itertools.count(1)
    records = send_round(metronome(10, 100), make_round(1, osl=6), check=set_wall_clock)
    assert records.chunk_times_s == approx(0.01 + np.arange(6) / 10, abs=0.2)


def test_request_larger_than_the_socket_buffer_is_sent_completely():
    prompt = "0123456789" * 2**20
    with run_mock_server() as server:
        records = send_round(
            server.url, RequestRound(lambda: iter([Request(prompt, 8, 2)] * 2), 2, 1)
        )
    assert len(records.successful_rows) == 2
    assert [request.body["prompt"] == prompt for request in server.requests] == [True, True]


def test_request_has_common_and_dialect_fields():
    request_round = RequestRound(lambda: iter([Request("héllo", 2, 3)]), 1, 1)
    with run_mock_server() as server:
        send_round(
            f"{server.url}/llm",
            request_round,
            api="chat",
            api_key="k-123",
            dialect=ApiDialect(request_fields={"x": 1}),
        )
    (request,) = server.requests
    assert request.headers.startswith("POST /llm/v1/chat/completions HTTP/1.1\r\n")
    assert "\r\nAuthorization: Bearer k-123\r\n" in request.headers
    assert request.body == {
        "model": "m",
        "messages": [{"role": "user", "content": "héllo"}],
        "max_tokens": 3,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "x": 1,
    }


def test_echoed_api_key_is_redacted_and_malformed_key_is_rejected():
    with run_mock_server(
        lambda request: request.write_bytes(encode_response(401, b"bad key sk-abcdef\x1b[2J"))
    ) as server:
        assert send_round(server.url, make_round(1), api_key="sk-abcdef").errors == {
            0: "HTTP 401: bad key *** [2J"
        }
        with pytest.raises(InputError, match="line break"):
            send_round(server.url, make_round(1), api_key="sk-abc\r\ndef")


def test_https_requires_a_trusted_certificate(find_program, tmp_path, monkeypatch):
    async def handle_request(request):
        if request.index < 6:
            return await request.stream_tokens()
        padding = b": %b\n\n" % (b"x" * 40_000)  # Longer than a TLS record, and than a read.
        await request.write_bytes(
            b'HTTP/1.1 200 OK\r\n\r\n%bdata: {"choices": [{"text": "a"}]}\n\n' % padding
        )
        return request.writer.close()

    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    arguments = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = "-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [find_program("openssl"), *arguments.split(), *files], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with run_mock_server(handle_request, tls=tls) as server:
        assert "certificate verify failed" in send_round(server.url, make_round(1)).errors[0]
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert evaluate_records(send_round(server.url, make_round(6, 2)))[0]["output_tokens"] == 24
        closed = send_round(server.url, make_round(1), timeouts={"request_s": 10})
    assert closed.errors == {0: "the stream was truncated: neither a finish reason nor [DONE]"}


@pytest.mark.timing
def test_open_loop_sends_on_schedule_regardless_of_requests_in_flight():
    with run_mock_server(lambda request: request.stream_tokens(1)) as server:
        rows = send_round(server.url, make_round(50, None, osl=1, due_s=lambda n: n / 200)).rows
    assert server.max_in_flight == 50
    assert (rows["sent_s"] >= rows["due_s"]).all()
    assert np.median(rows["sent_s"] - rows["due_s"]) < 0.05


def generate_unbounded_requests(pause_s=0.0):
    for index in itertools.count():
        yield Request([index] * (1 + index % 50), 1 + index % 50, 1)
        time.sleep(pause_s)


@pytest.mark.timing
def test_unbounded_round_wraps_the_ring_buffer_until_its_duration_ends(monkeypatch):
    monkeypatch.setattr(spool, "RING_BYTES", 2**12)
    with run_mock_server() as server:
        records = send_round(
            server.url, RequestRound(generate_unbounded_requests, None, 1, duration_s=1)
        )
    assert len(records.successful_rows) == len(server.requests) > 20
    assert [request.body["prompt"] for request in server.requests] == [
        request.prompt
        for request in itertools.islice(generate_unbounded_requests(), len(server.requests))
    ]
    assert records.rows["ready_s"].max() < 1 < records.heartbeat_times_s[-1]
    assert not multiprocessing.active_children()


def test_round_larger_than_the_spool_is_sent_completely_and_in_order(monkeypatch):
    monkeypatch.setattr(spool, "RING_BYTES", 2**12)
    with run_mock_server() as server:
        send_round(server.url, make_round(100, osl=1))
    assert [request.body["prompt"][0] for request in server.requests] == list(range(100))


def test_slow_prompt_generation_is_reported_as_a_client_bottleneck(monkeypatch):
    monkeypatch.setattr(spool, "RING_BYTES", 2**10)
    with run_mock_server() as server:
        _, (error,) = evaluate_records(
            send_round(
                server.url, RequestRound(lambda: generate_unbounded_requests(0.1), None, 1, 0.8)
            )
        )
    assert error.startswith("The client was the limit")


def test_prompt_generation_error_aborts_the_round_with_its_message(monkeypatch):
    def generate_requests():
        yield from itertools.islice(generate_unbounded_requests(), 30)
        raise InputError("prompts.jsonl:31: no prompt.")

    monkeypatch.setattr(spool, "RING_BYTES", 2**12)
    with run_mock_server() as server:
        records = send_round(server.url, RequestRound(generate_requests, None, 1, 60))
    assert records.abort_reason == "prompts.jsonl:31: no prompt."


@pytest.mark.parametrize("close_after_s", [0, 0.01])
def test_server_closing_keep_alive_connections_fails_no_request(close_after_s):
    async def close_after_stream(request):
        await request.stream_tokens()
        await asyncio.sleep(close_after_s)
        request.writer.close()

    with run_mock_server(close_after_stream) as server:
        records = send_round(server.url, make_round(40, 4))
    assert (len(records.successful_rows), len(server.requests)) == (40, 40)


def test_connections_are_not_reused_without_keep_alive_support():
    with run_mock_server() as server:
        send_round(server.url, make_round(6, 2), dialect=ApiDialect(supports_keep_alive=False))
    assert len({request.peer for request in server.requests}) == 6


async def write_forever(request, prefix, fragment):
    await request.write_bytes(prefix)
    while True:
        await request.write_bytes(fragment)
        await asyncio.sleep(0)


async def write_and_reset(request, prefix):
    await request.write_bytes(prefix)
    await asyncio.sleep(0.02)
    request.reset_connection()


async def stream_slowly(request):
    await request.write_bytes(STREAM_HEADERS)
    while True:
        await request.write_bytes(encode_token())
        await asyncio.sleep(0.05)


@pytest.mark.parametrize(
    ("faulty_handler", "message"),
    [
        (lambda request: write_and_reset(request, b""), "without a response"),
        (lambda request: write_and_reset(request, STREAM_HEADERS + encode_token()), "truncated"),
        (lambda request: request.reader.read(), "timeouts."),
        (lambda request: request.write_bytes(b"SSH-2.0\r\n"), "not valid HTTP"),
        (
            lambda request: request.write_bytes(STREAM_HEADERS + encode_chunk(b"data: {]\n\n")),
            "not a completion chunk",
        ),
        (
            lambda request: write_forever(request, b"HTTP/1.1 200 OK\r\nX: ", b"x" * 2**16),
            "the response exceeds",
        ),
        (
            lambda request: write_forever(request, STREAM_HEADERS, encode_chunk(b"x" * 2**16)),
            "an event is longer",
        ),
        (
            lambda request: write_forever(
                request, STREAM_HEADERS, encode_chunk(b"data: x\n" * 2**12)
            ),
            "an event is longer",
        ),
        (
            lambda request: write_forever(
                request, STREAM_HEADERS, encode_chunk(b": %b\n\n" % (b"x" * 2**14))
            ),
            "the response exceeds",
        ),
        (
            lambda request: write_forever(request, STREAM_HEADERS, encode_token() * 10),
            "far exceeds max_tokens=4",
        ),
        (
            lambda request: write_forever(request, b"HTTP/1.1 500 X\r\n\r\n", b"x" * 2**12),
            "HTTP 500: xxx",
        ),
        (stream_slowly, "timeouts.request_s"),
    ],
)
def test_faulty_response_fails_only_its_request(faulty_handler, message):
    timeout_s = 1 if "timeouts" in message else 30
    with run_mock_server(
        lambda request: (faulty_handler if request.index == 2 else ServerRequest.stream_tokens)(
            request
        )
    ) as server:
        records = send_round(server.url, make_round(5), timeouts={"request_s": timeout_s})
    assert (list(records.errors), len(records.successful_rows), len(server.requests)) == ([2], 4, 5)
    assert message in records.errors[2]
    assert len(records.errors[2]) <= 400


def test_complete_stream_succeeds_while_its_body_stays_open():
    with run_mock_server(
        lambda request: request.write_bytes(
            STREAM_HEADERS + encode_token() + encode_stream_end(1).removesuffix(LAST_CHUNK)
        )
    ) as server:
        assert len(send_round(server.url, make_round(2, osl=1)).successful_rows) == 2


def test_unreachable_server_fails_every_request_and_the_probe():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        records, aborted_records = (
            send_round(url, make_round(5, 2)),
            send_round(url, make_round(5000, 2)),
        )
    assert "5 of 5 requests failed: cannot connect" in evaluate_records(records)[1][0]
    assert "1000 consecutive failures" in aborted_records.abort_reason
    assert len(aborted_records.rows) < 1010
    with pytest.raises(EngineError, match="cannot connect"):
        count_added_tokens(records)


def test_failed_check_aborts_the_round_and_keeps_its_records():
    def check_server():
        if len(server.requests) == 7:
            raise EngineError("The engine exited with status 9.")

    progress = []
    with run_mock_server(
        lambda request: request.stream_tokens(0 if request.index < 5 else 60)
    ) as server:
        records = send_round(
            server.url, make_round(20, 2), check=check_server, on_progress=progress.append
        )
    assert records.abort_reason == "The engine exited with status 9."
    assert (len(records.successful_rows), list(records.errors.values())) == (
        5,
        [records.abort_reason] * 2,
    )
    assert (len(server.requests), progress[-1]) == (7, 7)


def test_interrupt_closes_the_connections_and_propagates():
    async def send_sigint(request):
        os.kill(os.getpid(), signal.SIGINT)
        await request.reader.read()

    with run_mock_server(send_sigint) as server:
        with pytest.raises(KeyboardInterrupt):
            send_round(server.url, make_round(3))
        deadline = time.monotonic() + 10
        while server.in_flight and time.monotonic() < deadline:
            time.sleep(0.01)
        assert (server.in_flight, len(server.requests)) == (0, 1)


def test_callback_exception_propagates_without_hanging_the_round():
    with (
        run_mock_server(lambda request: request.stream_tokens(60)) as server,
        pytest.raises(ZeroDivisionError),
    ):
        send_round(server.url, make_round(1), check=lambda: 1 / 0)


def test_records_are_written_with_their_rounds_and_errors(tmp_path):
    with run_mock_server(
        lambda request: (
            request.write_bytes(encode_response(503, b"busy"))
            if request.index == 4
            else request.stream_tokens()
        )
    ) as server:
        rounds = [send_round(server.url, make_round(count)) for count in (3, 0, 2)]
    write_records(rounds, tmp_path / "requests.parquet")
    frame = pd.read_parquet(tmp_path / "requests.parquet")
    assert frame[["round", "request"]].to_numpy().tolist() == [
        [0, 0],
        [0, 1],
        [0, 2],
        [2, 0],
        [2, 1],
    ]
    assert frame["error"].dropna().to_dict() == {4: "HTTP 503: busy"}
    assert frame["ttft_ms"].notna().tolist() == frame["ok"].tolist() == [True] * 4 + [False]
