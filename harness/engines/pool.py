"""Keep servers running for as long as later cases need them. docs/pool.md has the rules."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from harness.devices.leases import Lease, LeaseManager
from harness.devices.machine import GIB, Machine
from harness.engines.adapter import LaunchConfig
from harness.engines.registry import get_adapter
from harness.engines.server import ManagedServer, ServerStartError, start_server, stop_server
from harness.errors import EngineError
from harness.files import add_error_path, write_text
from harness.planning.plan import Plan
from harness.redaction.text import redact_patterns
from harness.sizing.overrides import MemorySize, apply_memory_override, get_memory_capacity
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings

REASON_REQUESTED = "a case needs it"
REASON_UNUSED = "no later case needs it"
REASON_EVICTED = "the next case needs its devices"
REASON_UNHEALTHY = "it is unhealthy"
REASON_RESTART = "a suspected regression needs a new start"
REASON_RUN_ENDED = "the run ended"

_UNDERESTIMATE_RATIO = 1.1
"""A note reports measured memory above this multiple of the prediction."""


@dataclass(frozen=True, eq=False)
class _PoolEntry:
    config: LaunchConfig
    server: ManagedServer
    lease: Lease
    predicted_memory: MemorySize | None


@dataclass
class _LaunchHistory:
    """The outcome of this run's earlier starts of `config`."""

    config: LaunchConfig
    measured_memory: MemorySize | None = None
    errors_by_timeout: dict[float, str] = field(default_factory=dict)
    """By `startup_s`. A case with a longer timeout retries the start."""


