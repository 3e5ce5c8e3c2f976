"""What the cases of one run share: its directory, history, server pool and deadline."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import ClassVar, Self
from weakref import WeakKeyDictionary

from harness.correctness.references import ReferenceStore
from harness.devices.machine import Machine
from harness.engines.pool import ServerPool
from harness.engines.process import ProcessTree
from harness.engines.server import Server
from harness.errors import (
    ClientLagError,
    DeadlineExceededError,
    InputError,
    InvalidMeasurementError,
    RecipeBenchError,
)
from harness.files import write_text
from harness.preparation import (
    ExternalCase,
    ManagedCase,
    PreparedCase,
    check_case_memory,
    prepare_external_case,
    prepare_managed_case,
)
from harness.redaction.values import redact_recipe
from harness.reporting.terminal import render_terminal_summary
from harness.result_builder import CaseState, build_result
from harness.results.history import History
from harness.results.index import write_index
from harness.results.progress import read_progress
from harness.results.reproducing import complete_reproduce_command
from harness.results.result import Result
from harness.results.series import compute_setup_key, get_setup_key
from harness.results.store import LOG_FILE, POOL_EVENTS_FILE, Run, read_result
from harness.spec.case import Case, ListEntry
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings


@dataclass(frozen=True)
class RunOptions:
    command: str
    """The redacted command that started the run."""
    output_directory: Path = DEFAULT_OUTPUT_DIRECTORY
    history_directories: Sequence[Path] = ()
    """Directories of earlier runs, in addition to `output_directory`."""
    is_strict: bool = False
    deadline: float | None = None
    """In `time.time()`, which all processes of a run share."""
    is_gated: bool = True
    """If False, results are experiments: they are not compared, and never become a baseline."""
    shared_node_gpu_count: int = 0
    """The GPUs of a node on which the run places cases concurrently."""


class RunContext:
    """A context manager: no server outlives its block."""

    open_contexts: ClassVar[list["RunContext"]] = []

    def __init__(
        self, options: RunOptions, settings: Settings, machine: Machine, run: Run | None = None
    ) -> None:
        """Create a run directory, unless `run` is an existing one to add results to."""
        self.options, self.settings, self.machine = options, settings, machine
        self.history = History()
        if options.is_gated:
            directories = options.output_directory, options.history_directories, settings.root
            run_id = run.info.id if run else None
            self.history = History.from_directories(*directories, excluded_run_id=run_id)
        self.references = ReferenceStore(settings.root)
        self.run = run or Run.create(
            options.output_directory, options.command, root=settings.root, is_gated=options.is_gated
        )
        self.history = self.history.replace_git_state(self.run.git_state)
        self._pool = ServerPool(
            machine, settings, event_log_path=self.run.directory / POOL_EVENTS_FILE
        )
        self._pending_cases: dict[str, ManagedCase | None] = {}
        self.early_results: dict[str, Result] = {}
        """By case id, the results that were measured before their turn and not yet reported."""
        self._launch_sequences = WeakKeyDictionary[ProcessTree, tuple[PreparedCase, ...]]()
        self._launch_sequence: tuple[PreparedCase, ...] = ()
        self._round_counts: Counter[tuple[str, object]] = Counter()

    def __enter__(self) -> Self:
        self.open_contexts.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.open_contexts.remove(self)
        self._pool.__exit__(*exception)

    def set_pending_cases(self, entries: Iterable[ListEntry]) -> None:
        """Set what this process measures after the current case. Their servers stay running."""
        cases = filter(None, map(self._prepare_pending_case, entries))
        self._pool.set_pending_launches([case.launch_config for case in cases])

    def select_same_launch(
        self, prepared_case: PreparedCase | None, entries: Iterable[ListEntry]
    ) -> list[Case]:
        """Return the leading `entries` that will use the server of `prepared_case`."""
        if not isinstance(prepared_case, ManagedCase):
            return []
        cases = (self._prepare_pending_case(e) for e in entries if e is not prepared_case.case)
        config = prepared_case.launch_config
        matches = takewhile(lambda other: other and other.launch_config == config, cases)
        return [match.case for match in matches if match]

    def get_launch_sequence(self) -> tuple[PreparedCase, ...]:
        """Return the cases that the last acquired server has had since it started."""
        return self._launch_sequence

    def stop_launch_server(self, prepared_case: PreparedCase) -> None:
        """Make the next acquisition start a new server. An external server keeps running."""
        if isinstance(prepared_case, ManagedCase):
            self._pool.stop_for_restart(prepared_case.launch_config)

    def stop_unneeded_servers(self) -> None:
        self._pool.release_server()

    def hold_devices(self, device_count: int) -> AbstractContextManager[None]:
        """Run every server of the block on the same devices, one server at a time."""
        return self._pool.hold_devices(device_count, self.check_deadline)

    def prepare_case(self, case: Case) -> PreparedCase:
        """Reuse the preparation of a pending case. One that failed is retried, and may raise."""
        if case.url:
            return prepare_external_case(case, case.url)
        self.check_deadline()
        prepared_case = self._pending_cases.pop(case.id, None)
        return prepared_case or prepare_managed_case(case, self.settings, self.machine)

    @contextmanager
    def acquire_server(self, prepared_case: PreparedCase, log_directory: Path) -> Iterator[Server]:
        """Never nest this: a process that waits for devices while it holds a lease can deadlock."""
        prepared_case.workload  # noqa: B018 - A tokenizer or dataset error must precede a start.
        if isinstance(prepared_case, ExternalCase):
            self._launch_sequence = (prepared_case,)
            yield prepared_case.server
            return
        config, plan = prepared_case.launch_config, prepared_case.plan
        memory = check_case_memory(prepared_case, self.settings, self.machine, self.history)
        server = self._pool.acquire_server(config, plan, memory, self.check_deadline)
        self._launch_sequence = *self._launch_sequences.get(server.process_tree, ()), prepared_case
        self._launch_sequences[server.process_tree] = self._launch_sequence
        first_case, *later_cases = self._launch_sequence
        header = f"[The server started for {first_case.case.id}.]\n" if later_cases else ""
        try:
            try:
                yield server
            finally:
                write_text(log_directory / LOG_FILE, header + server.read_redacted_log())
        except Exception as error:
            if type(error) not in (InvalidMeasurementError, ClientLagError, DeadlineExceededError):
                self._pool.release_server(is_healthy=False)
            raise

    def reserve_rounds(self, server: Server, prepared_case: PreparedCase) -> int:
        """Return a first round index whose prompts cannot be in the server's prefix cache yet."""
        if not server.may_cache_prompts:
            return 0
        benchmark = prepared_case.case.recipe.benchmark
        key = server.endpoint.url, prepared_case.workload.content_key
        first_index = self._round_counts[key]
        self._round_counts[key] += benchmark.repeats
        return first_index

    def check_deadline(self) -> None:
        if self.options.deadline is not None and time.time() > self.options.deadline:
            raise DeadlineExceededError

    def save_result(self, result: Result) -> None:
        """Save first, because stopping a server is slow and may be interrupted."""
        self.run.save_result(result)
        self.stop_unneeded_servers()

    def find_completed_result(self, entry: ListEntry) -> Result | None:
        """Exclude an error, which a resumed run retries: the interruption may have caused it."""
        result = self._read_stored_result(entry) if isinstance(entry, Case) else None
        return result if result and result.status in ("ok", "invalid") else None

    def record_missing_results(self, entries: Iterable[ListEntry], error: RecipeBenchError) -> None:
        """Store `error` for each entry without a result, so that no report omits a case."""
        for entry in entries:
            if not self._read_stored_result(entry):
                result = build_result(CaseState(entry, self.machine, error=error))
                self.run.save_result(self.add_reproduce_options(result, entry))

    def add_reproduce_options(self, result: Result, entry: ListEntry) -> Result:
        if not isinstance(entry, Case) or entry.pairing:
            return result
        options = self.options
        directories = self.settings.root, options.output_directory, options.history_directories
        return complete_reproduce_command(result, entry, *directories, options.is_strict)

    def write_reports(self) -> list[Result]:
        from harness.reporting.write import write_reports  # pandas must not load before a round.

        write_index(self.run)
        write_reports(self.run, self.history)
        return self.run.read_results()

    def format_summary(self, width: int, use_color: bool) -> str:
        errors = self.history.read_errors
        text = render_terminal_summary(
            read_progress(self.run), width=width, use_color=use_color, history_errors=errors
        )
        return f"{text.rstrip()}\nReports: {self.run.directory}"

    def _read_stored_result(self, entry: ListEntry) -> Result | None:
        """Return the entry's result in this run, unless its recipe has changed since."""
        try:
            result = read_result(self.run.get_case_directory(entry.id))
        except InputError:  # It is missing, or damaged and reported by the history.
            return None
        if isinstance(entry, Case):
            # The setup key also detects a changed value whose short digest is the same.
            expected = redact_recipe(entry.recipe.dump_resolved()), compute_setup_key(entry.recipe)
            return result if (result.recipe, get_setup_key(result)) == expected else None
        return result

    def _prepare_pending_case(self, entry: ListEntry) -> ManagedCase | None:
        """Return None if the entry will not use a pooled server."""
        if not isinstance(entry, Case) or entry.is_isolated or entry.url or entry.pairing:
            return None
        if entry.id not in self._pending_cases:
            self._pending_cases[entry.id] = None
            if not self.find_completed_result(entry):
                with suppress(RecipeBenchError):  # The case reports the error when it runs.
                    case = prepare_managed_case(entry, self.settings, self.machine)
                    self._pending_cases[entry.id] = case
        return self._pending_cases[entry.id]
