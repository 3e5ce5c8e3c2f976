"""Incremental parsing of an HTTP response into a token stream."""

from array import array

import httptools

from harness.load.sse import MAX_EVENT_BYTES, ServerError, SseParser, StreamError
from harness.load.stream import TokenStream

_MAX_BYTES_PER_TOKEN = 4096
_MAX_ERROR_BODY_BYTES = 2**16


class ResponseParser:
    """Call `feed_reads` until `ended_s` is set, then `finalize_stream`.

    Both raise StreamError. Memory and time are bounded by `requested_tokens`.
    """

    def __init__(self, requested_tokens: int) -> None:
        self.stream = TokenStream(requested_tokens)
        self.ended_s: float | None = None
        """When the message ended or the connection closed."""
        self.keep_alive = False
        self.received_bytes = 0
        self._status = 0
        self._is_complete = False
        self._max_bytes = MAX_EVENT_BYTES  # Increased after the headers.
        self._max_body_bytes = 4 * MAX_EVENT_BYTES + _MAX_BYTES_PER_TOKEN * requested_tokens
        self._error_body = b""
        self._sse = SseParser()
        self._fragments: list[bytes] = []
        self._fragment_times_s: list[float] = []
        self.on_body = self._fragments.append
        self._parser = httptools.HttpResponseParser(self)

    def feed_reads(self, reads: list[bytes], times_s: list[float]) -> None:
        """Parse `reads`. An empty read means EOF."""
        fragments, fragment_times_s = self._fragments, self._fragment_times_s
        feed_data = self._parser.feed_data
        for data, now_s in zip(reads, times_s, strict=True):
            try:
                feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                if not self._is_complete:
                    raise StreamError(f"the response is not valid HTTP: {error}") from None
                self.keep_alive = False
            while len(fragment_times_s) < len(fragments):
                fragment_times_s.append(now_s)
            if self._is_complete or not data:
                self.ended_s = now_s
                self.keep_alive &= self._is_complete
                break
        self.received_bytes += sum(map(len, reads))
        self._process_fragments()

    def _process_fragments(self) -> None:
        fragments, fragment_times_s = self._fragments, self._fragment_times_s
        if fragments and self._status == 200:
            self.stream.add_events(*self._sse.parse_events(fragments, fragment_times_s))
        elif fragments:
            self._error_body += b"".join(fragments)
            if len(self._error_body) > _MAX_ERROR_BODY_BYTES:
                raise self._build_http_error()
        fragments.clear()
        fragment_times_s.clear()
        if self.received_bytes > self._max_bytes:
            raise StreamError(f"the response exceeds {self._max_bytes:,} bytes")

    def finalize_stream(self, now_s: float) -> "array[float]":
        """Validate the complete response and return the arrival time of each token chunk."""
        if not self._status:
            raise StreamError("the server closed the connection without a response")
        if self._status != 200:
            raise self._build_http_error()
        stream = self.stream
        try:
            for event in self._sse.flush_events():
                stream.add_events([event], [now_s])
        except ServerError:
            raise
        except StreamError:
            raise StreamError("the stream was truncated inside an event") from None
        times_s = stream.compute_chunk_times_s()
        if not times_s and self._sse.non_event_data:
            raise ServerError(self._sse.non_event_data, "the response is not a stream of events")
        if not times_s and stream.completion_tokens:
            raise StreamError(f"the usage is {stream.completion_tokens}, but no tokens arrived")
        if not times_s or stream.completion_tokens == 0:
            raise StreamError("the response contains no tokens")
        if stream.finish_reason is None and stream.done_s is None:
            raise StreamError("the stream was truncated: neither a finish reason nor [DONE]")
        return times_s

    def close(self) -> None:
        """Break the reference cycle with the parser, so that this is freed without the GC."""
        del self._parser

    def _build_http_error(self) -> ServerError:
        return ServerError(self._error_body, f"HTTP {self._status}")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200 and not self._is_complete:
            self._status, self._max_bytes = status, self._max_body_bytes
            self.keep_alive = status == 200 and self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = bool(self._status)
