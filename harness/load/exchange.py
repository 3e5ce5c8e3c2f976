"""The life cycle of one request: connecting, sending, parsing and recording."""

import asyncio
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from time import monotonic

from harness.load.connection import Connection
from harness.load.connection_pool import ConnectionPool
from harness.load.deferred_tasks import DeferredTaskQueue
from harness.load.reads import ReadBatch
from harness.load.records import RequestRecord, RoundRecorder
from harness.load.response import ResponseParser
from harness.load.spool import EncodedRequest
from harness.load.sse import StreamError
from harness.redaction.text import Redactor
from harness.spec.benchmark import Timeouts

_CLOSE_RACE_WINDOW_S = 1.0
"""A server close that races with a request is detected within this time."""
_BODY_END_TIMEOUT_S = 0.1
_DEFERRED_BYTES_PER_TOKEN = 1024
_MAX_ERROR_LENGTH = 400


@dataclass
class ExchangeContext:
    """State shared by all exchanges of a round."""

    pool: ConnectionPool
    recorder: RoundRecorder
    timeouts: Timeouts
    redactor: Redactor
    deferred_tasks: DeferredTaskQueue
    on_end: Callable[["HttpExchange", float], None]
    reuses_connections: bool | None
    """Whether the server keeps a connection open after a stream, or None until observed."""
    last_token_s: float = -math.inf
    """The arrival time of the latest token that has been parsed, of any request."""


