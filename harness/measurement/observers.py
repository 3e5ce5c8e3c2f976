"""Sources of metrics and validation errors other than the client's own records."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from harness.devices.telemetry import Telemetry
from harness.engines.server import ManagedServer, Server
from harness.load.records import Records
from harness.measurement.occupancy import describe_low_occupancy
from harness.measurement.prometheus import PrometheusMonitor
from harness.results.result import MetricValues
from harness.results.store import TELEMETRY_FILE

_EXIT_TIMEOUT_S = 3


@dataclass(frozen=True)
class ObserverReport:
    metrics: MetricValues = field(default_factory=dict)
    notes: Sequence[str] = ()
    validation_errors: Sequence[str] = ()
    file_writers: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)
    """By file name in the case directory."""


class Observer(Protocol):
    """Observes the rounds of one sample."""

    def observe_round(self) -> AbstractContextManager[None]:
        """Enclose the sending of a round, without the encoding before it or the parsing after."""

    def build_report(self, rounds: Sequence[Records], metrics: MetricValues) -> ObserverReport:
        """`metrics` are those that the client computed from `rounds`."""


def create_observers(server: Server) -> list[Observer]:
    """Return the observers from outermost to innermost: telemetry is closest to the round."""
    log_observers = [LogObserver(server)] if isinstance(server, ManagedServer) else []
    return [*log_observers, PrometheusObserver(server), TelemetryObserver(server.devices)]


class LogObserver:
    def __init__(self, server: ManagedServer) -> None:
        self._server, self._offset = server, server.process_tree.log.size

    @contextmanager
    def observe_round(self) -> Iterator[None]:
        yield

    def build_report(self, rounds: Sequence[Records], metrics: MetricValues) -> ObserverReport:
        server, process_tree = self._server, self._server.process_tree
        if not server.is_healthy(_EXIT_TIMEOUT_S):
            # A server stops responding before it exits. Wait, so that the exit is reported.
            process_tree.get_exit_reason(_EXIT_TIMEOUT_S)
        errors = server.find_log_errors(self._offset, process_tree.log.size)
        return ObserverReport(validation_errors=errors)


class PrometheusObserver(PrometheusMonitor):
    def __init__(self, server: Server) -> None:
        super().__init__(server.endpoint)
        self._is_external = not isinstance(server, ManagedServer)

    def build_report(self, rounds: Sequence[Records], metrics: MetricValues) -> ObserverReport:
        engine_metrics = self.compute_metrics()
        token_counts = _count_measured_tokens(rounds) if self._is_external else {}
        if engine_metrics and (evidence := self.find_inconsistency(token_counts)):
            note = (
                f"The server's Prometheus metrics were not used: {evidence}. The address has "
                "several replicas or other clients, or the server restarted. Prefix cache hits "
                "are checked only if the responses' usage reports them."
            )
            return ObserverReport(notes=[note])
        notes = describe_low_occupancy(rounds, self.gauges.get("running_requests", {}))
        return ObserverReport(engine_metrics, notes)


def _count_measured_tokens(rounds: Sequence[Records]) -> dict[str, float]:
    """Return {} after a failed request, whose counts are unknown. Omit estimated output."""
    rows = np.concatenate([records.rows for records in rounds])
    totals = {"input_tokens": float(rows["input_tokens"].sum())}
    if not rows["output_estimated"].any():
        totals["output_tokens"] = float(rows["output_tokens"].sum())
    return totals if rows["ok"].all() else {}


class TelemetryObserver(Telemetry):
    def build_report(self, rounds: Sequence[Records], metrics: MetricValues) -> ObserverReport:
        gpu_metrics = self.compute_metrics(metrics.get("output_tokens", 0))
        file_writers = {TELEMETRY_FILE: self.write_parquet}
        return ObserverReport(gpu_metrics, self.notes, file_writers=file_writers)
