"""Find the failures that can be accepted, and build their acceptances."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

from harness.errors import InputError
from harness.results.acceptance import Acceptance, AcceptedBaseline
from harness.results.coverage import (
    COEXISTENCE_WINDOW,
    compute_coverage_key,
    find_lost_measurements,
)
from harness.results.history import History, HistoryRecord
from harness.results.machine_identity import has_lost_devices, is_same_host
from harness.results.open_regressions import find_open_regressions
from harness.results.result import Result


def find_unaccepted_failures(history: History) -> list[HistoryRecord]:
    """Return each series' latest record if it regressed, or failed as a loss of coverage."""
    regressions = find_open_regressions(history)
    return [
        *(record for record in regressions if not record.read_result().coverage_key),
        *_find_coverage_losses(history),
    ]


def _find_coverage_losses(history: History) -> Iterator[HistoryRecord]:
    """Yield one record per case and kind of machine, which may have several series."""
    latest_results = {}
    last_records = (records[-1] for records in history.series.values())
    for record in sorted(last_records, key=lambda record: record.entry.started):
        if record.entry.status in ("ok", "skipped"):
            with suppress(InputError):  # A damaged result cannot be accepted.
                result = record.read_result()
                latest_results[compute_coverage_key(result.case, result)] = record, result
    for record, result in latest_results.values():
        if result.failed and (key := _get_coverage_key(result)):
            acceptance = history.acceptances.get(key)
            is_accepted = acceptance and acceptance.started >= result.started
            if not is_accepted and _is_still_lost(result, history):
                yield record


def _is_still_lost(result: Result, history: History) -> bool:
    """A later measurement ends the loss, unless a larger machine may have made it."""
    if not (latest := next(find_lost_measurements(result, history), None)):
        return False
    delay = latest.record.entry.started - result.started
    may_be_larger_machine = has_lost_devices(result.machine, latest.machine) and not is_same_host(
        result.machine, latest.machine
    )
    return delay < (COEXISTENCE_WINDOW if may_be_larger_machine else timedelta())


def _get_coverage_key(result: Result) -> str:
    """A skip that an earlier release stored has only its series."""
    return result.coverage_key or (result.series if result.status == "skipped" else "")


def build_acceptance(record: HistoryRecord, reason: str) -> Acceptance:
    result = record.read_result()
    is_flagged_regression = result.experiment and not _get_coverage_key(result)
    return Acceptance(
        case=result.case,
        engine=result.engine,
        device=result.device,
        reason=reason,
        levels={
            finding.metric: AcceptedBaseline(
                was=finding.baseline and _round_value(finding.baseline),
                now=_round_value(finding.value),
            )
            for finding in result.findings
            if finding.value and not result.coverage_key
        },
        commit=record.run.info.commit,
        run=record.run.info.id,
        started=record.entry.started,
        series=result.coverage_key or result.series,
        setup=record.entry.setup if is_flagged_regression else None,
    )


def _round_value(value: float) -> float:
    return float(f"{value:.5g}")
