"""Detect a case that this machine measured before, and now skips or runs on other hardware."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from harness.devices.machine import Machine
from harness.errors import InputError
from harness.results.gate import MIN_HISTORY_RUNS
from harness.results.history import History, HistoryRecord
from harness.results.machine_identity import (
    count_devices,
    describe_devices,
    has_lost_devices,
    is_same_host,
    is_same_kind,
    may_be_same_machine,
)
from harness.results.messages import format_accept_command, format_run_label
from harness.results.result import Result
from harness.results.series import compute_digest, compute_skip_key
from harness.spec.case import Case, DeselectedCase, ListEntry

COEXISTENCE_WINDOW = timedelta(days=8)
"""Two kinds of machine coexist if their runs are at most this far apart. It covers a weekly job."""
_MAX_RECORDS_PER_DEVICE = 30
"""The limit on a case's records from other host names, each of which may cost a file read."""


class EarlierMeasurement(NamedTuple):
    record: HistoryRecord
    machine: Machine


def evaluate_coverage(result: Result, entry: ListEntry, history: History) -> Result:
    """Fail `result`, of any status, if it hides the loss of an earlier measurement."""
    if isinstance(entry, DeselectedCase):
        result = result.replace(engine=entry.case.recipe.engine)
    key = compute_coverage_key(entry.unredacted_id or result.case, result)
    if result.status == "skipped":
        result = result.replace(series=key)
    elif result.status != "ok" or (isinstance(entry, Case) and entry.url):
        return result
    if result.waived or not (earlier := _find_unaccepted_loss(result, entry, history)):
        return result
    return result.replace(coverage_key=key).mark_failed(_describe_loss(result, earlier, history))


def has_case_vanished(entry: DeselectedCase, machine: Machine, history: History) -> bool:
    """Return whether `evaluate_coverage` will fail `entry`, which is otherwise not collected."""
    result = Result(
        case=entry.id,
        engine="",
        device=machine.describe_hardware(),
        status="skipped",
        started=datetime.now(UTC),
        machine=machine,
    )
    return evaluate_coverage(result, entry, history).failed


def compute_coverage_key(case_id: str, result: Result) -> str:
    """Return the key of a skip's series and of a loss's acceptance, for this kind of machine."""
    machine = result.machine
    kind = machine.cpu, machine.cpu_count, count_devices(machine)
    return compute_digest("coverage", case_id, result.engine, kind)


def find_lost_measurements(result: Result, history: History) -> Iterator[EarlierMeasurement]:
    """Yield, newest first, what this machine measured and `result` does not, accepted or not."""
    is_skipped, seen_kinds = result.status == "skipped", set()
    for record in _select_candidate_records(result, history):
        machine = history.read_machine(record)
        if not machine or not may_be_same_machine(result.machine, machine):
            continue
        earlier = EarlierMeasurement(record, machine)
        kind = machine.hostname == result.machine.hostname, describe_devices(machine)
        if kind in seen_kinds or not (is_skipped or _is_device_loss(result, earlier)):
            continue
        # A measurement on a fallback device is not a loss when the hardware is back.
        if not _has_failed_coverage(record):
            seen_kinds.add(kind)
            yield earlier


def _select_candidate_records(result: Result, history: History) -> Iterator[HistoryRecord]:
    """Yield the case's latest measurements per device, newest first, from the index alone."""
    counts: Counter[tuple[str, bool]] = Counter()
    for record in reversed(history.cases.get(result.case, ())):
        entry = record.entry
        is_measurement = entry.status in ("ok", "invalid") and not record.is_excluded
        if not is_measurement or result.engine not in (
            "",
            entry.engine,
        ):
            continue
        if result.status == "skipped" or entry.device != result.device:
            has_same_hostname = entry.hostname == result.machine.hostname
            counts[key := (entry.device, has_same_hostname)] += 1
            if counts[key] <= (1 if has_same_hostname else _MAX_RECORDS_PER_DEVICE):
                yield record


