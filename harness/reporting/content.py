"""The input data shared by report.md and report.html."""

from typing import NamedTuple, Self

from harness.errors import InputError
from harness.reporting.outcome import is_failed, sort_by_severity
from harness.reporting.paired import tables as paired_tables
from harness.reporting.scenario import summarize_workload
from harness.results.history import History
from harness.results.progress import RunProgress
from harness.results.result import Result
from harness.results.store import Run


class ReportContent(NamedTuple):
    run: Run
    progress: RunProgress
    results: list[Result]
    """Sorted by severity, failures first."""
    other_results: list[Result]
    """The latest valid result of each other series: engines are often measured in separate runs."""
    history_errors: list[str]
    is_paired: bool = False
    """Whether the run compares two variants. Its reports then ignore the history."""

    @classmethod
    def from_run(cls, run: Run, progress: RunProgress, history: History, all_series: bool) -> Self:
        """Unless `all_series` is set, limit `other_results` to the workloads of the run."""
        results = progress.results
        # A paired run stores no comparison for a case that it never started.
        is_all_skipped = all(result.status == "skipped" for result in results)
        if paired_tables.is_paired(results) or (is_all_skipped and not run.info.gated):
            return cls(run, progress, paired_tables.sort_by_verdict(results), [], [], True)
        run_series = {result.series for result in results}
        workloads = {summarize_workload(result).label for result in results} - {""}
        other_results, errors = [], list(history.read_errors)
        for series_key, records in history.series.items():
            latest = next((record for record in reversed(records) if record.is_comparable), None)
            if latest is None or series_key in run_series:
                continue
            try:
                result = latest.read_result()
            except InputError as error:
                errors.append(str(error))
                continue
            if all_series or summarize_workload(result).label in workloads:
                other_results.append(result)
        return cls(run, progress, sort_by_severity(results), other_results, errors)

    @property
    def failures(self) -> list[Result]:
        return list(filter(is_failed, self.results))
