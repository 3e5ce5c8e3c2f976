"""The scope of `observe`, and `run_load` on other threads or inside a running event loop."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from wire import LAST_CHUNK, STREAM_HEADERS, encode_token, make_round, run_mock_server, send_round

from harness.load import deferred_tasks, spool


def call_directly(function):
    return function()


def call_on_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


async def call_async(function):
    return function()


def call_in_running_loop(function):
    """Like Jupyter: SIGINT raises KeyboardInterrupt in the caller."""
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(call_async(function))


def call_in_asyncio_run(function):
    """SIGINT cancels the caller's task."""
    return asyncio.run(call_async(function))


def wait_until(condition):
    deadline_s = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


CALLERS = [call_directly, call_on_thread, call_in_running_loop]


@pytest.mark.parametrize("call", CALLERS)
def test_observe_encloses_only_the_sending(monkeypatch, call):
    async def stream_without_usage(request):
        events.append("request")
        await request.write_bytes(STREAM_HEADERS + encode_token("a", "length") + LAST_CHUNK)

    @contextmanager
    def observe_round():
        events.append("enter")
        yield
        events.append("exit")

    def drain_tasks(queue):
        events.append("drain")
        original_drain_tasks(queue)

    events, original_drain_tasks = [], deferred_tasks.DeferredTaskQueue.drain_tasks
    monkeypatch.setattr(deferred_tasks.DeferredTaskQueue, "drain_tasks", drain_tasks)
    monkeypatch.setattr(deferred_tasks, "_IDLE_LAG_THRESHOLD_S", 0)
    request_round = make_round(2, due_s=lambda _: events.append("generate"))
    options = {"observe": observe_round, "count_tokens": lambda _: events.append("count") or 1}
    with run_mock_server(stream_without_usage) as server:
        records = call(lambda: send_round(server.url, request_round, **options))
    assert " ".join(events) == "generate generate enter request request exit drain count count"
    assert len(records.successful_rows) == 2


def test_producer_is_forked_before_observe_is_entered(monkeypatch):
    @contextmanager
    def observe_round():
        assert len(multiprocessing.active_children()) == 1
        yield

    monkeypatch.setattr(spool, "RING_BYTES", 2**12)
    with run_mock_server() as server:
        records = send_round(server.url, make_round(100, osl=1), observe=observe_round)
    assert len(records.successful_rows) == 100


@pytest.mark.parametrize("call", CALLERS)
def test_round_that_outlasts_its_producer_completes(monkeypatch, call):
    monkeypatch.setattr(spool, "RING_BYTES", 2**12)
    with run_mock_server(lambda request: request.stream_tokens(request.index == 39)) as server:
        records = call(lambda: send_round(server.url, make_round(40, osl=1)))
    assert (len(records.successful_rows), records.abort_reason) == (40, None)


@pytest.mark.parametrize("call", CALLERS)
def test_callback_exception_exits_observe_and_propagates(call):
    @contextmanager
    def observe_round():
        try:
            yield
        except ZeroDivisionError as error:
            errors.append(error)
            raise

    errors = []
    options = {"observe": observe_round, "check": lambda: 1 / 0}
    with (
        run_mock_server(lambda request: request.stream_tokens(60)) as server,
        pytest.raises(ZeroDivisionError) as raised,
    ):
        call(lambda: send_round(server.url, make_round(1), **options))
    assert errors == [raised.value]


@pytest.mark.parametrize("call", [call_in_running_loop, call_in_asyncio_run])
def test_interrupt_stops_the_worker_thread_and_closes_its_connections(call):
    async def send_sigint(request):
        if request.index == 1:
            os.kill(os.getpid(), signal.SIGINT)
        await request.reader.read()

    with run_mock_server(send_sigint) as server:
        threads, start_s = set(threading.enumerate()), time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            call(lambda: send_round(server.url, make_round(9, 2), timeouts={"request_s": 30}))
        assert time.monotonic() - start_s < 10
        assert set(threading.enumerate()) <= threads
        wait_until(lambda: server.in_flight == 0)
        assert len(server.requests) == 2


def test_overlapping_rounds_restore_the_gc_thresholds():
    async def wait_for_release(request):
        while not releases[request.index].is_set():
            await asyncio.sleep(0.01)
        await request.stream_tokens()

    releases, original_thresholds = [threading.Event(), threading.Event()], gc.get_threshold()
    with ThreadPoolExecutor(2) as executor, run_mock_server(wait_for_release) as server:
        first_round = executor.submit(send_round, server.url, make_round(1))
        wait_until(lambda: server.in_flight == 1)
        second_round = executor.submit(send_round, server.url, make_round(1))
        wait_until(lambda: server.in_flight == 2)
        releases[0].set()
        assert len(first_round.result().successful_rows) == 1
        assert gc.get_threshold() != original_thresholds
        releases[1].set()
        assert len(second_round.result().successful_rows) == 1
    assert gc.get_threshold() == original_thresholds
