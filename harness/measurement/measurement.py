"""The rounds that one case sends to one server. It knows no history and no stopping rule."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.engines.server import ManagedServer, Server
from harness.errors import ClientLagError, EngineError, InvalidMeasurementError, RequestFailureError
from harness.load.client import run_load
from harness.load.hangs import HANG_DESCRIPTION, HangDetector
from harness.load.records import Records, write_records
from harness.measurement.aggregation import summarize_round, summarize_rounds
from harness.measurement.buffering import describe_buffering
from harness.measurement.observers import Observer, create_observers
from harness.measurement.rejections import describe_remedies
from harness.measurement.timing_error import describe_timing_error
from harness.measurement.validation import (
    build_measurement_notes,
    count_added_tokens,
    find_validation_errors,
)
from harness.preparation import PreparedCase
from harness.reporting.progress import show_progress
from harness.results.result import MetricValues
from harness.results.store import REQUESTS_FILE
from harness.workload.workload import RequestRound


@dataclass(frozen=True)
class Sample:
    """Rounds that are evaluated as one value."""

    metrics: MetricValues
    round_metrics: tuple[MetricValues, ...]
    notes: tuple[str, ...]
    is_node_shared: bool


class Measurement:
    def __init__(
        self,
        server: Server,
        prepared_case: PreparedCase,
        case_directory: Path,
        *,
        first_round_index: int = 0,
        check_deadline: Callable[[], None] = lambda: None,
        observer_factory: Callable[[Server], Sequence[Observer]] = create_observers,
    ) -> None:
        """Each round index has its own prompts. `check_deadline` raises to abort a round."""
        self.server = server
        self.sample: Sample | None = None
        """Also set if it fails validation."""
        self._case, self._workload = prepared_case.case, prepared_case.workload
        self._case_directory, self._first_round_index = case_directory, first_round_index
        self._check_deadline, self._observer_factory = check_deadline, observer_factory
        self._start_s = time.monotonic()
        self._hang_detector = HangDetector(self._case.recipe.benchmark.timeouts.stall_s)
        self.added_tokens = 0
        self._probe_records: Records | None = None

    def run_warmup(self) -> None:
        """Count the tokens that the server adds to a prompt, then reach the full concurrency."""
        probe = self._workload.build_probe(self._first_round_index)
        self._probe_records = probe_records = self._send_round(probe)
        self.check_abort()
        api = self._case.recipe.benchmark.endpoint
        remedies = describe_remedies(probe, probe_records, self.server.endpoint, api)
        self.added_tokens = count_added_tokens(probe_records, remedies)
        if (warmup := self._workload.build_warmup(self._first_round_index)).request_count:
            with show_progress(f"{self._case.id}: warm-up", warmup.request_count) as on_progress:
                self._send_round(warmup, on_progress)
        self.check_abort()

    def collect_sample(self, round_count: int) -> Sample:
        """Set `sample`, and raise if it is invalid or the server has failed."""
        recipe, observers = self._case.recipe, self._observer_factory(self.server)
        rounds = list(self._run_rounds(round_count, observers))
        gpu_count = len(self.server.devices) or recipe.scenario.num_gpus
        metrics = summarize_rounds(rounds, recipe, gpu_count)
        notes, observer_errors = build_measurement_notes(rounds, self.added_tokens), list[str]()
        write_records(rounds, self._case_directory / REQUESTS_FILE)
        for observer in observers:
            report = observer.build_report(rounds, metrics)
            metrics |= report.metrics
            notes += report.notes
            observer_errors += report.validation_errors
            for name, write_file in report.file_writers.items():
                write_file(self._case_directory / name)
        round_metrics = tuple(summarize_round(records, recipe, gpu_count) for records in rounds)
        metrics = {**self.server.metrics, **metrics}
        self.sample = Sample(metrics, round_metrics, tuple(notes), self.server.is_node_shared())

        # An exited server or a timeout is the cause of failed requests, so it takes precedence.
        self.server.check_processes()
        if rounds[-1].abort_reason:
            self.check_abort()
        errors = find_validation_errors(rounds, metrics, recipe, self.added_tokens)
        if self._probe_records and not isinstance(self.server, ManagedServer):
            errors += describe_buffering(rounds, self._probe_records)
        if message := "\n".join(errors + observer_errors):
            if message == describe_timing_error(rounds, metrics):
                raise ClientLagError(message)
            has_failures = metrics["requests_failed"]
            raise RequestFailureError(message) if has_failures else InvalidMeasurementError(message)
        return self.sample

    def run_unmeasured_round(self, request_round: RequestRound, observer: Observer) -> None:
        """Keep only the files of `observer`, which distorts the round's latencies."""
        with show_progress(self._case.id, request_round.request_count) as on_progress:
            records = self._send_round(request_round, on_progress, [observer])
        self.check_abort()
        if message := next(iter(records.errors.values()), None):
            raise RequestFailureError(f"A request of the unmeasured round failed: {message}")
        for name, write_file in observer.build_report([records], {}).file_writers.items():
            write_file(self._case_directory / name)

    def _run_rounds(self, round_count: int, observers: Sequence[Observer]) -> Iterator[Records]:
        for index in range(round_count):
            request_round = self._workload.build_round(self._first_round_index + index)
            label = f"{self._case.id}: round {index + 1}"
            with show_progress(label, request_round.request_count) as on_progress:
                records = self._send_round(request_round, on_progress, observers)
            yield records
            if records.abort_reason:
                break

    def _send_round(
        self,
        request_round: RequestRound,
        on_progress: Callable[[int], None] | None = None,
        observers: Sequence[Observer] = (),
    ) -> Records:
        benchmark = self._case.recipe.benchmark
        return run_load(
            self.server.endpoint,
            request_round,
            api=benchmark.endpoint,
            timeouts=benchmark.timeouts,
            count_tokens=self._workload.count_tokens,
            on_progress=on_progress,
            check=self.check_abort,
            hang_detector=self._hang_detector,
            hidden_values=self.server.redactor.hidden_values,
            observe=partial(_observe_round, observers),
        )

    def check_abort(self) -> None:
        """Raise if the server has exited or hung, or the case has no time left."""
        self.server.check_processes()
        self._check_deadline()
        timeouts = self._case.recipe.benchmark.timeouts
        if self._hang_detector.is_hung:
            problem = (
                f"{HANG_DESCRIPTION} for twice benchmark.timeouts.stall_s={timeouts.stall_s:g}"
            )
            raise EngineError(self.server.describe_failure(problem))
        if time.monotonic() - self._start_s > timeouts.case_s:
            raise EngineError(f"Timed out after {timeouts.case_s:g} s (benchmark.timeouts.case_s).")


@contextmanager
def _observe_round(observers: Sequence[Observer]) -> Iterator[None]:
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer.observe_round())
        yield
