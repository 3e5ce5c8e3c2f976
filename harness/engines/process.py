"""A server's processes and their log, managed through the reaper process."""

import json
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness.engines.log import ServerLog

REAPER_SCRIPT = str(Path(__file__).with_name("reaper.py"))
_STOP_TIMEOUT_S = 60


class ProcessTree:
    """Runs `command` in `working_directory`, which is deleted when its last process has exited.

    The descriptors in `lock_fds` stay open until then, even if this process dies.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        working_directory: Path,
        *,
        lock_fds: Sequence[int] = (),
    ) -> None:
        self.working_directory = working_directory
        self._exit_reason: str | None = None
        self._seen_processes: set[psutil.Process] = set()
        # The raw log may hold secrets, so the file is unlinked.
        log_file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.log = ServerLog(log_file)
        weakref.finalize(self.log, log_file.close)
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", REAPER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            pass_fds=lock_fds,
            start_new_session=True,
        )
        self._root_process = psutil.Process(self._reaper.pid)
        assert self._reaper.stdin
        request = {"command": command, "env": env, "cwd": str(working_directory)}
        self._reaper.stdin.write(json.dumps(request).encode() + b"\n")
        self._reaper.stdin.flush()

    @property
    def create_time(self) -> float:
        """The reaper's start time, comparable with `psutil.Process.create_time()`."""
        return self._root_process.create_time()

    def list_processes(self) -> list[psutil.Process]:
        try:
            processes = self._root_process.children(recursive=True)
        except psutil.NoSuchProcess:
            return []
        self._seen_processes.update(processes)
        return processes

    def measure_memory_bytes(self) -> int:
        """Return the resident memory, counting a page that several processes share once (PSS)."""
        total_bytes = 0
        for process in self.list_processes():
            with suppress(psutil.Error):
                total_bytes += process.memory_full_info().pss
        return total_bytes

    def get_exit_reason(self, timeout_s: float = 0) -> str | None:
        """Return how the launcher ended, such as "exited with status 1", or None if it runs."""
        assert self._reaper.stdout
        if self._exit_reason is None:
            poll = select.poll()  # select() fails on descriptors above 1023.
            poll.register(self._reaper.stdout, select.POLLIN)
            if poll.poll(timeout_s * 1000):
                self._exit_reason = _parse_exit_reason(self._reaper.stdout.readline())
        return self._exit_reason

    def stop_processes(self) -> bool:
        """Terminate every process, and return whether all have exited."""
        self._reaper.terminate()
        try:
            self._reaper.communicate(timeout=_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return False
        self._exit_reason = self._exit_reason or "was stopped"
        if self._reaper.returncode:  # The reaper was killed before it could clean up.
            for process in self._seen_processes:
                with suppress(psutil.Error):
                    process.kill()
            shutil.rmtree(self.working_directory, ignore_errors=True)
        return True


def _parse_exit_reason(message: bytes) -> str:
    match json.loads(message or "{}"):
        case {"error": error}:
            return f"could not be started ({error})"
        case {"status": status} if status >= 0:
            return f"exited with status {status}"
        case {"status": status}:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        case _:
            return "lost its reaper process"