class ServerPool:
    def __init__(self, machine: Machine, settings: Settings, *, event_log_path: Path) -> None:
        self._machine, self._settings, self._event_log_path = machine, settings, event_log_path
        self._leases = LeaseManager(machine.devices)
        self._entries: list[_PoolEntry] = []
        self._histories: list[_LaunchHistory] = []
        self._pending: list[LaunchConfig] = []
        self._active_entry: _PoolEntry | None = None
        self._held_lease: Lease | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._unload_servers(REASON_RUN_ENDED)

    def set_pending_launches(self, configs: Sequence[LaunchConfig]) -> None:
        """Set the configs of the cases after the current one, in order."""
        self._pending = list(configs)

    def acquire_server(
        self,
        config: LaunchConfig,
        plan: Plan,
        predicted_memory: MemorySize | None = None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> ManagedServer:
        """Return a healthy server. `on_poll` runs during any wait, and can raise to abort it."""
        recipe, history = plan.recipe, self._get_history(config)
        memory = history.measured_memory or predicted_memory
        memory = apply_memory_override(memory, recipe, self._settings)
        if entry := self._find_reusable_entry(config, recipe):
            # An earlier case has reported the durations of this start.
            metrics = {name: v for name, v in entry.server.metrics.items() if name[-2:] != "_s"}
            server = replace(entry.server, metrics=metrics, is_node_shared=self._watch_leases())
        else:
            entry = self._load_server(history, plan, memory, on_poll)
            server = entry.server
        self._active_entry = entry
        return _add_memory_prediction(server.apply_recipe(recipe), memory)

    def release_server(self, *, is_healthy: bool = True) -> None:
        """End the current case, and stop every server that is unhealthy or no longer needed."""
        active, self._active_entry = self._active_entry, None
        if active and (not is_healthy or active.server.process_tree.get_exit_reason()):
            self._unload_server(active, REASON_UNHEALTHY)
        for entry in list(self._entries):
            if entry.config not in self._pending:
                self._unload_server(entry, REASON_UNUSED)
            elif entry.config != self._pending[0] and self._leases.has_waiters(entry.lease):
                self._unload_server(entry, f"{REASON_EVICTED}, in another run or worker")

    def stop_for_restart(self, config: LaunchConfig) -> None:
        self._active_entry = None
        for entry in [entry for entry in self._entries if entry.config == config]:
            self._unload_server(entry, REASON_RESTART)

    @contextmanager
    def hold_devices(self, device_count: int, on_poll: Callable[[], None]) -> Iterator[None]:
        """Keep one lease for all servers of the block, so that no other run gets it in between."""
        self._unload_servers(REASON_EVICTED)
        self._held_lease = lease = self._leases.acquire_lease(device_count, on_poll)
        try:
            yield
        finally:
            self._held_lease = None
            lease.release()

    def _get_history(self, config: LaunchConfig) -> _LaunchHistory:
        key = config, config.commit  # Builds of several commits can have one command.
        history = next((h for h in self._histories if (h.config, h.config.commit) == key), None)
        if history is None:
            self._histories.append(history := _LaunchHistory(config))
        return history

    def _watch_leases(self, *new_leases: Lease) -> Callable[[], bool]:
        leases = [entry.lease for entry in self._entries]
        return self._leases.watch_other_leases([*leases, *new_leases])

    def _find_reusable_entry(self, config: LaunchConfig, recipe: Recipe) -> _PoolEntry | None:
        entry = next((entry for entry in self._entries if entry.config == config), None)
        if entry and (problem := _find_reuse_error(entry.server, recipe)):
            self._unload_server(entry, f"{REASON_UNHEALTHY}: {problem}")
            return None
        return entry

    def _load_server(
        self,
        history: _LaunchHistory,
        plan: Plan,
        predicted_memory: MemorySize | None,
        on_poll: Callable[[], None],
    ) -> _PoolEntry:
        config, errors = history.config, history.errors_by_timeout
        timeout_s = plan.recipe.benchmark.timeouts.startup_s
        if errors and timeout_s <= max(errors):
            raise EngineError(
                "Server start skipped: the same launch config already failed with "
                f"benchmark.timeouts.startup_s={max(errors):g}. {errors[max(errors)]}"
            )
        self._leases.check_capacity(config.num_gpus)
        adapter = get_adapter(config.engine, self._settings)
        adapter.prepare_launch(plan)
        lease = self._lease_devices(config.num_gpus, on_poll)
        try:
            is_node_shared = self._watch_leases(lease)
            server = start_server(config, adapter, plan.recipe, lease, on_poll=lambda _: on_poll())
        except BaseException as error:
            lease.release()
            if not isinstance(error, ServerStartError):
                raise
            name = f"{config.engine}-{datetime.now(UTC):%H%M%S-%f}-{os.getpid()}.log"
            write_text(path := self._event_log_path.parent / "failed-starts" / name, error.log)
            errors[timeout_s] = f"{error}\nThe whole log: {path}"
            raise EngineError(errors[timeout_s]) from None
        server = replace(server, is_node_shared=is_node_shared)
        self._entries.append(entry := _PoolEntry(config, server, lease, predicted_memory))
        if gib := server.metrics.get("memory_measured_gib"):
            history.measured_memory = MemorySize(round(gib * GIB), "measured in this run", True)
        self._log_event("load", entry, REASON_REQUESTED)
        return entry

    def _lease_devices(self, device_count: int, on_poll: Callable[[], None]) -> Lease:
        if self._held_lease:
            self._unload_servers(REASON_EVICTED)
            return self._held_lease.duplicate(device_count)
        # A pool blocks only while it holds no lease, so two pools cannot deadlock.
        while self._entries:
            if lease := self._leases.try_acquire_lease(device_count):
                return lease
            entry = max(self._entries, key=self._find_next_use)
            is_pending = entry.config in self._pending
            self._unload_server(entry, REASON_EVICTED if is_pending else REASON_UNUSED)
        return self._leases.acquire_lease(device_count, on_poll)

    def _find_next_use(self, entry: _PoolEntry) -> int:
        return [*self._pending, entry.config].index(entry.config)

    def _unload_servers(self, reason: str) -> None:
        self._active_entry = None
        with ExitStack() as stack:  # One server's failure to stop must not leave others running.
            for entry in self._entries:
                stack.callback(self._unload_server, entry, reason)

    def _unload_server(self, entry: _PoolEntry, reason: str) -> None:
        self._entries.remove(entry)
        try:
            stop_server(entry.server)
        finally:
            entry.lease.release()
        self._log_event("unload", entry, reason)

    def _log_event(self, event: str, entry: _PoolEntry, reason: str) -> None:
        server, predicted = entry.server, entry.predicted_memory
        capacity = get_memory_capacity(server.devices, self._machine, self._settings)
        record = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "event": event,
            "engine": server.adapter.name,
            "model": redact_patterns(server.endpoint.model),
            "devices": [device.id for device in server.devices] or ["cpu"],
            "reason": reason,
            "predicted_gib": predicted and predicted.gib,
            "predicted_source": predicted and predicted.source,
            "measured_gib": server.metrics.get("memory_measured_gib"),
            "capacity_gib": capacity and capacity.gib,
            "capacity_source": capacity and capacity.source,
        }
        self._event_log_path.parent.mkdir(parents=True, exist_ok=True)
        # One unbuffered write, because the workers of a run append to the same file.
        with add_error_path(path := self._event_log_path), path.open("ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")


def _find_reuse_error(server: ManagedServer, recipe: Recipe) -> str | None:
    """Return why the next case's metrics would depend on earlier cases, or None."""
    if exit_reason := server.process_tree.get_exit_reason():
        return f"it {exit_reason}"
    if not server.is_healthy(recipe.benchmark.timeouts.connect_s):
        return "it failed its health check"
    log = server.process_tree.log
    start, end = log.advance_cursor("reuse")
    if server.find_log_errors(log.find_line_start(start), end):
        # A bucket that was compiled on a miss in one case would not be a miss in the next.
        return "it logged an error"
    is_requested = recipe.llm_api_options.kv_cache_config.enable_block_reuse
    has_cache = server.reported_config.properties.get("prefix_caching", is_requested)
    if has_cache and server.adapter.build_cache_bypass_fields(recipe) is None:
        return "its prefix cache holds earlier prompts"
    return None


def _add_memory_prediction(server: ManagedServer, predicted: MemorySize | None) -> ManagedServer:
    if predicted is None:
        return server
    notes, measured_gib = server.notes, server.metrics.get("memory_measured_gib", 0)
    if measured_gib > predicted.gib * _UNDERESTIMATE_RATIO:
        notes += (
            f"Memory was under-predicted: {predicted.gib:.2f} GiB ({predicted.source}), "
            f"but {measured_gib:.2f} GiB measured.",
        )
    metrics = {**server.metrics, "memory_predicted_gib": predicted.gib}
    return replace(server, metrics=metrics, notes=notes)
