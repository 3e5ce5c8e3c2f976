"""Progress of a round: a bar on a terminal, and otherwise occasional log records.

The callback runs between the load client's reads. A rich Progress would hold the GIL for
milliseconds at each refresh, so the bar is one formatted string.
"""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.console import is_logging_to_terminal, write_stderr
from harness.reporting.formatting import to_single_line

logger = logging.getLogger(__name__)

_BAR_WIDTH = 24
_BAR_INTERVAL_S = 0.2
_LOG_INTERVAL_S = 15.0
_ERASE_LINE = "\r\x1b[K"


@contextmanager
def show_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of completed requests."""
    label, is_terminal = to_single_line(label), is_logging_to_terminal()
    width, start_s = shutil.get_terminal_size().columns - 1, time.monotonic()
    completed_count, next_update_s = 0, 0.0 if is_terminal else _LOG_INTERVAL_S

    def write_status(elapsed_s: float) -> None:
        status = f"{completed_count}{f'/{total}' if total else ''} requests, {elapsed_s:.0f} s"
        if not is_terminal:
            logger.info("%s: %s", label, status)
            return
        if total:
            filled_width = _BAR_WIDTH * min(completed_count, total) // total
            status = f"[{'#' * filled_width:-<{_BAR_WIDTH}}] {status}"
        write_stderr(_ERASE_LINE + f"{label[: max(width - len(status) - 1, 0)]} {status}"[:width])

    def update_count(count: int) -> None:
        nonlocal completed_count, next_update_s
        completed_count, elapsed_s = count, time.monotonic() - start_s
        if elapsed_s >= next_update_s:
            write_status(elapsed_s)
            # The log interval grows, so that an hour takes about 25 records.
            interval_s = _BAR_INTERVAL_S if is_terminal else max(_LOG_INTERVAL_S, elapsed_s / 5)
            next_update_s = elapsed_s + interval_s

    update_count(0)
    try:
        yield update_count
    finally:
        if is_terminal:
            write_stderr(_ERASE_LINE)
        else:
            write_status(time.monotonic() - start_s)
