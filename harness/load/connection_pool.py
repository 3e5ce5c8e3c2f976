"""A pool of reusable connections to one server, polled with epoll."""

import asyncio
import fcntl
import os
import resource
import select
import socket
import ssl
from collections import deque
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.load.clock import enable_kernel_timestamps
from harness.load.connection import Connection, PoolState
from harness.load.tls import TlsSession
from harness.spec.section import MAX_CONCURRENCY

_LAG_THRESHOLD_S = 0.007
"""Above this lag, a socket's receive buffer may contain more than one event."""
_READ_COST_S = 1e-5
"""The approximate duration of one read."""
_OVERLOAD_READY_COUNT, _OVERLOAD_DURATION_S = 256, 0.1
"""With this many sockets ready for this long, reading events separately would increase the lag."""
_READS_TO_FIRST_TOKEN = 3
"""The headers, the role event and the first token."""
_RESERVED_FD_COUNT = 64


class ConnectionPool:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._state = PoolState()
        self.clock, self._connections_by_fd = self._state.clock, self._state.connections_by_fd
        url_parts = urlsplit(url)
        is_https = url_parts.scheme == "https"
        self._ssl_context = ssl.create_default_context() if is_https else None
        self._hostname = url_parts.hostname or ""
        self._port = url_parts.port or (443 if is_https else 80)
        self._addresses: list[Any] = []
        self._timeout_s = timeout_s
        self._idle_connections: deque[Connection] = deque()
        self._last_poll_s = self._last_low_load_s = monotonic()
        self._epoll = select.epoll()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._epoll.fileno(), self._read_ready_connections)

    def _read_ready_connections(self) -> None:
        ready = self._epoll.poll(0, len(self._connections_by_fd) + 1)
        previous_poll_s, self._last_poll_s = self._last_poll_s, monotonic()
        if len(ready) < _OVERLOAD_READY_COUNT:
            self._last_low_load_s = self._last_poll_s
        lag_s = max(self._last_poll_s - previous_poll_s, len(ready) * _READ_COST_S)
        is_lagging = lag_s > _LAG_THRESHOLD_S
        is_overloaded = previous_poll_s - self._last_low_load_s > _OVERLOAD_DURATION_S
        self.clock.sync_offset(self.flush_all_reads)
        for fd, _ in ready:
            if not (connection := self._connections_by_fd.get(fd)):
                continue
            if is_lagging and (
                not is_overloaded or len(connection.buffered_read_sizes) < _READS_TO_FIRST_TOKEN
            ):
                connection.receive_first_event_separately()
            else:
                connection.receive_data()

    def flush_all_reads(self) -> None:
        for connection in list(self._connections_by_fd.values()):
            connection.flush_reads()

    def flush_idle_reads(self) -> None:
        for connection in list(self._connections_by_fd.values()):
            connection.flush_reads_if_idle()

    async def open_connection(self) -> Connection:
        """Raise OSError on failure, which includes TimeoutError and TLS errors."""
        async with asyncio.timeout(self._timeout_s):
            *other_addresses, last_address = self._addresses or await self._loop.getaddrinfo(
                self._hostname, self._port, type=socket.SOCK_STREAM
            )
            for address in other_addresses:
                with suppress(OSError):
                    return await self._connect_to_address(address)
            return await self._connect_to_address(last_address)

    async def _connect_to_address(self, address: Any) -> Connection:
        family, *_, socket_address = address
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(family))
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            enable_kernel_timestamps(sock)
            await self._loop.sock_connect(sock, socket_address)
            self._addresses = [address]  # Resolve the host name only once.
            tls = TlsSession(sock, self._ssl_context, self._hostname) if self._ssl_context else None
            if tls:
                await tls.run_handshake()
            self._epoll.register(sock, select.EPOLLIN)
            on_failure.pop_all()
        self._connections_by_fd[sock.fileno()] = Connection(sock, tls, self._state)
        return self._connections_by_fd[sock.fileno()]

    async def fill_pool(self, connection_count: int) -> None:
        """Open connections in advance. Ignore failures, which the affected requests will report."""
        remaining = iter(range(connection_count))

        async def open_connections() -> None:
            for _ in remaining:
                self.release_connection(await self.open_connection())

        await asyncio.gather(*(open_connections() for _ in range(32)), return_exceptions=True)

    def acquire_connection(self) -> Connection | None:
        while self._idle_connections:
            connection = self._idle_connections.popleft()
            if connection.is_open and not connection.buffered_read_sizes:
                return connection
        return None

    def release_connection(self, connection: Connection) -> None:
        connection.on_reads, connection.idle_since_s = None, monotonic()
        self._idle_connections.append(connection)

    def close(self) -> None:
        for connection in list(self._connections_by_fd.values()):
            connection.close()
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()


def raise_open_file_limit(connection_count: int | None) -> None:
    """Raise RLIMIT_NOFILE for `connection_count` connections, or MAX_CONCURRENCY if None."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    base_count = len(os.listdir("/proc/self/fd")) + _RESERVED_FD_COUNT  # noqa: PTH208
    if connection_count and base_count + connection_count > hard:
        raise InputError(
            f"A concurrency of {connection_count} needs {base_count + connection_count} open "
            f"files, but the hard limit is {hard}. Raise it (ulimit -Hn), or lower concurrency."
        )
    limit = min(hard, base_count + (connection_count or MAX_CONCURRENCY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
    # Growing the descriptor table blocks a multithreaded process for milliseconds, so do it now.
    with open(os.devnull) as file:  # noqa: PTH123
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, limit - _RESERVED_FD_COUNT))
