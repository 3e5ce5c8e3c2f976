"""Arrival times from kernel packet timestamps, which are accurate even if a read is late."""

import socket
import struct
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
TIMESTAMP_BYTES = _TIMESPEC.size
_ANCILLARY_BYTES = socket.CMSG_SPACE(TIMESTAMP_BYTES)
_CLOCK_STEP_THRESHOLD_S = 0.0001


def enable_kernel_timestamps(sock: socket.socket) -> None:
    with suppress(OSError):  # A sandboxed kernel may not support them.
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


def parse_arrival_times_s(timestamped_reads: Iterable[bytes], clock_offset_s: float) -> list[float]:
    """Convert the timestamp at the start of each read to monotonic time."""
    timestamps = map(_TIMESPEC.unpack_from, timestamped_reads)
    return [seconds + clock_offset_s + 1e-9 * nanoseconds for seconds, nanoseconds in timestamps]


class ArrivalClock:
    """Tracks the offset from the kernel's wall-clock timestamps to monotonic time."""

    def __init__(self) -> None:
        self.offset_s = _measure_clock_offset_s()
        self.ancillary_bytes = _ANCILLARY_BYTES
        """The `recvmsg` ancillary buffer size. 0 discards kernel timestamps."""
        self.fallback_timestamp_count = 0
        """The number of reads without a kernel timestamp."""

    def sync_offset(self, flush_reads: Callable[[], None]) -> None:
        """Call before each poll's reads: a wall-clock step invalidates their timestamps."""
        offset_s = _measure_clock_offset_s()
        if abs(offset_s - self.offset_s) < _CLOCK_STEP_THRESHOLD_S:
            self.ancillary_bytes = _ANCILLARY_BYTES
        else:
            flush_reads()
            self.offset_s, self.ancillary_bytes = offset_s, 0

    def make_fallback_timestamp(self, data: bytes) -> bytes:
        """Return the current time as a timestamp, for a read without one. EOF never has one."""
        self.fallback_timestamp_count += bool(data)
        seconds = int(-self.offset_s)
        return _TIMESPEC.pack(seconds, round(1e9 * (monotonic() - (seconds + self.offset_s))))


def _measure_clock_offset_s() -> float:
    # Preemption between the two clock reads can only increase their difference.
    return min(-time.time() + monotonic(), -time.time() + monotonic())
