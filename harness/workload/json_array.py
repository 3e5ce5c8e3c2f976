"""Split a JSON array into its items while reading it, with memory for only one item."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from harness.errors import InputError
from harness.files import MIB

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_MAX_LITERAL_LENGTH = 16


class JsonArrayReader:
    def __init__(self, path: Path, file: TextIO, max_item_mib: int) -> None:
        self._path, self._file, self._max_item_mib = path, file, max_item_mib
        self._buffer, self._position, self._line_number = "", 0, 1
        # Only the end of an item is needed, so objects and integers are not built.
        self._decoder = json.JSONDecoder(object_pairs_hook=bool, parse_int=bool)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Yield the source location (`file:line: item N`) and JSON text of each item."""
        self._read_delimiter("[")
        item_count = 0
        # A comma before the closing bracket is accepted.
        while self._peek_character() != "]":
            item_count += 1
            location = f"{self._path}:{self._line_number}: item {item_count}"
            yield location, self._read_item(location)
            if self._peek_character() != "]":
                self._read_delimiter(",")
        self._read_delimiter("]")
        if self._peek_character():
            raise self._build_error("more text follows its closing bracket")

    def _read_item(self, location: str) -> str:
        max_length = self._max_item_mib * MIB
        while True:
            try:
                return self._consume_text(self._decoder.raw_decode(self._buffer, self._position)[1])
            except RecursionError:
                raise self._build_error("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                length = len(self._buffer) - self._position
                is_at_end = len(self._buffer) - error.pos < _MAX_LITERAL_LENGTH
                is_incomplete = is_at_end or error.msg.startswith("Unterminated string")
                if is_incomplete and length >= max_length:
                    raise InputError(
                        f"{location}: longer than the limit of {self._max_item_mib} MiB."
                    ) from None
                read_size = min(max(MIB, 3 * length), max_length - length)
                if not (is_incomplete and self._extend_buffer(read_size)):
                    self._consume_text(error.pos)
                    raise self._build_error(error.msg.removesuffix(" starting at")) from None

    def _read_delimiter(self, expected: str) -> None:
        if (character := self._peek_character()) != expected:
            actual = repr(character) if character else "the end of the file"
            raise self._build_error(f"expected {expected!r}, found {actual}")
        self._position += 1

    def _peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._position)
            assert whitespace is not None
            self._consume_text(whitespace.end())
            if self._position < len(self._buffer) or not self._extend_buffer(MIB):
                return self._buffer[self._position : self._position + 1]

    def _consume_text(self, end: int) -> str:
        text, self._position = self._buffer[self._position : end], end
        self._line_number += text.count("\n")
        return text

    def _extend_buffer(self, size: int) -> bool:
        """Read up to `size` more characters. Return False at the end of the file."""
        if text := self._file.read(size):
            self._buffer, self._position = self._buffer[self._position :] + text, 0
        return bool(text)

    def _build_error(self, cause: str) -> InputError:
        return InputError(f"{self._path}:{self._line_number}: not a JSON array: {cause}.")
