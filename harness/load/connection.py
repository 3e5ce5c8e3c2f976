"""A connection that buffers each read with its arrival timestamp, without parsing it."""

import asyncio
import functools
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from io import BytesIO
from time import monotonic

from harness.load.acks import DelayedAckPolicy
from harness.load.clock import ArrivalClock
from harness.load.reads import EVENT_END, ReadBatch, is_response_incomplete
from harness.load.tls import TlsSession

_MAX_READ_BYTES = 2**14
_MSG_PEEK = int(socket.MSG_PEEK)
_READS_PER_BATCH = 80
"""Parsing reads in batches is much cheaper than parsing them individually."""
_MIN_READS_PER_BATCH = 8


@dataclass
class PoolState:
    """State shared by all connections to one server."""

    clock: ArrivalClock = field(default_factory=ArrivalClock)
    ack_policy: DelayedAckPolicy = field(default_factory=DelayedAckPolicy)
    connections_by_fd: dict[int, "Connection"] = field(default_factory=dict)


class Connection:
    def __init__(self, sock: socket.socket, tls: TlsSession | None, pool_state: PoolState) -> None:
        self._recvmsg = tls.recvmsg if tls else sock.recvmsg
        self._clock, self._ack_policy = pool_state.clock, pool_state.ack_policy
        self._buffer = BytesIO()
        self.buffered_read_sizes: list[int] = []
        """The size of each unflushed read in the buffer, including its timestamp."""
        self._flush_threshold = self._previous_read_count = 0
        self._socket, self._tls, self._pool_state = sock, tls, pool_state
        self.on_reads: Callable[[ReadBatch], None] | None = None
        self.exchange_count = 0
        self.idle_since_s = monotonic()
        self.is_open = True

    def send_request(self, data: bytes) -> None:
        # Vary the first batch size, so that synchronized streams do not all flush at once.
        self._flush_threshold = _MIN_READS_PER_BATCH + self._socket.fileno() % _READS_PER_BATCH
        self._write_data(memoryview(self._tls.encrypt_data(data) if self._tls else data))

    def _write_data(self, unsent: memoryview, *, is_retry: bool = False) -> None:
        try:
            unsent = unsent[self._socket.send(unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            unsent = unsent[:0]  # The next reads return any response, then EOF.
        if unsent:
            retry = functools.partial(self._write_data, unsent, is_retry=True)
            asyncio.get_running_loop().add_writer(self._socket.fileno(), retry)
        elif is_retry:
            asyncio.get_running_loop().remove_writer(self._socket.fileno())

    def receive_data(self, max_bytes: int = _MAX_READ_BYTES) -> None:
        """Hot path: every call added here lowers the client's maximum throughput."""
        try:
            data, ancillary, _, _ = self._recvmsg(max_bytes, self._clock.ancillary_bytes)
        except BlockingIOError:
            return
        except OSError:
            data, ancillary = b"", []
        timestamp = ancillary[0][2] if ancillary else self._clock.make_fallback_timestamp(data)
        self.buffered_read_sizes.append(self._buffer.write(timestamp + data))
        if data[-4:] != EVENT_END and not is_response_incomplete(data):
            self.flush_reads()  # The next send may be waiting for this response to end.
        elif len(self.buffered_read_sizes) > self._flush_threshold:
            self.flush_reads()

    def receive_first_event_separately(self) -> None:
        """Read the oldest pending event alone, since a read has its last packet's timestamp."""
        try:
            pending_data = b"" if self._tls else self._socket.recv(_MAX_READ_BYTES, _MSG_PEEK)
        except OSError:
            pending_data = b""
        if (end := pending_data.find(EVENT_END, 0, -1)) > 0:
            self.receive_data(end + len(EVENT_END))
        self.receive_data()

    def flush_reads_if_idle(self) -> None:
        """Flush if idle since the last call: the buffer may end in an error or [DONE]."""
        if len(self.buffered_read_sizes) == self._previous_read_count:
            self.flush_reads()
        self._previous_read_count = len(self.buffered_read_sizes)

    def flush_reads(self) -> None:
        if self.buffered_read_sizes and self.on_reads:
            reads = self._drain_buffer()
            connection_count = len(self._pool_state.connections_by_fd)
            is_probing = self._ack_policy.update_ack_mode(self._socket, reads, connection_count)
            self._flush_threshold = _MIN_READS_PER_BATCH if is_probing else _READS_PER_BATCH
            self.on_reads(reads)
        elif self.buffered_read_sizes:
            self.close()  # No request is in flight, so the server is closing the connection.

    def _drain_buffer(self) -> ReadBatch:
        size = self._buffer.tell()
        self._buffer.seek(0)
        reads = ReadBatch(self._buffer.read(size), self.buffered_read_sizes, self._clock.offset_s)
        self._buffer.seek(0)
        self.buffered_read_sizes.clear()
        return reads

    def close(self) -> None:
        self.on_reads = None
        if self.is_open:
            self.is_open = False
            del self._pool_state.connections_by_fd[self._socket.fileno()]
            asyncio.get_running_loop().remove_writer(self._socket.fileno())
            self._socket.close()
