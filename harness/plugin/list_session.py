"""A pytest session with a test list, in which each case is a test."""

from collections.abc import Generator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.console import log_to_stderr
from harness.devices.inventory import collect_facts
from harness.engines.server_url import parse_server_url, set_server_url
from harness.errors import EngineError, RunStoppedError
from harness.input_validation import validate_entries
from harness.orchestration.launch_groups import LaunchGroup, get_gpu_count, group_by_launch_config
from harness.orchestration.shards import Shard
from harness.plugin.benchmark_adapter import CLOCK_KEY, has_benchmark_options, replay_latencies
from harness.plugin.collection import ListCollector
from harness.plugin.hooks import RUN_DIRECTORY_KEY, SESSION_PLUGIN, is_paired_session
from harness.plugin.session import (
    ENTRY_KEY,
    GROUP_KEY,
    RunSession,
    convert_to_usage_error,
    get_entries,
)
from harness.printable import make_printable
from harness.reporting.outcome import has_run_passed, is_failed
from harness.results.progress import read_state, record_selection
from harness.results.result import Result
from harness.results.store import REQUESTS_FILE, Run
from harness.spec.case import Case, DeselectedCase, ListEntry
from harness.spec.database import find_list
from harness.spec.layers import parse_facts
from harness.spec.lists import ListOptions, read_list

if TYPE_CHECKING:
    from harness.results.history import History
    from harness.run_context import RunContext


def register_list_session(config: pytest.Config) -> None:
    with convert_to_usage_error():
        session = ListSession(config)
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = []
    config.args.append(str(session.list_path))
    config.pluginmanager.register(session, SESSION_PLUGIN)


