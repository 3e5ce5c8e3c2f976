"""A running server, and how a managed one is started and stopped."""

import logging
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from harness.devices.leases import Lease
from harness.devices.machine import GIB, Device, build_visibility_env
from harness.devices.usage import query_used_bytes, wait_until_idle
from harness.engines.adapter import (
    DIRECTORY_PLACEHOLDER,
    LOOPBACK_HOST,
    PORT_PLACEHOLDER,
    EngineAdapter,
    LaunchConfig,
    ReportedConfig,
    fetch_model_cards,
)
from harness.engines.diagnostics import format_failure
from harness.engines.endpoint import Endpoint
from harness.engines.model_cards import select_model_card
from harness.engines.ownership import PortInUseError, find_free_port, is_port_owner
from harness.engines.process import ProcessTree
from harness.errors import DeviceError, EngineError
from harness.files import MIB, write_text
from harness.redaction.commands import format_command
from harness.redaction.text import Redactor
from harness.spec.recipe import Recipe

logger = logging.getLogger(__name__)

DEVICE_IDLE_TIMEOUT_S = 60
_MAX_LOG_ERROR_LENGTH = 2000
_MIN_CUDA_BYTES = 32 * MIB
"""Less than the memory of any CUDA context."""


class ServerStartError(EngineError):
    """The server's process ran, but never became healthy."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


@dataclass(frozen=True, kw_only=True)
class Server:
    """A server that is ready for requests. Unless it is a `ManagedServer`, it is external."""

    adapter: EngineAdapter
    endpoint: Endpoint
    redactor: Redactor
    """For the server's log and responses."""
    reported_config: ReportedConfig = field(default_factory=ReportedConfig)
    command: str | None = None
    """Redacted."""
    devices: tuple[Device, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    may_cache_prompts: bool = False
    """Whether a prompt of an earlier case could hit a prefix cache."""
    is_node_shared: Callable[[], bool] = lambda: False
    """Whether another run or worker has leased a device of this node during the current case."""

    def is_healthy(self, timeout_s: float) -> bool:
        return self.adapter.is_healthy(partial(self.endpoint.fetch_status, timeout_s=timeout_s))

    def check_processes(self) -> None:
        """Raise EngineError if the server has exited. Cheap enough to call during a round."""

    def describe_failure(self, problem: str) -> str:
        return f"The server {problem}. Check its log, and restart it."

    def apply_recipe(self, recipe: Recipe) -> Self:
        """Return this server with a case's headers and body fields, and a prefix cache bypass."""
        fields = self.adapter.build_cache_bypass_fields(recipe)
        has_cache = self.reported_config.properties.get("prefix_caching") is not False
        is_bypassed = fields is not None and fields.keys().isdisjoint(recipe.benchmark.extra_body)
        endpoint = self.endpoint.add_request_fields(fields).apply_benchmark(recipe.benchmark)
        # The redactor is shared, because the log of a later case may contain this case's values.
        self.redactor.add_hidden_values(recipe.build_allow_list().hidden_values)
        return replace(self, endpoint=endpoint, may_cache_prompts=has_cache and not is_bypassed)


@dataclass(frozen=True, kw_only=True)
class ManagedServer(Server):
    process_tree: ProcessTree

    def check_processes(self) -> None:
        if exit_reason := self.process_tree.get_exit_reason():
            raise EngineError(self.describe_failure(exit_reason))

    def describe_failure(self, problem: str) -> str:
        summary, redact = f"The {self.adapter.name} engine {problem}", self.redactor.redact
        log_tail = self.process_tree.log.read_tail(redact)
        return format_failure(summary, log_tail, self.adapter.install_hint, redact)

    def read_redacted_log(self) -> str:
        """Return an excerpt of what was logged since the previous call."""
        log = self.process_tree.log
        return log.read_excerpt(*log.advance_cursor("stored"), self.redactor.redact)

    def find_log_errors(self, start: int, end: int) -> list[str]:
        """Return the redacted errors of the first block between the offsets that has any."""
        blocks = self.process_tree.log.read_blocks(start, end)
        errors: list[str] = next(filter(None, map(self.adapter.find_log_errors, blocks)), [])
        return [self.redactor.redact(error)[:_MAX_LOG_ERROR_LENGTH] for error in errors]


def start_server(
    config: LaunchConfig,
    adapter: EngineAdapter,
    recipe: Recipe,
    lease: Lease,
    *,
    port: int | None = None,
    on_poll: Callable[[ProcessTree], None] = lambda process_tree: None,
) -> ManagedServer:
    """Return a healthy server on the leased devices. If this raises, no process remains."""
    wait_until_idle(lease.devices, DEVICE_IDLE_TIMEOUT_S)
    initial_bytes = [query_used_bytes(device) for device in lease.devices]
    port, timeouts = find_free_port(port), recipe.benchmark.timeouts
    configured_key = {**os.environ, **config.env}.get(recipe.benchmark.api_key_env)
    api_key = config.flags.get("--api-key") or configured_key
    url, model = f"http://{LOOPBACK_HOST}:{port}", recipe.scenario.model
    endpoint = Endpoint(url, model, adapter.dialect, api_key).apply_benchmark(recipe.benchmark)
    redactor, redacted_command = config.build_redactor(recipe), config.redact_command(recipe)

    start_s = time.monotonic()
    process_tree, command = _spawn_process_tree(config, adapter, lease, port)
    try:
        server = ManagedServer(
            adapter=adapter,
            endpoint=endpoint,
            redactor=redactor,
            command=shlex.join(redacted_command),
            devices=lease.devices,
            notes=tuple(
                f"env.{name} was not applied: the engine runs on the devices leased to it."
                for name in sorted(config.env.keys() & build_visibility_env(lease.devices))
            ),
            process_tree=process_tree,
        )
        if problem := _wait_until_healthy(server, timeouts.startup_s, on_poll):
            raise ServerStartError(server.describe_failure(problem), server.read_redacted_log())
        metrics = {"startup_s": time.monotonic() - start_s}
        if not is_port_owner(process_tree, command, endpoint, port):
            raise PortInUseError(
                f"Port {port} belongs to another server than the {adapter.name} engine that was "
                "started; that server was left running. Run the case again. A container must run "
                "in the foreground, on the host's network."
            )
        fetch = partial(endpoint.fetch_body, timeout_s=timeouts.connect_s)
        startup_log = process_tree.log.read_excerpt(0, process_tree.log.size)
        reported = adapter.read_reported_config(fetch, startup_log)
        if adapter.reads_model_name:
            model = select_model_card(model, fetch_model_cards(fetch), adapter.name)["id"]
        if memory_bytes := _measure_memory_bytes(server, initial_bytes):
            metrics["memory_measured_gib"] = memory_bytes / GIB
        return replace(
            server,
            endpoint=replace(endpoint, model=model),
            reported_config=replace(
                reported, version=reported.version or config.version, commit=config.commit
            ),
            metrics={**reported.metrics, **metrics},
        )
    except BaseException:
        process_tree.stop_processes()
        raise


def stop_server(server: ManagedServer) -> None:
    """Stop the server and wait for its device memory. A leak is logged, and fails no case."""
    name = server.adapter.name
    if not server.process_tree.stop_processes():
        logger.warning(
            "A %s process survived SIGKILL. Its devices stay leased until it exits.", name
        )
        return
    try:
        wait_until_idle(server.devices, DEVICE_IDLE_TIMEOUT_S)
    except DeviceError as error:
        logger.warning("After stopping %s: %s", name, error)


def _spawn_process_tree(
    config: LaunchConfig, adapter: EngineAdapter, lease: Lease, port: int
) -> tuple[ProcessTree, list[str]]:
    executable = shutil.which(config.command[0], path=config.env.get("PATH"))
    if executable is None:
        raise EngineError(
            f"Cannot start the {adapter.name} engine: {format_command(config.command[:1])} was "
            f"not found, or is not executable. {adapter.install_hint}"
        )
    directory = Path(tempfile.mkdtemp(prefix="recipebench-server-"))

    def fill_placeholders(text: str) -> str:
        text = text.replace(PORT_PLACEHOLDER, str(port))
        return text.replace(DIRECTORY_PLACEHOLDER, str(directory))

    for name, text in config.files.items():
        write_text(directory / name, text)
    command = [str(Path(executable).absolute()), *map(fill_placeholders, config.command[1:])]
    env = {"PYTHONUNBUFFERED": "1", **os.environ}
    env |= {name: fill_placeholders(value) for name, value in config.env.items()}
    env |= build_visibility_env(lease.devices)
    # Engines send warm-up requests to themselves, which must not go through a proxy.
    if (no_proxy := env.get("no_proxy") or env.get("NO_PROXY")) != "*":
        hosts = filter(None, (no_proxy, LOOPBACK_HOST, "localhost"))
        env["no_proxy"] = env["NO_PROXY"] = ",".join(hosts)
    return ProcessTree(command, env, directory, lock_fds=lease.lock_fds), command


def _wait_until_healthy(
    server: ManagedServer, timeout_s: float, on_poll: Callable[[ProcessTree], None]
) -> str | None:
    """Return None once the server is healthy, or else a description of the failure."""
    start_s = time.monotonic()
    while (elapsed_s := time.monotonic() - start_s) < timeout_s:
        is_healthy = server.is_healthy(min(timeout_s - elapsed_s, 30))
        # An interval of 1% of the elapsed time measures startup_s to about 1%.
        interval_s = 0 if is_healthy else min(0.01 + elapsed_s / 100, 0.5)
        exit_reason = server.process_tree.get_exit_reason(interval_s)
        on_poll(server.process_tree)
        if exit_reason:
            return f"{exit_reason} during start-up"
        if is_healthy:
            return None
    return f"was not healthy after {timeout_s:g} s (benchmark.timeouts.startup_s)"


def _measure_memory_bytes(server: ManagedServer, initial_bytes: Sequence[int | None]) -> int:
    """Return the largest increase on any device, or resident memory on a CPU; 0 if unknown."""
    if not server.devices:
        return server.process_tree.measure_memory_bytes()
    readings = zip(initial_bytes, map(query_used_bytes, server.devices), strict=True)
    deltas = [end - start for start, end in readings if start is not None and end is not None]
    if server.devices[0].kind == "cuda" and deltas and max(map(abs, deltas)) < _MIN_CUDA_BYTES:
        raise EngineError(
            "The engine started, but holds no memory on the GPUs leased to it, so its metrics "
            "would describe other hardware. Use a CUDA build, and give a container the same GPUs "
            "as this run. To measure the CPU, set CUDA_VISIBLE_DEVICES to an empty value."
        )
    return max([0, *deltas])
