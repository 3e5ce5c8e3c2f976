"""The parent process of a server, which ensures that no server process outlives a run.

It runs as a script in a new session, and reads one JSON line with `command`, `env` and `cwd`. It
writes one JSON line when the command has exited or could not be started. When the command exits,
the harness dies or SIGTERM arrives, it terminates all its descendants, deletes `cwd` and exits.

It is a subreaper: orphans are reparented to it, so no descendant can leave its tree. It also
inherits the device leases, which therefore last until the last descendant has exited.
"""

import ctypes
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_PERIOD_S = 5.0
"""The delay between SIGTERM and SIGKILL."""
ORPHAN_GRACE_PERIOD_S = 1.0
"""The same delay after the launcher has exited, when no process coordinates a shutdown."""

_MAX_OPEN_FILES = 2**20
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def main() -> None:
    harness_pid = os.getppid()
    request = json.loads(sys.stdin.readline())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Each in-flight request needs a descriptor, so the default limit of 1024 would cap the load.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))
    signal_fd = _open_signal_pipe()
    try:
        launcher = subprocess.Popen(
            request["command"],
            env=request["env"],
            cwd=request["cwd"],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,  # A signal to the server's group must not reach the reaper.
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
        )
    except (OSError, ValueError) as error:
        _send_message(error=getattr(error, "strerror", str(error)))
    else:
        _wait_for_shutdown(launcher.pid, harness_pid, signal_fd)
        _terminate_descendants(launcher.pid)
    finally:
        shutil.rmtree(request["cwd"], ignore_errors=True)


def _open_signal_pipe() -> int:
    """Return a descriptor that yields one byte, the signal number, per received signal."""
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_fd)
    for signal_number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    return read_fd


def _wait_for_shutdown(launcher_pid: int, harness_pid: int, signal_fd: int) -> None:
    """Block until the launcher or the harness exits, or a signal other than SIGCHLD arrives."""
    # The harness's exit closes stdin, unless a fork of it keeps the pipe open.
    while _reap_children(launcher_pid) and psutil.pid_exists(launcher_pid):
        if os.getppid() != harness_pid:
            return
        ready, _, _ = select.select([sys.stdin, signal_fd], [], [], 1)
        if sys.stdin in ready or (ready and set(os.read(signal_fd, 4096)) != {signal.SIGCHLD}):
            return


def _terminate_descendants(launcher_pid: int) -> None:
    _signal_descendants(signal.SIGTERM)
    _signal_descendants(signal.SIGCONT)  # A suspended process would not act on SIGTERM.
    deadline_s = time.monotonic() + GRACE_PERIOD_S
    while _reap_children(launcher_pid):
        now_s = time.monotonic()
        if not psutil.pid_exists(launcher_pid):
            deadline_s = min(deadline_s, now_s + ORPHAN_GRACE_PERIOD_S)
        if now_s >= deadline_s:
            _signal_descendants(signal.SIGKILL)
        time.sleep(0.01 if now_s < deadline_s else 0.05)


def _signal_descendants(signal_number: signal.Signals) -> None:
    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            descendant.send_signal(signal_number)


def _reap_children(launcher_pid: int) -> bool:
    """Reap the children that have exited, and return whether any child remains."""
    try:
        while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
            if wait_result[0] == launcher_pid:
                _send_message(status=os.waitstatus_to_exitcode(wait_result[1]))
    except ChildProcessError:
        return False
    return True


def _send_message(**message: int | str) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    main()
