"""Detect a server that has stopped generating, whether or not its health check still passes."""

import math

HANG_DESCRIPTION = "hung: no request got a token"
CHECK_INTERVAL_S = 0.25
"""The interval at which the client enforces timeouts."""


class HangDetector:
    """Measures how long requests wait while none gets a token. It spans the rounds of a case."""

    def __init__(self, stall_s: float) -> None:
        self._stall_s, self._waited_s, self._last_token_s = stall_s, 0.0, -math.inf

    @property
    def is_hung(self) -> bool:
        """One stalled request is no hang, so the next request gets its own `stall_s`."""
        return self._waited_s > 2 * (self._stall_s + CHECK_INTERVAL_S)

    def record_interval(self, interval_s: float, has_requests: bool) -> None:
        """An open loop's idle time counts only after a stall: the next arrival may be far away."""
        if has_requests or self._waited_s >= self._stall_s:
            self._waited_s += interval_s

    def record_token(self, arrival_s: float) -> None:
        if arrival_s > self._last_token_s:
            self._last_token_s, self._waited_s = arrival_s, 0.0
