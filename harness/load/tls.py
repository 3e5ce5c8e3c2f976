"""TLS over memory buffers, so that socket reads still return kernel timestamps."""

import asyncio
import socket
import ssl
from contextlib import suppress

_RECORD_BYTES = 2**14
RecvmsgResult = tuple[bytes, list[tuple[int, int, bytes]], int, object]


class TlsSession:
    def __init__(self, sock: socket.socket, context: ssl.SSLContext, hostname: str) -> None:
        self._socket, self._is_closed = sock, False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_hostname=hostname)

    async def run_handshake(self) -> None:
        loop, sock = asyncio.get_running_loop(), self._socket
        while not self._try_handshake():
            await loop.sock_sendall(sock, self._outgoing.read())
            if not self._incoming.write(await loop.sock_recv(sock, _RECORD_BYTES)):
                self._incoming.write_eof()
        await loop.sock_sendall(sock, self._outgoing.read())

    def _try_handshake(self) -> bool:
        with suppress(ssl.SSLWantReadError):
            self._ssl.do_handshake()
            return True
        return False

    def encrypt_data(self, data: bytes) -> bytes:
        self._ssl.write(data)
        return self._outgoing.read()

    def recvmsg(self, max_bytes: int, ancillary_bytes: int, /) -> RecvmsgResult:
        """Like `socket.recvmsg`, but return the plaintext of all completed TLS records."""
        data, ancillary, _, _ = self._socket.recvmsg(max_bytes, ancillary_bytes)
        if not data or self._is_closed:
            return b"", [], 0, None
        if plaintext := self._decrypt_data(data):
            return plaintext, ancillary, 0, None
        raise BlockingIOError

    def _decrypt_data(self, data: bytes) -> bytes:
        self._incoming.write(data)
        records = []
        try:
            while record := self._ssl.read(_RECORD_BYTES):
                records.append(record)
        except ssl.SSLWantReadError:
            return b"".join(records)
        except ssl.SSLError:
            pass
        self._is_closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)  # The next read returns EOF immediately.
        return b"".join(records)