class ListSession(RunSession):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self.list_path = find_list(config.getoption("test_list"), self.settings).absolute()
        self._shard = Shard.from_string(text) if (text := config.getoption("perf_shard")) else None
        self._selected_entries: list[ListEntry] = []
        self._other_shard_ids: list[str] = []
        if self.url is not None:
            parse_server_url(self.url)
        self._paired_options = None
        if is_paired_session(config):
            from harness.plugin.paired_options import PairedOptions  # It imports the adapters.

            self._paired_options = PairedOptions(config, self.settings)

    @cached_property
    def _entries(self) -> list[ListEntry]:
        configured_facts = parse_facts(self.config.getoption("perf_fact"), "--perf-fact")
        facts = collect_facts(self.machine) | configured_facts
        waives_path = Path(text) if (text := self.config.getoption("perf_waives")) else None
        is_local_run = self.url is None and not self.config.getoption("collectonly")
        has_vanished = (
            self._has_case_vanished if is_local_run and not self._paired_options else None
        )
        options = ListOptions(facts, self.flags, waives_path, has_vanished)
        entries = read_list(self.list_path, self.settings, options)
        validate_entries(entries, self.settings)
        if self._paired_options:
            return self._paired_options.pair_entries(entries)
        if self.url is None:
            return entries
        return [set_server_url(e, self.url) if isinstance(e, Case) else e for e in entries]

    def _has_case_vanished(self, entry: DeselectedCase) -> bool:
        from harness.results.coverage import has_case_vanished

        return has_case_vanished(entry, self.machine, self._collection_history)

    @cached_property
    def _collection_history(self) -> "History":
        """Collection precedes the run's context. It loads this only if a case is deselected."""
        from harness.results.history import History

        directory, get_option = self.config.invocation_params.dir, self.config.getoption
        paths = [directory / path for path in get_option("perf_history")]
        output_directory = directory / get_option("perf_out")
        return History.from_directories(output_directory, paths, self.settings.root)

    @cached_property
    def _groups(self) -> list[LaunchGroup]:
        return group_by_launch_config(self._entries, self.settings, self.machine.accelerator)

    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> ListCollector | None:
        if file_path != self.list_path:
            return None
        is_benchmarked = has_benchmark_options(self.config)
        return ListCollector.from_parent(
            parent,
            path=file_path,
            nodeid=file_path.name,  # Independent of the working directory.
            list_entries=self._list_ordered_entries,
            test_function=self._run_benchmarked_test if is_benchmarked else self._run_test,
        )

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Deselect the other shards' cases after `-k` has been applied to the whole list."""
        if self._paired_options:
            with convert_to_usage_error():
                self._paired_options.check_selection(get_entries(items))
        if not self._shard or not (entries := get_entries(items)):
            return
        shard_ids = {e.id for group in self._shard.select_groups(self._groups) for e in group}
        self._other_shard_ids = [entry.id for entry in entries if entry.id not in shard_ids]
        other_items = [i for i in items if ENTRY_KEY in i.stash and i.name not in shard_ids]
        self.config.hook.pytest_deselected(items=other_items)
        items[:] = [i for i in items if ENTRY_KEY not in i.stash or i.name in shard_ids]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected_entries += get_entries(session.items)
        if self._worker_input.get("workerid") == "gw0":  # The controller collects nothing.
            self._record_selection(Run(Path(self._worker_input[RUN_DIRECTORY_KEY])))
        if self._worker_input and not session.testsfailed:
            groups = {entry.id: group for group in self._groups for entry in group}
            for item in session.items:
                if entry := item.stash.get(ENTRY_KEY, None):
                    item.stash[GROUP_KEY] = groups[entry.id]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._exit_stack.enter_context(log_to_stderr())
        is_idle = self.config.option.collectonly or session.testsfailed
        if not is_idle and (self._selected_entries or self._other_shard_ids):
            run = self.open_context().run
            if not self._worker_input:
                self._record_selection(run)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._read_other_shard_ids():
            session.exitstatus = pytest.ExitCode.OK
        super().pytest_sessionfinish(session, exitstatus)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if has_benchmark_options(self.config):
            raise pytest.UsageError(
                "pytest-benchmark saves and compares nothing under -n. "
                "Remove its options: recipebench's gate and reports work there."
            )
        with log_to_stderr():
            node.workerinput[RUN_DIRECTORY_KEY] = str(self.open_context().run.directory)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from harness.plugin.xdist_scheduler import LaunchGroupScheduling

        # No lease protects an external server, so all of its cases run on one worker.
        url = self._paired_options.url if self._paired_options else self.url
        scopes = {
            self._format_node_id(entry): url or self._format_node_id(group[0])
            for group in self._groups
            for entry in group
        }
        return LaunchGroupScheduling(config, log, scopes)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        node_ids = set(ids)
        self._selected_entries = [e for e in self._entries if self._format_node_id(e) in node_ids]

    def _record_selection(self, run: Run) -> None:
        case_ids = [entry.id for entry in self._selected_entries]
        deselected_ids = {entry.id for entry in self._entries}.difference(case_ids)
        try:
            record_selection(run, case_ids, list(deselected_ids), self._other_shard_ids)
        except OSError as error:
            pytest.exit(f"I/O error: {error}.", pytest.ExitCode.INTERRUPTED)

    def _read_other_shard_ids(self) -> Sequence[str]:
        """The controller of `-n` has them only in the run's state."""
        stored = read_state(self._context.run) if self._context else None
        return stored.other_shard_ids if stored else self._other_shard_ids

    def _list_ordered_entries(self) -> list[ListEntry]:
        if self.config.getoption("collectonly") and not self._shard:
            return self._entries  # Planning every case would slow the listing down.
        groups = self._groups
        if self._worker_input:  # Large cases go first, and small ones fill the remaining GPUs.
            groups = sorted(groups, key=get_gpu_count, reverse=True)
        return [entry for group in groups for entry in group]

    def _format_node_id(self, entry: ListEntry) -> str:
        return f"{self.list_path.name}::{entry.id}"

    def _run_benchmarked_test(self, request: pytest.FixtureRequest, benchmark: Any) -> None:
        """pytest-benchmark recognizes its tests by the `benchmark` parameter."""
        self._run_test(request, benchmark)

    def _run_test(self, request: pytest.FixtureRequest, benchmark: Any = None) -> None:
        item, capture = request.node, self.config.pluginmanager.getplugin("capturemanager")
        shows_progress = capture and not self._worker_input and self.config.get_verbosity() >= 0
        try:
            with capture.global_and_fixture_disabled() if shows_progress else nullcontext():
                if shows_progress:
                    self.config.get_terminal_writer().line()
                result = self.run_entry(item.stash[ENTRY_KEY], item)
        except OSError as error:
            message = (
                f"I/O error in case {item.name!r}: {error}. Fix it and rerun with --perf-resume."
            )
            pytest.exit(message, pytest.ExitCode.INTERRUPTED)
        if benchmark is not None and result.status == "ok":
            path = self.open_context().run.get_case_directory(result.case) / REQUESTS_FILE
            replay_latencies(benchmark, item.stash[CLOCK_KEY], result, path)
        reason = make_printable(result.reason)
        if result.failed:
            pytest.fail(reason, pytrace=False)
        if result.status == "skipped":
            pytest.skip(reason)
        if result.waived:
            pytest.xfail(reason)

    def _create_context(self, run_directory: Path | None) -> "RunContext":
        self._entries  # noqa: B018 - An invalid list must not create a run.
        return super()._create_context(run_directory)

    def _write_reports(self, context: "RunContext", session: pytest.Session) -> list[Result]:
        is_stopped = session.exitstatus == pytest.ExitCode.INTERRUPTED or session.shouldfail
        error = RunStoppedError() if is_stopped else EngineError("The test left no result.")
        context.record_missing_results(self._selected_entries, error)
        return context.write_reports()

    def _has_passed(self, results: Sequence[Result]) -> bool:
        other_ids = set(self._read_other_shard_ids())
        case_ids = {entry.id for entry in self._entries if isinstance(entry, Case)}
        if case_ids & other_ids and case_ids.isdisjoint(e.id for e in self._selected_entries):
            return not any(map(is_failed, results))  # This shard has only skipped entries.
        return has_run_passed(results)
