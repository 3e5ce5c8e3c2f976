"""Requests pre-encoded into a temporary file, so that sending one costs two file reads.

A round that fits is encoded before it starts. A larger or unbounded one uses the file as a ring
buffer, filled by a producer process: a thread would hold the GIL while tokens arrive.
"""

import ctypes
import math
import mmap
import os
import signal
import struct
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from multiprocessing.context import ForkProcess
from typing import NamedTuple

from harness.errors import InputError, RecipeBenchError
from harness.workload.workload import Request, RequestRound

RING_BYTES = 2**29
_HEADER = struct.Struct("qqqqd")
_POLL_INTERVAL_S = 0.005
_fork_lock = threading.Lock()
"""Serializes `warnings.catch_warnings`, which is not thread-safe."""


class EncodedRequest(NamedTuple):
    payload: bytes
    input_tokens: int
    output_tokens: int
    shared_tokens: int
    due_s: float
    """NaN in a closed loop."""


class _RingState(ctypes.Structure):
    """Shared with the producer. Positions only increase; file offset = position % RING_BYTES."""

    _fields_ = (
        ("write_position", ctypes.c_int64),
        ("read_position", ctypes.c_int64),
        ("consumed_count", ctypes.c_int64),
        ("is_prefilled", ctypes.c_bool),
        ("is_complete", ctypes.c_bool),
        ("error", ctypes.c_char * 1024),
    )


def _advance_position(position: int, size: int) -> int:
    """Records are never split: one may extend past RING_BYTES, and the next starts at offset 0."""
    return min(position + size, (position // RING_BYTES + 1) * RING_BYTES)


class RequestSpool:
    def __init__(self, fd: int, encode: Callable[[Request], bytes]) -> None:
        self._fd = fd
        self._encode = encode
        self._state = _RingState.from_buffer(mmap.mmap(-1, ctypes.sizeof(_RingState)))
        self._producer: ForkProcess | None = None

    @property
    def is_exhausted(self) -> bool:
        state = self._state
        return bool(state.is_complete and state.read_position == state.write_position)

    def pop_request(self) -> EncodedRequest | None:
        """Return the next request, or None if the spool is exhausted or the producer is behind."""
        state = self._state
        if state.read_position == state.write_position:
            return None
        offset = state.read_position % RING_BYTES
        size, *fields = _HEADER.unpack(os.pread(self._fd, _HEADER.size, offset))
        payload = os.pread(self._fd, size, offset + _HEADER.size)
        state.read_position = _advance_position(state.read_position, _HEADER.size + size)
        state.consumed_count += 1
        return EncodedRequest(payload, *fields)

    def check_producer(self) -> None:
        if self._producer and (status := self._producer.exitcode):
            message = self._state.error.decode(errors="replace")
            raise InputError(message or f"The prompt producer process exited with status {status}.")

    def _encode_record(self, request: Request) -> bytes:
        payload = self._encode(request)
        due_s = math.nan if request.due_s is None else request.due_s
        fields = request.input_tokens, request.output_tokens, request.shared_tokens
        return _HEADER.pack(len(payload), *fields, due_s) + payload

    def _append_record(self, record: bytes) -> None:
        offset, unwritten = self._state.write_position % RING_BYTES, record
        try:
            while unwritten:
                byte_count = os.pwrite(self._fd, unwritten, offset)
                offset, unwritten = offset + byte_count, unwritten[byte_count:]
        except OSError as error:
            raise InputError(
                f"Cannot write the requests to {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR."
            ) from None
        self._state.write_position = _advance_position(self._state.write_position, len(record))

    def _has_capacity(self, record: bytes) -> bool:
        end_position = _advance_position(self._state.write_position, len(record))
        return bool(end_position - self._state.read_position <= RING_BYTES)

    def try_preload_round(self, request_round: RequestRound) -> bool:
        """Encode the whole round in this process if it fits, and return whether it did."""
        if request_round.request_count is None:
            return False
        records = map(self._encode_record, request_round.generate_requests())
        first_record = next(records, b"")
        if len(first_record) * request_round.request_count > RING_BYTES:
            return False
        for record in chain([first_record] if first_record else [], records):
            if not self._has_capacity(record):
                self._state.write_position = 0
                return False
            self._append_record(record)
        self._state.is_complete = True
        return True

    @contextmanager
    def run_producer(self, request_round: RequestRound) -> Iterator[None]:
        """Fork the producer, and enter the block once it has prefilled the ring."""
        arguments = request_round, os.getpid()
        producer = ForkProcess(target=self._write_requests, args=arguments)
        self._producer = producer
        with _fork_lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            producer.start()  # Python warns about fork with threads; the producer uses none.
        try:
            while not (self._state.is_prefilled or self._state.is_complete):
                self.check_producer()
                time.sleep(_POLL_INTERVAL_S)
            yield
        finally:
            producer.kill()
            producer.join()

    def _write_requests(self, request_round: RequestRound, parent_pid: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork.
        state, max_pending = self._state, max(256, 4 * (request_round.concurrency or 256))
        records = map(self._encode_record, request_round.generate_requests())
        try:
            for index, record in enumerate(records):
                while index - state.consumed_count >= max_pending or not self._has_capacity(record):
                    if not state.is_prefilled:
                        state.is_prefilled = True
                        os.nice(10)
                    if os.getppid() != parent_pid:
                        return
                    time.sleep(_POLL_INTERVAL_S)
                self._append_record(record)
        except RecipeBenchError as error:
            state.error = str(error).encode(errors="replace")[:1023]
            raise SystemExit(1) from None
        state.is_complete = True
        # Skip the exit hooks: after a fork from a ThreadPoolExecutor worker, they try to join the
        # current thread, and the exit status becomes 1.
        os._exit(0)


@contextmanager
def open_spool(
    request_round: RequestRound, encode: Callable[[Request], bytes]
) -> Iterator[RequestSpool]:
    with ExitStack() as stack:
        spool = RequestSpool(stack.enter_context(tempfile.TemporaryFile()).fileno(), encode)
        if not spool.try_preload_round(request_round):
            stack.enter_context(spool.run_producer(request_round))
        yield spool
