"""Read a server's log in bounded blocks. It may have gigabytes, and no line breaks."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from operator import eq
from typing import IO

from harness.files import MIB

MAX_EXCERPT_BYTES = 8 * MIB
_BLOCK_BYTES = 2 * MIB
_CONTEXT_BYTES = 2**18
"""How far a line is followed beyond a cut: twice the kernel's limit for a variable or argument."""
_TRUNCATED_LINE_LENGTH = 250

RedactFunction = Callable[[str], str]


class ServerLog:
    """Offsets are in bytes. Text that was read without `redact` must not be printed or stored."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._cursors: dict[str, int] = {}

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def advance_cursor(self, name: str) -> tuple[int, int]:
        """Return the start and end of what was logged since the previous call with `name`."""
        start, self._cursors[name] = self._cursors.get(name, 0), self.size
        return start, self._cursors[name]

    def find_line_start(self, offset: int) -> int:
        """Return the start of the line at `offset`, but at most _CONTEXT_BYTES before it."""
        data = self._read_bytes(start := max(0, offset - _CONTEXT_BYTES), offset)
        return start + max(data.rfind(b"\n"), data.rfind(b"\r")) + 1

    def read_blocks(self, start: int, end: int, redact: RedactFunction = str) -> Iterator[str]:
        """Yield the text from `start` to `end`, split at line breaks where there are any."""
        while start < end:
            is_last = end - start <= _BLOCK_BYTES
            block_end = end if is_last else self.find_line_start(start + _BLOCK_BYTES)
            yield self._read_text(start, block_end, redact)
            start = block_end

    def read_excerpt(self, start: int, end: int, redact: RedactFunction = str) -> str:
        """Return the text from `start` to `end`, or its head and tail if it exceeds the limit."""
        if end - start <= MAX_EXCERPT_BYTES:
            return self._read_text(start, end, redact)
        part_bytes = MAX_EXCERPT_BYTES // 2 - _CONTEXT_BYTES
        head_end, tail_start = map(self.find_line_start, (start + part_bytes, end - part_bytes))
        return (
            f"{self._read_text(start, head_end, redact)}\n"
            f"[recipebench omitted {tail_start - head_end:,} bytes here.]\n"
            f"{self._read_text(tail_start, end, redact)}"
        )

    def read_tail(self, redact: RedactFunction) -> str:
        """Return the last block, unredacted except for the end of a truncated first line."""
        end = self.size
        start = self.find_line_start(max(0, end - _BLOCK_BYTES))
        if self.find_line_start(start) == start:
            return self._read_text(start, end, str)
        line_end = start + len(self._read_bytes(start, end).partition(b"\n")[0])
        line = self._read_text(start, line_end, redact)[-_TRUNCATED_LINE_LENGTH:]
        return f"...{line}{self._read_text(line_end, end, str)}"

    def _read_text(self, start: int, end: int, redact: RedactFunction) -> str:
        """A cut may split a secret, so redact with the rest of both lines, then remove that."""
        before = self._read_bytes(self.find_line_start(start), start)
        after = re.split(rb"[\r\n]", self._read_bytes(end, end + _CONTEXT_BYTES), maxsplit=1)[0]
        prefix, text, suffix = (
            redact(data.decode(errors="replace"))
            for data in (before, before + self._read_bytes(start, end) + after, after)
        )
        if not text.startswith(prefix):
            prefix = _find_common_prefix(text, prefix)
        if not text.endswith(suffix):
            suffix = _find_common_prefix(text[::-1], suffix[::-1])[::-1]
        return text.removeprefix(prefix).removesuffix(suffix)

    def _read_bytes(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)


def _find_common_prefix(first: str, second: str) -> str:
    return first[: sum(takewhile(bool, map(eq, first, second)))]
