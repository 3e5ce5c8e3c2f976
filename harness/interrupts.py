"""Schedulers and CI stop a job with SIGTERM, whose default action skips all cleanup."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def handle_sigterm_as_sigint() -> Iterator[None]:
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
