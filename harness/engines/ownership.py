"""Select a port for a server, and verify that the started server is the one listening on it."""

import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil

from harness.engines.adapter import LOOPBACK_HOST
from harness.engines.endpoint import Endpoint
from harness.engines.process import REAPER_SCRIPT, ProcessTree
from harness.errors import EngineError

# Below the ephemeral range, so that no outgoing connection takes the port while a model loads.
_PORT_RANGE = range(20_000, 30_000)
_PROBE_TIMEOUT_S = 1
_MIN_MATCHING_ARGUMENTS = 4
_MAX_SOCKET_SCANS = 3


class PortInUseError(EngineError):
    """Another server listens on the port. The launch config itself may be valid."""


def find_free_port(requested_port: int | None = None) -> int:
    random_ports = secrets.SystemRandom().sample(_PORT_RANGE, 100)
    for port in [requested_port] if requested_port else random_ports:
        try:
            socket.create_server((LOOPBACK_HOST, port)).close()
        except OSError as error:
            reason = (error.strerror or "").partition(" (")[0]
        else:
            return port
    raise PortInUseError(f"Cannot listen on port {port}: {reason}. Choose another port.")


def is_port_owner(
    process_tree: ProcessTree, command: Sequence[str], endpoint: Endpoint, port: int
) -> bool:
    """Return whether every process that listens on `port` was started by `command`."""
    listener_pids = _find_listener_pids(port)
    processes = process_tree.list_processes()
    if not listener_pids or not listener_pids <= {process.pid for process in processes}:
        processes += _find_container_processes(command, port, process_tree.create_time)
    # The pid of another user's socket is None, and a container usually runs as root.
    hidden_pids = {None} if any(map(_is_access_denied, processes)) else set()
    if listener_pids and listener_pids <= {process.pid for process in processes} | hidden_pids:
        return True
    return len(listener_pids) <= 1 and _is_probe_logged(process_tree, endpoint)


def _find_listener_pids(port: int) -> set[int | None]:
    """A read of /proc/net/tcp can skip a socket while others open or close, so retry."""
    addresses = (LOOPBACK_HOST, port), ("0.0.0.0", port), ("::", port)
    for _ in range(_MAX_SOCKET_SCANS):
        listeners = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
        if pids := {listener.pid for listener in listeners if listener.laddr in addresses}:
            return pids
    return set()


def _find_container_processes(
    command: Sequence[str], port: int, min_create_time: float
) -> list[psutil.Process]:
    """Match by arguments, port included, because a container's processes descend from a daemon."""
    port_index = max((i for i, text in enumerate(command) if text.endswith(str(port))), default=0)
    arguments = list(command[min(port_index - len(command), -_MIN_MATCHING_ARGUMENTS) :])
    matches = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if (
                process.create_time() >= min_create_time
                and process.cmdline()[-len(arguments) :] == arguments
                and not any(REAPER_SCRIPT in parent.cmdline() for parent in process.parents())
            ):
                matches += [process, *process.children(recursive=True)]
    return matches


def _is_access_denied(process: psutil.Process) -> bool:
    try:
        process.num_fds()
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
    return False


def _is_probe_logged(process_tree: ProcessTree, endpoint: Endpoint) -> bool:
    """Request a random path and search the log for it, for a server whose process is invisible."""
    path, log_offset = f"/recipebench-{secrets.token_hex(8)}", process_tree.log.size
    endpoint.fetch_body(path, _PROBE_TIMEOUT_S)
    process_tree.get_exit_reason(timeout_s=_PROBE_TIMEOUT_S)
    blocks = process_tree.log.read_blocks(log_offset, process_tree.log.size)
    return any(path in block for block in blocks)
