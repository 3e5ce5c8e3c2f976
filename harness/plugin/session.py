"""The run of a pytest session: opened by the first case, and reported when the session ends."""

import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from pytest_benchmark.session import PerformanceRegression

from harness.devices.inventory import detect_machine
from harness.devices.machine import Machine
from harness.errors import RecipeBenchError
from harness.interrupts import handle_sigterm_as_sigint
from harness.plugin.hooks import RUN_DIRECTORY_KEY, START_TIME_KEY, is_paired_session
from harness.redaction.commands import format_command
from harness.reporting.exports import build_junit_properties
from harness.reporting.outcome import is_failed
from harness.results.progress import end_run, lock_run, start_run
from harness.results.result import Result
from harness.results.store import Run
from harness.spec.case import COMMAND_LINE, ListEntry
from harness.spec.document import Node
from harness.spec.layers import parse_assignments
from harness.spec.settings import Settings

if TYPE_CHECKING:  # It imports the load client, which collection does not need.
    from harness.run_context import RunContext

ENTRY_KEY = pytest.StashKey[ListEntry]()
GROUP_KEY = pytest.StashKey[object]()
"""The launch group of an item, on an xdist worker."""


class RunSession:
    """Under pytest-xdist, the workers measure and the controller writes the reports."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.url = config, config.getoption("perf_url")
        self.settings = _load_settings(config)
        self.flags = parse_assignments(config.getoption("perf_set"), "--perf-set")
        if engine := config.getoption("perf_engine", None):
            self.flags["engine"] = Node(engine, COMMAND_LINE)
        self._worker_input: dict[str, Any] = getattr(config, "workerinput", {})
        self._context: RunContext | None = None
        self._results: list[Result] | None = None
        self._next_item: pytest.Item | None = None
        self._exit_stack = ExitStack()

    @cached_property
    def machine(self) -> Machine:
        return detect_machine(self.settings.devices)

    def open_context(self, run_directory: Path | None = None) -> "RunContext":
        if self._context is None:
            with convert_to_usage_error():
                self._context = self._create_context(run_directory)
            if threading.current_thread() is threading.main_thread():
                self._exit_stack.enter_context(handle_sigterm_as_sigint())
            self._exit_stack.enter_context(lock_run(self._context.run))
            if RUN_DIRECTORY_KEY not in self._worker_input:
                with convert_to_usage_error():
                    start_run(self._context.run, self.machine)
            self._exit_stack.enter_context(self._context)
        return self._context

    def run_entry(self, entry: ListEntry, item: pytest.Item) -> Result:
        from harness.runner import run_entry

        later_items = self._list_later_items(item)
        # What the fixture will measure is unknown, so the current server stays running for it.
        is_reusable = any(map(_uses_fixture, [item, *later_items]))
        pending_entries = [*get_entries(later_items), *[entry] * is_reusable]
        result = run_entry(self.open_context(), entry, pending_entries)
        item.user_properties += build_junit_properties(result)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> None:
        self._next_item = nextitem

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        self._next_item = nextitem
        if self._context and _uses_fixture(item):
            later_items = self._list_later_items(item)
            if not any(map(_uses_fixture, later_items)):
                self._context.set_pending_cases(get_entries(later_items))
                self._context.stop_unneeded_servers()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._session = session
        if self._context and not self._worker_input:
            is_stopped = exitstatus == pytest.ExitCode.INTERRUPTED or bool(session.shouldfail)
            end_run(self._context.run, is_stopped=is_stopped)
        try:
            self._exit_stack.close()
            if self._context is None or self._worker_input:
                return
            self._results = self._write_reports(self._context, session)
        except (OSError, RecipeBenchError) as error:
            print(f"\nThe reports were not written: {error}", file=sys.stderr)
        has_passed = self._results is not None and self._has_passed(self._results)
        if exitstatus == pytest.ExitCode.OK and not has_passed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        try:
            yield
        except PerformanceRegression:  # --benchmark-compare-fail has named the cases.
            self._session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._context and self._results is not None:
            writer = self.config.get_terminal_writer()
            summary = self._context.format_summary(writer.fullwidth, writer.hasmarkup)
            terminalreporter.section("recipebench")
            writer.line(summary)

    def _write_reports(self, context: "RunContext", session: pytest.Session) -> list[Result]:
        return context.write_reports()

    def _has_passed(self, results: Sequence[Result]) -> bool:
        return not any(map(is_failed, results))

    def _list_later_items(self, item: pytest.Item) -> Sequence[pytest.Item]:
        later_items = item.session.items[item.session.items.index(item) + 1 :]
        if not self._worker_input:
            return later_items
        # A worker knows its next item, and that it gets all items of a launch group.
        group = item.stash.get(GROUP_KEY, item)
        same_group = takewhile(lambda other: other.stash.get(GROUP_KEY, None) is group, later_items)
        return list(same_group) or ([self._next_item] if self._next_item else [])

    def _create_context(self, run_directory: Path | None) -> "RunContext":
        from harness.orchestration.resuming import find_run_to_resume
        from harness.run_context import RunContext, RunOptions

        config, worker_input = self.config, self._worker_input
        start_time, budget_minutes = config.stash[START_TIME_KEY], config.getoption("perf_budget")
        options = RunOptions(
            command=format_command(["pytest", *config.invocation_params.args]),
            # A test may have changed the working directory.
            output_directory=config.invocation_params.dir / config.getoption("perf_out"),
            history_directories=[
                config.invocation_params.dir / path for path in config.getoption("perf_history")
            ],
            is_strict=config.getoption("perf_strict"),
            deadline=None if budget_minutes is None else start_time + 60 * budget_minutes,
            is_gated=not is_paired_session(config),
            shared_node_gpu_count=len(self.machine.devices) if worker_input else 0,
        )
        if directory := run_directory or worker_input.get(RUN_DIRECTORY_KEY):
            return RunContext(options, self.settings, self.machine, Run(Path(directory)))
        run = find_run_to_resume(config.getoption("perf_resume"), options)
        if worker_input:  # Every worker derives the same run id.
            identity = datetime.fromtimestamp(start_time, UTC), worker_input["testrunuid"][:6]
            run = run or Run.create(
                options.output_directory,
                options.command,
                *identity,
                root=self.settings.root,
                is_gated=options.is_gated,
            )
            config.workeroutput[RUN_DIRECTORY_KEY] = str(run.directory)  # type: ignore[attr-defined]
        return RunContext(options, self.settings, self.machine, run)


def get_entries(items: Sequence[pytest.Item]) -> list[ListEntry]:
    return [item.stash[ENTRY_KEY] for item in items if ENTRY_KEY in item.stash]


@contextmanager
def convert_to_usage_error() -> Iterator[None]:
    try:
        yield
    except (OSError, RecipeBenchError) as error:
        raise pytest.UsageError(str(error)) from None


def _uses_fixture(item: pytest.Item) -> bool:
    return "recipebench" in getattr(item, "fixturenames", ())


def _load_settings(config: pytest.Config) -> Settings:
    start_directory = config.invocation_params.dir
    root = config.inipath.parent if config.inipath else start_directory
    settings = Settings.from_ini(config.getini, root)
    # pytest treats the value of `--perf-out DIR` as a test path, and looks for its settings there.
    return Settings.from_cwd() if settings == Settings(settings.root) else settings
