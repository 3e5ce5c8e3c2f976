"""Runs the client's event loop from any thread, including one that already runs a loop."""

import asyncio
import gc
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, TypeVar

import uvloop

_ResultT = TypeVar("_ResultT")
_INTERRUPT_POLL_INTERVAL_S = 0.25
_GC_THRESHOLDS = 5000, 2**30
"""Collect only the youngest generation: scanning older objects would stall the loop."""
_gc_lock = threading.Lock()
_saved_gc_thresholds: list[tuple[int, ...]] = []


def run_event_loop(main: Callable[[], Coroutine[Any, Any, _ResultT]]) -> _ResultT:
    """Run `main()` on a new event loop and block until it ends.

    If the calling thread already runs a loop, the new loop runs on a worker thread. An interrupt
    in the caller then cancels `main` and waits for its cleanup before it propagates.
    """
    caller_loop = None
    with suppress(RuntimeError):
        caller_loop = asyncio.get_running_loop()
    with _limit_garbage_collection():
        return _run_on_worker_thread(main) if caller_loop else uvloop.run(main())


def _run_on_worker_thread(main: Callable[[], Coroutine[Any, Any, _ResultT]]) -> _ResultT:
    stop_signal: Future[None] = Future()

    async def run_until_stopped() -> _ResultT:
        task = asyncio.create_task(main())
        asyncio.wrap_future(stop_signal).add_done_callback(lambda _: task.cancel())
        return await task

    caller_task = asyncio.current_task()
    cancel_count = caller_task.cancelling() if caller_task else 0
    context = copy_context()
    with ThreadPoolExecutor(1, "recipebench-load") as executor:
        try:
            result = executor.submit(lambda: context.run(uvloop.run, run_until_stopped()))
            while not wait([result], _INTERRUPT_POLL_INTERVAL_S).done:
                # On SIGINT, `asyncio.run` cancels its task instead of raising KeyboardInterrupt.
                if caller_task and caller_task.cancelling() > cancel_count:
                    raise asyncio.CancelledError
        except BaseException:
            stop_signal.cancel()
            raise
    return result.result()


@contextmanager
def _limit_garbage_collection() -> Iterator[None]:
    """Apply `_GC_THRESHOLDS`, which are process-wide, until the last overlapping loop ends."""
    with _gc_lock:
        _saved_gc_thresholds.append(gc.get_threshold())
        gc.set_threshold(*_GC_THRESHOLDS)
    try:
        yield
    finally:
        with _gc_lock:
            gc.set_threshold(*_saved_gc_thresholds.pop())
