"""Print the package's log records on standard error, for the command, pytest and Slurm jobs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from harness.printable import make_printable

_logger = logging.getLogger("harness")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write_stderr(f"{make_printable(self.format(record))}\n")


_HANDLER = _StderrHandler()


@contextmanager
def log_to_stderr() -> Iterator[None]:
    level, propagate = _logger.level, _logger.propagate
    _logger.addHandler(_HANDLER)
    _logger.setLevel(logging.INFO)
    _logger.propagate = False
    try:
        yield
    finally:
        _logger.removeHandler(_HANDLER)
        _logger.setLevel(level)
        _logger.propagate = propagate


def is_logging_to_terminal() -> bool:
    return _HANDLER in _logger.handlers and sys.stderr.isatty()


def write_stderr(text: str) -> None:
    """Look `sys.stderr` up on each call, because pytest replaces it."""
    with suppress(OSError):  # A closed pipe or terminal must not abort a measurement.
        print(text, end="", file=sys.stderr, flush=True)
