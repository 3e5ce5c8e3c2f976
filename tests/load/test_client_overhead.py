"""Work that the client defers or skips, so that it reads and sends on time."""

import asyncio
import gc
import socket

import pytest
from wire import (
    LAST_CHUNK,
    STREAM_HEADERS,
    encode_chunk,
    encode_response,
    encode_stream_end,
    encode_token,
    make_round,
    replay_response,
    run_mock_server,
    send_round,
)

from harness.load import acks, connection, deferred_tasks
from harness.load.exchange import HttpExchange

ERROR_EVENT = encode_chunk(b'data: {"error": "lost"}\n\n')


@pytest.fixture
def busy_loop(monkeypatch):
    monkeypatch.setattr(deferred_tasks, "_IDLE_LAG_THRESHOLD_S", 0)


@pytest.mark.usefixtures("busy_loop")
@pytest.mark.parametrize(("max_tasks", "is_parsed_early"), [(1000, False), (2, True)])
@pytest.mark.timing
def test_parsing_is_deferred_until_the_round_ends_or_the_queue_is_full(
    monkeypatch, max_tasks, is_parsed_early
):
    async def handle_request(request):
        if request.index != 1:
            return await request.stream_tokens(0.05, 0.002)
        return await request.write_bytes(STREAM_HEADERS + encode_token() + ERROR_EVENT + LAST_CHUNK)

    monkeypatch.setattr(deferred_tasks, "MAX_PENDING_TASKS", max_tasks)
    progress = []
    with run_mock_server(handle_request) as server:
        records = send_round(server.url, make_round(9, 2, osl=100), on_progress=progress.append)
    assert (any(progress[:-1]), progress[-1]) == (is_parsed_early, 9)
    assert list(records.errors.values()) == ["error in the stream: lost"]
    assert records.successful_rows["chunks"].tolist() == [100] * 8
    assert records.compute_chunk_gaps_ms().mean() > 1
    assert len({request.peer for request in server.requests}) == 2


@pytest.mark.usefixtures("busy_loop")
def test_unparsed_tokens_do_not_trigger_the_stall_timeout():
    with run_mock_server(lambda request: request.stream_tokens(0, 0.02)) as server:
        records = send_round(server.url, make_round(1, osl=100), timeouts={"stall_s": 1})
    assert records.successful_rows["chunks"].tolist() == [100]


@pytest.mark.usefixtures("busy_loop")
def test_oversized_stream_is_parsed_immediately():
    async def stream_forever(request):
        await request.write_bytes(STREAM_HEADERS)
        while True:
            await request.write_bytes(encode_token())
            await asyncio.sleep(0)

    with run_mock_server(stream_forever) as server:
        records = send_round(server.url, make_round(1), timeouts={"request_s": 30})
    assert "far exceeds max_tokens=4" in records.errors[0]


@pytest.mark.usefixtures("busy_loop")
def test_failure_on_a_reused_connection_is_not_retried():
    async def handle_request(request):
        return request.reset_connection() if request.index == 2 else await request.stream_tokens()

    with run_mock_server(handle_request) as server:
        records = send_round(server.url, make_round(4))
    assert records.errors == {2: "the server closed the connection without a response"}


def test_error_event_is_detected_while_the_stream_stays_open():
    with run_mock_server(
        lambda request: request.write_bytes(STREAM_HEADERS + encode_token() + ERROR_EVENT)
    ) as server:
        records = send_round(server.url, make_round(1), timeouts={"request_s": 30})
    assert records.errors == {0: "error in the stream: lost"}
    assert records.duration_s < 10


@pytest.mark.parametrize(
    "headers",
    [
        encode_response(200, b""),
        encode_response(503, b""),
        STREAM_HEADERS + LAST_CHUNK,
        STREAM_HEADERS.replace(b"200", b"204"),
    ],
)
def test_headers_that_end_the_response_are_parsed_immediately(headers):
    assert replay_response(
        [(5, headers), (900, b"late")], 1, reads_per_parse=100
    ).duration_s == pytest.approx(0.005)


def test_connection_close_header_prevents_reuse():
    headers = STREAM_HEADERS.replace(b"OK", b"OK\r\nConnection: Close")
    with run_mock_server(
        lambda request: request.write_bytes(headers + encode_token() + encode_stream_end(1))
    ) as server:
        assert len(send_round(server.url, make_round(3, osl=1)).successful_rows) == 3
    assert len({request.peer for request in server.requests}) == 3


@pytest.mark.parametrize(
    ("no_delay", "min_connections", "is_delay_safe"),
    [(True, 4, True), (False, 4, False), (True, 5, False)],
)
@pytest.mark.timing
def test_delayed_acks_require_many_connections_and_a_successful_probe(
    monkeypatch, no_delay, min_connections, is_delay_safe
):
    async def handle_request(request):
        sock = request.writer.get_extra_info("socket")
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, no_delay)
        await request.stream_tokens(0.06, 0.002)

    pool_state = connection.PoolState()
    monkeypatch.setattr("harness.load.connection_pool.PoolState", lambda: pool_state)
    monkeypatch.setattr(acks, "DELAYED_ACK_MIN_CONNECTIONS", min_connections)
    with run_mock_server(handle_request) as server:
        assert len(send_round(server.url, make_round(4, 4, osl=600)).successful_rows) == 4
    assert pool_state.ack_policy._is_delay_safe == is_delay_safe


def test_ended_exchange_is_freed_without_the_garbage_collector():
    async def handle_request(request):
        await (
            request.stream_tokens()
            if request.index % 2
            else request.write_bytes(STREAM_HEADERS + encode_token() + ERROR_EVENT + LAST_CHUNK)
        )

    gc.collect()
    gc.disable()
    try:
        with run_mock_server(handle_request) as server:
            assert len(send_round(server.url, make_round(40, 4)).successful_rows) == 20
        assert not [instance for instance in gc.get_objects() if type(instance) is HttpExchange]
    finally:
        gc.enable()
