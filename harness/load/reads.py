"""Batches of unparsed reads, and checks on them that need no parsing."""

from array import array
from collections.abc import Sequence
from io import BytesIO

import lz4.block

from harness.load.clock import TIMESTAMP_BYTES, parse_arrival_times_s

EVENT_END = b"\n\n\r\n"
_EVENT_TERMINATORS = (EVENT_END, b"\r\n\r\n\r\n")
"""The end of an event, then of an HTTP chunk."""
_LAST_CHUNK = b"0\r\n\r\n"
_HEADERS_END = b"\r\n\r\n"


def _is_stream_start(data: bytes) -> bool:
    """Return whether `data` starts with the headers of a chunked, keep-alive 200 response."""
    if not data.startswith(b"HTTP/1.1 200 ") or (end := data.find(_HEADERS_END)) < 0:
        return False
    headers = data[: end + 1].lower()
    return b"\ntransfer-encoding: chunked\r" in headers and b"close" not in headers


def is_response_incomplete(data: bytes) -> bool:
    """Return whether `data` ends with an event or stream headers, so that more must follow."""
    if data.endswith(_EVENT_TERMINATORS):
        return True
    return _is_stream_start(data) and data.find(_HEADERS_END) + len(_HEADERS_END) == len(data)


class ReadBatch:
    """Consecutive reads of one connection. An empty read means EOF.

    `is_response_incomplete` is true for every read but the last.
    """

    def __init__(
        self, timestamped_data: bytes, sizes: Sequence[int], clock_offset_s: float
    ) -> None:
        """`timestamped_data` has a timestamp before each read, and `sizes` includes it."""
        self._compressed: bytes = lz4.block.compress(timestamped_data)  # Chunks are repetitive.
        self._sizes, self._clock_offset_s = array("I", sizes), clock_offset_s
        self.read_count, self.size_bytes = len(sizes), len(timestamped_data)
        last_read = timestamped_data[-sizes[-1] :]
        (self.last_arrival_s,) = parse_arrival_times_s([last_read], clock_offset_s)
        last_read = last_read[TIMESTAMP_BYTES:]
        self.is_stream_start = _is_stream_start(timestamped_data[TIMESTAMP_BYTES : sizes[0]])
        self.is_mid_stream = last_read.endswith(_EVENT_TERMINATORS)
        self.is_body_end = last_read.endswith(b"\n\r\n" + _LAST_CHUNK) or (
            last_read == _LAST_CHUNK and len(sizes) > 1
        )

    def unpack_reads(self) -> tuple[list[bytes], list[float]]:
        """Return the data and the arrival time of each read."""
        reads = list(map(BytesIO(lz4.block.decompress(self._compressed)).read, self._sizes))
        times_s = parse_arrival_times_s(reads, self._clock_offset_s)
        return [read[TIMESTAMP_BYTES:] for read in reads], times_s
