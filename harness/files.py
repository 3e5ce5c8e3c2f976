"""Size-limited reads and atomic writes."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.errors import InputError

MIB = 2**20


def read_text(path: Path, limit_mib: int) -> str:
    """Return the text of a UTF-8 file, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_mib * MIB + 1)
        if len(data) > limit_mib * MIB:
            raise InputError(f"{path}: larger than the limit of {limit_mib} MiB. Split the file.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None


@contextmanager
def add_error_path(path: Path, replaced_path: Path | None = None) -> Iterator[None]:
    """Name `path` in an OSError that names `replaced_path` or, like a failed write, no file."""
    try:
        yield
    except OSError as error:
        if error.filename in (None, str(replaced_path)):
            reason = os.strerror(error.errno) if error.errno else str(error)
            raise OSError(error.errno, reason, str(path)) from None
        raise


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:  # A file or a dangling link has a directory's name.
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from None
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with add_error_path(path, replaced_path=temporary_path):
            yield temporary_path
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
