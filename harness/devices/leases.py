"""Exclusive device leases between the runs and workers of one machine.

Each device has a lock file, and a lease is a `flock` on it, which is released when the last process
that holds it exits. A machine without accelerators has one device, the CPU.

A waiter creates a ticket in the lock directory. Tickets are served oldest first, but a later one
that fits may bypass an earlier one that does not, up to MAX_BYPASSES_PER_DEVICE. Older releases
may use the directory concurrently, so its file names and the ticket JSON must not change.
"""

import fcntl
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from harness.devices.machine import GIB, Device
from harness.devices.usage import query_used_bytes
from harness.errors import DeviceError

logger = logging.getLogger(__name__)

LOCK_DIRECTORY_VARIABLE = "RECIPEBENCH_LOCK_DIR"
# Not under $TMPDIR, which often differs by user or job.
_DEFAULT_LOCK_DIRECTORY = "/tmp/recipebench-locks"
MAX_BYPASSES_PER_DEVICE = 4
"""How often, on average, each of a waiter's devices may be leased to a later request."""
_POLL_INTERVAL_S = 0.03
_HEARTBEAT_TIMEOUT_S = 10
"""A waiter that has not polled for this long counts as suspended, and its ticket is ignored."""
_CPU_LOCK_NAME = "cpu.lease"
_GAUDI_MODULE = re.compile(r"hpu-(\d+)\.lease")


@dataclass(frozen=True)
class Lease:
    devices: tuple[Device, ...] = ()
    """Empty on the CPU."""
    lock_fds: tuple[int, ...] = ()
    """A process that inherits these descriptors extends the lease."""
    lock_names: frozenset[str] = frozenset()

    def release(self) -> None:
        for fd in self.lock_fds:
            os.close(fd)

    def duplicate(self, device_count: int) -> "Lease":
        """Return a lease on the first devices. All stay locked until both leases are released."""
        lock_fds = tuple(map(os.dup, self.lock_fds))
        return Lease(self.devices[:device_count], lock_fds, self.lock_names)


@dataclass(frozen=True)
class _Ticket:
    path: Path
    count: int
    names: list[str]
    bypass_count: int
    """How many times one of its devices was leased to a later request."""


