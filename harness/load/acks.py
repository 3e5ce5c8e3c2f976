"""Delayed TCP acknowledgements. On loopback, one ACK per token is half the cost of reading.

A server with Nagle's algorithm enabled buffers a token until the previous one is acknowledged,
which Linux may delay by 40 ms. So one connection is probed before delayed ACKs are enabled for all.
"""

import math
import socket
from itertools import pairwise

from harness.load.reads import ReadBatch

DELAYED_ACK_MIN_CONNECTIONS = 256
"""With fewer connections the saving is small, and a failed probe could affect the metrics."""
_NAGLE_DELAY_S = 0.03
_MIN_PROBE_READS = 4


class DelayedAckPolicy:
    def __init__(self) -> None:
        self._is_delay_safe = False
        self._probe_socket: socket.socket | None = None
        self._probe_start_s = -math.inf
        self._probe_interval_s = _NAGLE_DELAY_S

    def update_ack_mode(self, sock: socket.socket, reads: ReadBatch, connection_count: int) -> bool:
        """Call for every batch of reads. Return whether a probe awaits the next batch of `sock`."""
        is_streaming = reads.is_mid_stream and reads.read_count >= _MIN_PROBE_READS
        if sock is self._probe_socket:
            times_s = [self._probe_start_s, *reads.unpack_reads()[1]]
            max_gap_s = max(later - earlier for earlier, later in pairwise(times_s))
            self._is_delay_safe = is_streaming and max_gap_s < _NAGLE_DELAY_S
            self._probe_socket = None
        elif is_streaming and self._is_delay_safe:
            _enable_delayed_acks(sock)
        elif (
            is_streaming
            and connection_count >= DELAYED_ACK_MIN_CONNECTIONS
            and self._can_start_probe(reads.last_arrival_s)
        ):
            self._probe_socket, self._probe_start_s = sock, reads.last_arrival_s
            self._probe_interval_s *= 2
            _enable_delayed_acks(sock)
        return sock is self._probe_socket

    def _can_start_probe(self, now_s: float) -> bool:
        is_probing = self._probe_socket is not None and self._probe_socket.fileno() >= 0
        return not is_probing and now_s - self._probe_start_s > self._probe_interval_s


def _enable_delayed_acks(sock: socket.socket) -> None:
    """The kernel reverts this after any 40 ms pause, such as the one before a first token."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
