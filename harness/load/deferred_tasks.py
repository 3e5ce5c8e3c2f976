"""A queue of parsing tasks that run while the loop is idle, so they delay no read or send."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

DeferredTask = Callable[[], None]
MAX_PENDING_TASKS = 25_000
"""Over a million chunks. Excess tasks run even on a busy loop, which bounds memory."""
_IDLE_LAG_THRESHOLD_S = 0.001
"""The loop counts as idle if a callback runs within this time of being scheduled."""
_TIME_SLICE_S = 0.0002


class DeferredTaskQueue:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: deque[DeferredTask] = deque()

    def defer_task(self, task: DeferredTask) -> None:
        if not self._tasks:
            self._loop.call_soon(self._run_time_slice, monotonic())
        self._tasks.append(task)

    def drain_tasks(self) -> None:
        while self._tasks:
            self._run_next_task()

    def _run_time_slice(self, scheduled_s: float) -> None:
        now_s = monotonic()
        is_idle = now_s - scheduled_s < _IDLE_LAG_THRESHOLD_S
        deadline_s = now_s + _TIME_SLICE_S if is_idle else now_s
        while len(self._tasks) > MAX_PENDING_TASKS or (self._tasks and monotonic() < deadline_s):
            self._run_next_task()
        if self._tasks:
            self._loop.call_soon(self._run_time_slice, monotonic())

    def _run_next_task(self) -> None:
        # Pop afterwards, so that `defer_task` schedules no second time slice during the task.
        self._tasks[0]()
        self._tasks.popleft()