class LeaseManager:
    """Leases `devices`, which are the devices visible to this process."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = {
            f"{device.kind}-{quote(device.id, safe='')}.lease": device for device in devices
        }
        self._lock_names = list(self._devices) or [_CPU_LOCK_NAME]
        directory = os.environ.get(LOCK_DIRECTORY_VARIABLE) or _DEFAULT_LOCK_DIRECTORY
        self._lock_directory = Path(directory).absolute()

    def check_capacity(self, device_count: int) -> None:
        devices = list(self._devices.values())
        # A case gets any free device, so a series would otherwise mix device models.
        if len(models := sorted({device.name for device in devices})) > 1:
            raise DeviceError(
                f"The visible devices differ: {', '.join(models)}. Select one model with "
                f"{devices[0].visibility_variable}."
            )
        if device_count > max(1, len(self._devices)):
            raise DeviceError(
                f"This case needs {device_count} devices, but {len(self._devices)} are visible. "
                "Lower scenario.num_gpus, or run it on a larger machine."
            )
        if not _find_groups(self._lock_names, device_count):
            size = _compute_group_size(device_count)
            raise DeviceError(
                f"scenario.num_gpus={device_count} requires Gaudi modules from one aligned group "
                f"(0-{size - 1}, {size}-{2 * size - 1}, ...), but the visible modules are "
                f"{','.join(device.id for device in devices)}. Set "
                f"{devices[0].visibility_variable} to an aligned group, or lower scenario.num_gpus."
            )

    def try_acquire_lease(self, device_count: int) -> Lease | None:
        self.check_capacity(device_count)
        with self._lock_mutex():
            return self._allocate_devices(device_count)

    def acquire_lease(self, device_count: int, on_poll: Callable[[], None] = lambda: None) -> Lease:
        """Wait for devices. Hold no other lease meanwhile, or two waiters can deadlock."""
        if lease := self.try_acquire_lease(device_count):
            return lease
        with self._enqueue_ticket(device_count) as ticket:
            logger.info(self._format_wait_message(device_count))
            while True:
                with self._lock_mutex():
                    ticket.touch()
                    if lease := self._allocate_devices(device_count, ticket):
                        ticket.unlink()
                        return lease
                on_poll()
                time.sleep(_POLL_INTERVAL_S)

    def has_waiters(self, lease: Lease) -> bool:
        """Return whether another run or worker is waiting for a device of `lease`."""
        with self._lock_mutex():
            return any(lease.lock_names & set(ticket.names) for ticket in self._iter_tickets())

    def watch_other_leases(self, held_leases: Sequence[Lease]) -> Callable[[], bool]:
        """Return a predicate: has any lease except `held_leases` been held since this call?"""
        held_names = {name for lease in held_leases for name in lease.lock_names}

        def read_holders() -> dict[Path, str]:
            paths = self._lock_directory.glob("*.lease")
            return {path: _read_text(path) for path in paths if path.name not in held_names}

        with self._lock_mutex():
            initial_holders = read_holders()
            was_leased = any(map(_is_locked, initial_holders))

        def has_other_leases() -> bool:
            with self._lock_mutex():
                return was_leased or read_holders() != initial_holders

        return has_other_leases

    def _allocate_devices(self, count: int, ticket_path: Path | None = None) -> Lease | None:
        count = max(count, 1)
        free = {path.name for path in self._lock_directory.glob("*.lease") if not _is_locked(path)}
        free |= {name for name in self._lock_names if not (self._lock_directory / name).exists()}
        bypassed_tickets = []
        for ticket in self._iter_tickets():
            if ticket.path == ticket_path:
                break
            candidates = [name for name in ticket.names if name in free]
            if groups := _find_groups(candidates, ticket.count):
                free -= set(groups[0][: ticket.count])
            elif ticket.bypass_count >= MAX_BYPASSES_PER_DEVICE * len(ticket.names):
                free -= set(candidates)
            else:
                bypassed_tickets.append(ticket)
        groups = _find_groups([name for name in self._lock_names if name in free], count)
        if not groups:
            return None
        names = self._select_least_used(groups, count)
        for ticket in bypassed_tickets:
            with _open_shared_file(ticket.path, os.O_WRONLY | os.O_APPEND) as fd:
                os.write(fd, b"+" * len(set(names).intersection(ticket.names)))
        devices = tuple(self._devices[name] for name in names if name != _CPU_LOCK_NAME)
        return Lease(devices, tuple(map(self._lock_device, names)), frozenset(names))

    def _select_least_used(self, groups: list[list[str]], count: int) -> list[str]:
        """Return `count` names of one group. Other programs use devices without a lease."""
        names = list(chain(*groups))
        if len(names) == count:
            return names
        used_gib = {name: (query_used_bytes(self._devices[name]) or 0) // GIB for name in names}
        candidates = (sorted(group, key=used_gib.__getitem__)[:count] for group in groups)
        return min(candidates, key=lambda candidate: sum(used_gib[name] for name in candidate))

    def _lock_device(self, name: str) -> int:
        with _open_shared_file(self._lock_directory / name, os.O_WRONLY | os.O_TRUNC) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(fd, f"{os.getpid()} {time.monotonic_ns()}".encode())
            return os.dup(fd)

    def _iter_tickets(self) -> Iterator[_Ticket]:
        for path in sorted(self._lock_directory.glob("*.ticket")):
            if not _is_locked(path):
                with suppress(PermissionError):  # Only its owner may delete it.
                    path.unlink()
            elif time.time() - path.stat().st_mtime < _HEARTBEAT_TIMEOUT_S:
                request, _, bypass_marks = _read_text(path).partition("\n")
                yield _Ticket(path, **json.loads(request), bypass_count=len(bypass_marks))

    @contextmanager
    def _enqueue_ticket(self, count: int) -> Iterator[Path]:
        with ExitStack() as stack:
            with self._lock_mutex():
                path = self._lock_directory / f"{time.monotonic_ns():020}-{os.getpid()}.ticket"
                fd = stack.enter_context(_open_shared_file(path, os.O_WRONLY))
                fcntl.flock(fd, fcntl.LOCK_EX)
                names = list(chain(*_find_groups(self._lock_names, count)))
                request = {"count": max(count, 1), "names": names}
                os.write(fd, json.dumps(request).encode() + b"\n")
            yield path

    @contextmanager
    def _lock_mutex(self) -> Iterator[None]:
        """Hold an exclusive `flock` on the lock directory's mutex file."""
        try:
            with suppress(FileExistsError):
                self._lock_directory.mkdir(parents=True)
                self._lock_directory.chmod(0o1777)
            with _open_shared_file(self._lock_directory / "turn", os.O_RDONLY) as fd:
                fcntl.flock(fd, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise DeviceError(
                f"Cannot lease devices in {self._lock_directory}: {error.strerror}. Set "
                f"{LOCK_DIRECTORY_VARIABLE} to a local directory that is writable by all users."
            ) from None

    def _format_wait_message(self, count: int) -> str:
        with self._lock_mutex():
            paths = (self._lock_directory / name for name in self._lock_names)
            pids = [_read_text(path).partition(" ")[0] for path in paths if _is_locked(path)]
        resource = f"{count} of {len(self._devices)} devices" if self._devices else "the CPU"
        holders = ", ".join(sorted(set(filter(str.isdigit, pids)))) or "unknown"
        return f"Waiting for {resource}, behind another run or worker (process {holders})."


def _compute_group_size(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _find_groups(names: Sequence[str], count: int) -> list[list[str]]:
    """Partition `names` by which devices may share a lease; keep groups of at least `count`.

    Gaudi modules combine only within an aligned group, such as 2,3 or 4,5,6,7. Any GPUs combine.
    """
    groups: dict[int | None, list[str]] = {}
    for name in names:
        module = _GAUDI_MODULE.fullmatch(name)
        index = int(module[1]) // _compute_group_size(count) if module else None
        groups.setdefault(index, []).append(name)
    return [group for group in groups.values() if len(group) >= count]


@contextmanager
def _open_shared_file(path: Path, flags: int) -> Iterator[int]:
    """Open a file that every user may write, creating it if it does not exist."""
    try:
        # In a sticky directory, Linux rejects O_CREAT on another user's file.
        fd = os.open(path, flags | os.O_NOFOLLOW)
    except FileNotFoundError:
        fd = os.open(path, flags | os.O_NOFOLLOW | os.O_CREAT)
        os.fchmod(fd, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def _is_locked(path: Path) -> bool:
    with _open_shared_file(path, os.O_RDONLY) as fd:
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _read_text(path: Path) -> str:
    return path.read_text(errors="replace")
