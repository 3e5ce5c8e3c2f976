"""The load generator: sends requests on schedule and records each token's arrival time."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from time import monotonic, thread_time
from typing import Any

from harness.engines.endpoint import Endpoint
from harness.errors import RecipeBenchError
from harness.load.connection_pool import ConnectionPool, raise_open_file_limit
from harness.load.deferred_tasks import DeferredTaskQueue
from harness.load.encoding import ApiKind, build_request_encoder
from harness.load.event_loop import run_event_loop
from harness.load.exchange import ExchangeContext, HttpExchange
from harness.load.hangs import CHECK_INTERVAL_S, HangDetector
from harness.load.records import HEARTBEAT_INTERVAL_S, Records, RoundRecorder
from harness.load.spool import EncodedRequest, RequestSpool, open_spool
from harness.redaction.text import Redactor
from harness.spec.benchmark import Timeouts
from harness.workload.workload import RequestRound

_TIMER_RESOLUTION_S = 0.001
_SENDS_BETWEEN_POLLS = 1024
_OPEN_LOOP_POOL_SIZE = 32
"""The number of connections opened in advance for an open loop without a concurrency limit."""
_MAX_FAILURE_STREAK = 1000


def run_load(
    endpoint: Endpoint,
    request_round: RequestRound,
    *,
    api: ApiKind,
    timeouts: Timeouts,
    count_tokens: Callable[[str], int | None] | None = None,
    on_progress: Callable[[int], None] | None = None,
    check: Callable[[], None] | None = None,
    hang_detector: HangDetector | None = None,
    hidden_values: Iterable[str] = (),
    observe: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Records:
    """Encode, send and parse one round, blocking until it ends. Callable from any thread.

    `on_progress` receives the number of ended requests. If `check` raises RecipeBenchError,
    requests in flight fail with its message and no more are sent. Both run four times per second
    inside the timed loop, which is on a worker thread if the caller already runs an event loop.
    `hang_detector` is updated before each `check`, which decides whether to raise.
    `observe()` is entered on the calling thread and encloses only connecting and sending.
    `count_tokens` is called afterwards, for responses without usage. `hidden_values` and the API
    key are removed from the recorded error messages.
    """
    redactor = Redactor([*hidden_values, endpoint.api_key or ""])
    detector = hang_detector or HangDetector(timeouts.stall_s)
    raise_open_file_limit(_get_max_in_flight(request_round))

    async def send_requests() -> _RoundExecutor:
        executor = _RoundExecutor(
            endpoint, request_round, timeouts, spool, on_progress, check, detector, redactor
        )
        await executor.send_requests()
        return executor

    # Entering the spool encodes the requests, or forks the producer, before `observe` starts.
    with open_spool(request_round, build_request_encoder(endpoint, api)) as spool, observe():
        executor = run_event_loop(send_requests)
    return executor.parse_responses(count_tokens)


def _get_max_in_flight(request_round: RequestRound) -> int | None:
    if request_round.concurrency is None or request_round.request_count is None:
        return request_round.concurrency
    return min(request_round.concurrency, request_round.request_count)


class _RoundExecutor:
    def __init__(
        self,
        endpoint: Endpoint,
        request_round: RequestRound,
        timeouts: Timeouts,
        spool: RequestSpool,
        on_progress: Callable[[int], None] | None,
        check: Callable[[], None] | None,
        hang_detector: HangDetector,
        redactor: Redactor,
    ) -> None:
        self.recorder = RoundRecorder()
        self.start_s = self._cpu_s = self._last_check_s = 0.0
        self.abort_reason: str | None = None
        self._request_round, self._spool = request_round, spool
        is_unbounded = request_round.request_count is None
        self._duration_s = (is_unbounded and request_round.duration_s) or math.inf
        self._on_progress, self._check_abort = on_progress, check
        self._hang_detector = hang_detector
        self._deferred_tasks = DeferredTaskQueue()
        self._context = ExchangeContext(
            ConnectionPool(endpoint.url, timeouts.connect_s),
            self.recorder,
            timeouts,
            redactor,
            self._deferred_tasks,
            self._on_exchange_end,
            reuses_connections=None if endpoint.dialect.supports_keep_alive else False,
        )
        self._loop = asyncio.get_running_loop()
        self._completion: asyncio.Future[None] = self._loop.create_future()
        self._in_flight: set[HttpExchange] = set()
        self._slot_release_times_s: deque[float] = deque()
        """The release time of each free concurrency slot that has been used before."""
        self._next_request: EncodedRequest | None = None
        self._dispatch_handle: asyncio.Handle | None = None
        self._started_count = 0

    async def send_requests(self) -> None:
        self._loop.set_exception_handler(self._on_loop_exception)
        try:
            await self._context.pool.fill_pool(self._compute_initial_pool_size())
            self.start_s, start_cpu_s = monotonic(), thread_time()
            self._last_check_s = self.start_s
            self._record_heartbeat()
            self._loop.call_later(CHECK_INTERVAL_S, self._run_periodic_checks)
            self._dispatch_requests()
            await self._completion
            self.recorder.heartbeat_times_s.append(monotonic())
            self._cpu_s = thread_time() - start_cpu_s
        finally:
            self._completion.cancel()
            self._context.pool.close()

    def parse_responses(self, count_tokens: Callable[[str], int | None] | None) -> Records:
        """Finish the deferred parsing and build the records. This needs no event loop."""
        self._deferred_tasks.drain_tasks()
        self._hang_detector.record_token(self._context.last_token_s)
        recorder = self.recorder
        recorder.fallback_timestamp_count = self._context.pool.clock.fallback_timestamp_count
        if self._on_progress:
            self._on_progress(recorder.request_count)
        return recorder.build_records(self.start_s, self._cpu_s, self.abort_reason, count_tokens)

    def _compute_initial_pool_size(self) -> int:
        if (max_in_flight := _get_max_in_flight(self._request_round)) is not None:
            return max_in_flight
        # A server without keep-alive may block one thread per idle connection.
        pool_size = 0 if self._context.reuses_connections is False else _OPEN_LOOP_POOL_SIZE
        return min(pool_size, self._request_round.request_count or 0)

    def _dispatch_requests(self) -> None:
        """Start every request that is due and has a free slot, then schedule the next call."""
        if self._dispatch_handle:
            self._dispatch_handle.cancel()
            self._dispatch_handle = None
        concurrency = self._request_round.concurrency or math.inf
        for _ in range(_SENDS_BETWEEN_POLLS):
            if self._completion.done() or len(self._in_flight) >= concurrency:
                return
            now_s = monotonic()
            if self._is_sending_done(now_s):
                if not self._in_flight:
                    self._completion.set_result(None)
                return
            request = self._next_request = self._next_request or self._spool.pop_request()
            wait_s = self.start_s + request.due_s - now_s if request else _TIMER_RESOLUTION_S
            if request is None or wait_s > 0:
                wait_s = max(wait_s, _TIMER_RESOLUTION_S)
                self._dispatch_handle = self._loop.call_later(wait_s, self._dispatch_requests)
                return
            self._start_request(request, now_s, reuses_slot=self._started_count >= concurrency)
        self._dispatch_handle = self._loop.call_soon(self._dispatch_requests)

    def _is_sending_done(self, now_s: float) -> bool:
        if self.abort_reason is not None or now_s - self.start_s >= self._duration_s:
            return True
        return self._next_request is None and self._spool.is_exhausted

    def _start_request(self, request: EncodedRequest, now_s: float, *, reuses_slot: bool) -> None:
        due_s = self.start_s + request.due_s
        if reuses_slot:
            released_s = self._slot_release_times_s.popleft()
            ready_s = due_s if due_s > released_s else released_s
        else:
            ready_s = now_s if math.isnan(due_s) else due_s
        exchange = HttpExchange(self._context, self._started_count, request, due_s, ready_s)
        self._next_request = None
        self._started_count += 1
        self._in_flight.add(exchange)
        exchange.start_request()

    def _on_exchange_end(self, exchange: HttpExchange, now_s: float) -> None:
        self._in_flight.remove(exchange)
        if self._request_round.concurrency:
            self._slot_release_times_s.append(now_s)
        failure_count = self.recorder.consecutive_failures
        if failure_count >= _MAX_FAILURE_STREAK and not self._is_sending_done(now_s):
            error = next(reversed(self.recorder.errors.values()))
            self.abort_reason = f"Stopped after {_MAX_FAILURE_STREAK} consecutive failures: {error}"
        self._dispatch_requests()

    def _record_heartbeat(self) -> None:
        if not self._completion.done():
            self.recorder.heartbeat_times_s.append(monotonic())
            self._loop.call_later(HEARTBEAT_INTERVAL_S, self._record_heartbeat)

    def _run_periodic_checks(self) -> None:
        if self._completion.done():
            return
        self._loop.call_later(CHECK_INTERVAL_S, self._run_periodic_checks)
        self._update_hang_detector()
        try:
            self._spool.check_producer()
            if self._check_abort:
                self._check_abort()
        except RecipeBenchError as error:
            self.abort_reason = str(error)
            for exchange in list(self._in_flight):
                exchange.fail_request(self.abort_reason)
            self._dispatch_requests()
        self._context.pool.flush_idle_reads()
        now_s = monotonic()
        for exchange in list(self._in_flight):
            exchange.enforce_timeouts(now_s)
        if self._on_progress:
            self._on_progress(self.recorder.request_count)

    def _update_hang_detector(self) -> None:
        detector, now_s = self._hang_detector, monotonic()
        detector.record_interval(now_s - self._last_check_s, bool(self._in_flight))
        self._last_check_s = now_s
        if detector.is_hung:  # On a busy loop, tokens may be waiting to be parsed.
            self._context.pool.flush_all_reads()
            self._deferred_tasks.drain_tasks()
        detector.record_token(self._context.last_token_s)

    def _on_loop_exception(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Fail the round: by default the loop only logs a callback's exception, and would hang."""
        if not self._completion.done():
            error = context.get("exception") or RuntimeError(context["message"])
            self._completion.set_exception(error)