def _find_unaccepted_loss(
    result: Result, entry: ListEntry, history: History
) -> EarlierMeasurement | None:
    case_id, hostname = entry.unredacted_id or result.case, result.machine.hostname
    acceptance = history.acceptances.get(compute_coverage_key(case_id, result))
    # Earlier releases accepted a skip for one host name.
    host_acceptance = history.acceptances.get(compute_skip_key(case_id, result.engine, hostname))
    for earlier in find_lost_measurements(result, history):
        started = earlier.record.entry.started
        if acceptance and started < acceptance.started:
            continue
        if host_acceptance and (
            started < host_acceptance.started or earlier.machine.hostname != hostname
        ):
            continue
        if isinstance(entry, DeselectedCase) and not _is_device_loss(result, earlier):
            continue  # The list or --perf-fact has changed, not the machine.
        if not (
            _is_separate_machine(result, earlier, history)
            or _is_established_replacement(result, earlier, history)
        ):
            return earlier
    return None


def _is_device_loss(result: Result, earlier: EarlierMeasurement) -> bool:
    """The devices of a client that measured an external server do not matter."""
    return has_lost_devices(result.machine, earlier.machine) and (
        earlier.record.entry.device.endswith(earlier.machine.devices[0].name)
    )


def _is_separate_machine(result: Result, earlier: EarlierMeasurement, history: History) -> bool:
    """Return whether this kind of machine already ran, without a failure, alongside `earlier`.

    Only runs before `earlier` count, so the runs after a loss never make it legitimate.
    """
    machine, end = result.machine, earlier.record.entry.started
    is_one_host = is_same_host(machine, earlier.machine)
    has_other_hostname = machine.hostname != earlier.machine.hostname

    def is_local_run(record: HistoryRecord) -> bool:
        has_local_hostname = record.entry.hostname == machine.hostname
        is_recent = end - record.entry.started < COEXISTENCE_WINDOW
        if record.entry.started >= end or (is_one_host and not has_local_hostname):
            return False
        if not (is_recent or (has_local_hostname and has_other_hostname)):
            return False
        other = history.read_machine(record)
        return other is not None and is_same_kind(machine, other)

    local_runs = filter(is_local_run, reversed(history.host_runs))
    if not has_lost_devices(machine, earlier.machine):
        return has_other_hostname and any(r.entry.hostname == machine.hostname for r in local_runs)
    case_records = history.cases[result.case]
    if not (last_run := next(local_runs, None)):
        return False
    last_result = next(filter(is_local_run, reversed(case_records)), None)
    if last_result and _has_failed_coverage(last_result):
        acceptance = history.acceptances.get(last_result.read_result().coverage_key)
        if not acceptance or acceptance.started < last_result.entry.started:
            return False
    if not is_one_host:
        return True
    # One change of a host's devices is a repair or an upgrade. Two jobs on one host alternate.
    first_run = [last_run, *local_runs][-1]
    return any(
        first_run.entry.started < record.entry.started < last_run.entry.started
        and record.entry.status != "skipped"
        and record.entry.device == earlier.record.entry.device
        for record in case_records
    )


def _is_established_replacement(
    result: Result, earlier: EarlierMeasurement, history: History
) -> bool:
    """Return whether the host's GPU was replaced, and passed, before this check existed."""
    if result.status != "ok" or not result.machine.devices:
        return False
    records = [
        record
        for record in history.cases[result.case]
        if record.is_comparable
        and record.entry.started > earlier.record.entry.started
        and (record.entry.hostname, record.entry.device) == (result.machine.hostname, result.device)
    ]
    return len(records) >= MIN_HISTORY_RUNS and not _has_failed_coverage(records[-1])


def _has_failed_coverage(record: HistoryRecord) -> bool:
    try:
        return bool(record.read_result().coverage_key)
    except InputError:  # The index of an old run is not verified against its result files.
        return False


def _describe_loss(result: Result, earlier: EarlierMeasurement, history: History) -> str:
    summary = f"This machine measured the case before, last in {format_run_label(earlier.record)}"
    command = format_accept_command(result.case, history)
    if not _is_device_loss(result, earlier):
        return (
            f"{summary}. Fix the cause of the skip, waive the case in the list, or accept the "
            f"skip: {command}"
        )
    return (
        f"{summary}, when it had {describe_devices(earlier.machine)} (host "
        f"{earlier.machine.hostname}). It now has {describe_devices(result.machine)}.\n"
        "Restore the devices. For a single run with fewer devices, use another output directory "
        f"and no history. If the change is permanent, or this is another machine: {command}"
    )
