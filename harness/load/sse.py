"""Parsing of server-sent events from arbitrarily fragmented response bodies."""

import codecs
import json
from collections.abc import Iterator

MAX_EVENT_BYTES = 2**20
_MAX_NON_EVENT_BYTES = 4096


class StreamError(Exception):
    """A response is not a valid token stream. Only its request fails."""


class ServerError(StreamError):
    """The server reported that the request failed."""

    def __init__(self, body: bytes, prefix: str = "error in the stream") -> None:
        text = body.decode(errors="replace")
        try:
            detail = json.loads(text)
        except (ValueError, RecursionError):
            detail = text
        if isinstance(detail, dict) and isinstance(detail.get("error"), dict):
            detail = detail["error"]
        parameter = detail.get("param") if isinstance(detail, dict) else None
        for key in ("detail", "message", "error"):  # Beside a message, `error` is a status text.
            if isinstance(detail, dict):
                detail = detail.get(key) or detail
        if parameter and str(parameter) not in str(detail):
            detail = f"{detail} (parameter: {parameter})"
        super().__init__(f"{prefix}: {detail}" if detail else prefix)


class SseParser:
    """Returns the data of each event as soon as its terminating blank line has arrived."""

    def __init__(self) -> None:
        self.non_event_data = b""
        """The first lines outside any event, for reporting a response that is not a stream."""
        self._line = bytearray()
        self._data = bytearray()
        self._is_error = False
        self._is_after_cr = False
        self._is_between_events = True

    def parse_events(
        self, fragments: list[bytes], times_s: list[float]
    ) -> tuple[list[bytes], list[float]]:
        """Return the events that `fragments` complete, and the time of each one's last fragment.

        Raise StreamError for an error event, or one longer than MAX_EVENT_BYTES.
        """
        if self._is_between_events:
            # Fast path: verify that each fragment is one `data:` line and a blank line.
            events = [fragment[6:-2] for fragment in fragments]
            payload = b"".join(events)
            expected = b"data: %b\n\n" % b"\n\ndata: ".join(events)
            if b"\n" not in payload and b"\r" not in payload and expected == b"".join(fragments):
                return events, times_s
        events, event_times_s = [], []
        for fragment, now_s in zip(fragments, times_s, strict=True):
            for event in self._parse_lines(fragment):
                events.append(event)
                event_times_s.append(now_s)
        return events, event_times_s

    def flush_events(self) -> list[bytes]:
        """Return the last event if the body ended without terminating it."""
        return self._end_line() + self._end_line()

    def _parse_lines(self, fragment: bytes) -> Iterator[bytes]:
        data = fragment.removeprefix(b"\n") if self._is_after_cr else fragment
        self._is_after_cr = fragment.endswith(b"\r")
        for line in data.splitlines(keepends=True):
            self._line += line
            if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
                raise StreamError(f"an event is longer than {MAX_EVENT_BYTES:,} bytes")
            if line.endswith((b"\n", b"\r")):
                yield from self._end_line()
        has_partial_event = self._line or self._data or self._is_error or self._is_after_cr
        self._is_between_events = not has_partial_event

    def _end_line(self) -> list[bytes]:
        line = bytes(self._line).rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
        self._line.clear()
        if not line:
            return self._end_event()
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field in (b"data", b"error"):
            self._data += value + b"\n"
        elif field not in (b"", b"event", b"id", b"retry"):
            self.non_event_data = (self.non_event_data + line)[:_MAX_NON_EVENT_BYTES]
        self._is_error |= field == b"error" or (field, value) == (b"event", b"error")
        return []

    def _end_event(self) -> list[bytes]:
        data = bytes(self._data[:-1])
        self._data.clear()
        if self._is_error:
            raise ServerError(data)
        return [data] if data else []