class HttpExchange:
    def __init__(
        self,
        context: ExchangeContext,
        request_index: int,
        request: EncodedRequest,
        due_s: float,
        ready_s: float,
    ) -> None:
        self._context = context
        self._index, self._request = request_index, request
        self._due_s, self._ready_s, self._sent_s = due_s, ready_s, ready_s
        self._connection: Connection | None = None
        self._connect_task: asyncio.Task[None] | None = None
        self._is_resent = self._is_failed = False
        self._done_s: float | None = None
        self._ended_s: float | None = None
        self._is_streaming = False
        """Whether the headers started a chunked stream, whose end is detectable without parsing."""
        self._unparsed_batches: list[ReadBatch] = []
        self._deferrable_bytes = _DEFERRED_BYTES_PER_TOKEN * (request.output_tokens + 16)
        """Data beyond this budget is parsed immediately, to stop an oversized response early."""

    @cached_property
    def _response(self) -> ResponseParser:
        """Created on first use, so that it delays no send."""
        return ResponseParser(self._request.output_tokens)

    def start_request(self) -> None:
        if connection := self._context.pool.acquire_connection():
            self._send_request(connection)
        else:
            self._connect_task = asyncio.create_task(self._connect_and_send())

    def enforce_timeouts(self, now_s: float) -> None:
        if not self._connection:
            return
        request_s, stall_s = self._context.timeouts.request_s, self._context.timeouts.stall_s
        if self._done_s is not None:
            if now_s - self._done_s > _BODY_END_TIMEOUT_S:  # [DONE] arrived, but the body is open.
                self._complete_request(self._done_s)
        elif now_s - self._sent_s > request_s:
            self.fail_request(f"timeout: not done in {request_s:g} s (timeouts.request_s)")
        elif self._is_stalled(now_s):
            self._connection.flush_reads()  # The buffer may contain a token or the end.
            self._parse_pending_batches()
            if self._connection and self._is_stalled(now_s):
                self.fail_request(f"timeout: no token for {stall_s:g} s (timeouts.stall_s)")

    def _is_stalled(self, now_s: float) -> bool:
        cutoff_s = now_s - self._context.timeouts.stall_s
        return self._sent_s < cutoff_s and self._response.stream.last_progress_s < cutoff_s

    def fail_request(self, error: str) -> None:
        """Record a failure. Deferred parsing may call this after the exchange has ended."""
        context, now_s = self._context, self._ended_s or monotonic()
        text = context.redactor.redact(error)[:_MAX_ERROR_LENGTH]
        printable = "".join(character if character.isprintable() else " " for character in text)
        context.recorder.record_failure(self._build_row(now_s), sys.intern(printable.strip()))
        self._is_failed = True
        self._response.close()
        self._unparsed_batches.clear()
        if self._ended_s is None:
            self._release_resources(now_s)

    async def _connect_and_send(self) -> None:
        timeout_s = self._context.timeouts.connect_s
        try:
            self._send_request(await self._context.pool.open_connection())
        except TimeoutError:
            self.fail_request(f"cannot connect in {timeout_s:g} s (timeouts.connect_s)")
        except OSError as error:
            self.fail_request(f"cannot connect: {str(error) or type(error).__name__}")
        finally:
            self._connect_task = None  # The loop reports exceptions only of unreferenced tasks.

    def _send_request(self, connection: Connection) -> None:
        self._connection, connection.on_reads = connection, self._on_reads
        self._sent_s = monotonic()
        connection.send_request(self._request.payload)

    def _on_reads(self, reads: ReadBatch) -> None:
        self._deferrable_bytes -= reads.size_bytes
        self._is_streaming |= reads.is_stream_start
        can_defer = self._is_streaming and (reads.is_mid_stream or reads.is_body_end)
        if can_defer and self._deferrable_bytes > 0:
            self._unparsed_batches.append(reads)
            self._context.deferred_tasks.defer_task(self._parse_next_batch)
            if reads.is_body_end:
                self._complete_request(reads.last_arrival_s, reusable=True)
        else:
            self._parse_pending_batches()
            if self._ended_s is None:
                self._parse_batch(reads)

    def _parse_pending_batches(self) -> None:
        while self._unparsed_batches:
            self._parse_next_batch()

    def _parse_next_batch(self) -> None:
        if self._unparsed_batches:
            self._parse_batch(self._unparsed_batches.pop(0))

    def _parse_batch(self, reads: ReadBatch) -> None:
        try:
            self._response.feed_reads(*reads.unpack_reads())
        except StreamError as error:
            self.fail_request(str(error))
            return
        stream, context = self._response.stream, self._context
        context.last_token_s = max(context.last_token_s, stream.last_progress_s)
        self._done_s, ended_s = stream.done_s, self._response.ended_s
        if ended_s is not None and self._ended_s is None and not self._resend_if_stale(ended_s):
            self._complete_request(ended_s, reusable=self._response.keep_alive)

    def _has_response(self) -> bool:
        return self._is_streaming or self._response.received_bytes > 0

    def _resend_if_stale(self, now_s: float) -> bool:
        """Resend the request if the server closed the connection before receiving it.

        Servers close idle connections, and some close after every stream despite keep-alive.
        Any other close is a request failure, which a retry would hide.
        """
        connection, context = self._connection, self._context
        if not connection or self._is_resent or self._has_response():
            return False
        if now_s - self._sent_s > _CLOSE_RACE_WINDOW_S:
            return False
        if self._sent_s - connection.idle_since_s < _CLOSE_RACE_WINDOW_S:
            if context.reuses_connections or not connection.exchange_count:
                return False
            context.reuses_connections = False
        connection.close()
        self._response.ended_s = None
        self._connection, self._is_resent = None, True
        self._connect_task = asyncio.create_task(self._connect_and_send())
        return True

    def _complete_request(self, now_s: float, *, reusable: bool = False) -> None:
        """Release the slot now and defer validation, so that the next request is not delayed."""
        self._request = self._request._replace(payload=b"")
        self._context.deferred_tasks.defer_task(lambda: self._record_outcome(now_s))
        self._release_resources(now_s, reusable=reusable)

    def _record_outcome(self, now_s: float) -> None:
        if self._is_failed:
            return
        try:
            chunk_times_s = self._response.finalize_stream(now_s)
        except StreamError as error:
            self.fail_request(str(error))
            return
        self._response.close()
        stream = self._response.stream
        row = self._build_row(
            now_s,
            ok=True,
            first_token_s=chunk_times_s[0],
            first_answer_s=stream.first_answer_s or math.nan,
            last_token_s=chunk_times_s[-1],
            chunks=len(chunk_times_s),
            input_tokens=stream.prompt_tokens or self._request.input_tokens,
            output_tokens=stream.completion_tokens or math.nan,
            cached_tokens=math.nan if stream.cached_tokens is None else stream.cached_tokens,
            hit_length=stream.finish_reason == "length",
            input_estimated=stream.prompt_tokens is None,
            output_estimated=stream.completion_tokens is None,
        )
        self._context.recorder.record_success(row, chunk_times_s, stream.text)

    def _build_row(self, ended_s: float, **outcome: float) -> RequestRecord:
        request = self._request
        token_counts = request.input_tokens, request.output_tokens, request.shared_tokens
        times_s = self._due_s, self._ready_s, self._sent_s, ended_s
        return RequestRecord(self._index, *token_counts, *times_s, self._is_resent, **outcome)

    def _release_resources(self, now_s: float, *, reusable: bool = False) -> None:
        self._ended_s = now_s
        context = self._context
        if self._connect_task:
            self._connect_task.cancel()
        if connection := self._connection:
            is_reused = connection.exchange_count > 0
            if is_reused and context.reuses_connections is None and self._has_response():
                context.reuses_connections = True
            connection.exchange_count += 1
            if reusable and context.reuses_connections is not False:
                context.pool.release_connection(connection)
            else:
                connection.close()
        self._connection = None
        context.on_end(self, now_s)
