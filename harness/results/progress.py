"""Which cases a run selected, and whether it is running, stopped, killed or finished.

A killed process cannot update the state file, so each process of a run holds a shared `flock`.
"""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal, NamedTuple

from harness.devices.machine import Machine
from harness.errors import DeadlineExceededError
from harness.files import write_text
from harness.results.result import Result, StoredModel
from harness.results.store import INDEX_FILE, RESULT_FILE, Run

STATE_FILE = "state.json"
NOT_RUN_PREFIX = "Not run: "
"""It starts the reason of a case that the run did not complete, as in `RunStoppedError`."""
_LOCK_FILE = ".lock"

State = Literal["running", "killed", "stopped", "out_of_time", "finished"]


class StoredState(StoredModel):
    state: Literal["running", "stopped", "finished"]
    machine: Machine
    case_ids: tuple[str, ...] = ()
    """The selected cases. Empty if they are unknown in advance, as for `tune` and the fixture."""
    other_shard_ids: tuple[str, ...] = ()
    """The selected cases of the other shards, so that a merge can name a missing shard's."""


class RunProgress(NamedTuple):
    results: Sequence[Result]
    """The stored results, and a skipped one for each selected case that has none."""
    state: State = "finished"
    is_empty_shard: bool = False

    @property
    def unmeasured_results(self) -> list[Result]:
        return list(filter(is_unmeasured, self.results))


def is_unmeasured(result: Result) -> bool:
    """Return whether the run, its time budget or its job ended before the case did."""
    return result.reason.startswith(NOT_RUN_PREFIX) or is_out_of_time(result)


def is_out_of_time(result: Result) -> bool:
    return result.status == "skipped" and DeadlineExceededError.PREFIX in result.reason


@contextmanager
def lock_run(run: Run) -> Iterator[None]:
    """Servers do not inherit the lock, because Python opens files with O_CLOEXEC."""
    with ExitStack() as stack:
        with suppress(OSError):  # The file system may not support `flock`.
            file = stack.enter_context((run.directory / _LOCK_FILE).open("a+"))
            fcntl.flock(file, fcntl.LOCK_SH)
        yield


def is_run_locked(run: Run) -> bool:
    try:
        with (run.directory / _LOCK_FILE).open("r+") as file:  # NFS needs write access for LOCK_EX.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def start_run(run: Run, machine: Machine) -> None:
    stored = read_state(run)
    case_ids = stored.case_ids if stored else ()
    _write_state(run, StoredState(state="running", machine=machine, case_ids=case_ids))


def record_selection(
    run: Run,
    case_ids: Sequence[str],
    deselected_ids: Sequence[str] = (),
    other_shard_ids: Sequence[str] = (),
) -> None:
    """A resumed run keeps the `deselected_ids` that an earlier attempt selected."""
    if not (stored := read_state(run)):
        return
    for result in filter(is_unmeasured, run.read_results()):  # Left by an earlier attempt.
        (run.directory / INDEX_FILE).unlink(missing_ok=True)
        (run.get_case_directory(result.case) / RESULT_FILE).unlink()
    case_ids = (*case_ids, *filter(set(deselected_ids).__contains__, stored.case_ids))
    _write_state(run, stored.replace(case_ids=case_ids, other_shard_ids=tuple(other_shard_ids)))


def end_run(run: Run, *, is_stopped: bool) -> None:
    with suppress(OSError):  # On a full disk, the run is reported as killed.
        if stored := read_state(run):
            _write_state(run, stored.replace(state="stopped" if is_stopped else "finished"))


@contextmanager
def track_run(run: Run, machine: Machine, case_ids: Sequence[str] = ()) -> Iterator[None]:
    """Mark `run` as running during the block, and as stopped if the block raises."""
    with lock_run(run):
        is_stopped = True
        try:
            start_run(run, machine)
            record_selection(run, case_ids)
            yield
            is_stopped = False
        finally:
            end_run(run, is_stopped=is_stopped)


def read_state(run: Run) -> StoredState | None:
    """Return None for a run of an older release, or a copy without a valid state file."""
    try:
        return StoredState.model_validate_json((run.directory / STATE_FILE).read_bytes())
    except (OSError, ValueError):
        return None


def read_progress(run: Run) -> RunProgress:
    is_locked, stored, results = is_run_locked(run), read_state(run), run.read_results()
    if stored is None:
        return RunProgress(results)
    state: State = "stopped"
    if stored.state == "running":
        state = "running" if is_locked else "killed"
    reason = f"{NOT_RUN_PREFIX}the run {'is still' if state == 'running' else 'was'} {state}."
    stored_ids = {result.case for result in results}
    results += [
        Result(
            case=case_id,
            engine="",
            device=stored.machine.describe_hardware(),
            status="skipped",
            reason=reason,
            started=run.info.started,
            machine=stored.machine,
        )
        for case_id in stored.case_ids
        if case_id not in stored_ids
    ]
    if state != "stopped":
        return RunProgress(results, state)
    if unmeasured := list(filter(is_unmeasured, results)):
        return RunProgress(
            results, "out_of_time" if all(map(is_out_of_time, unmeasured)) else state
        )
    if stored.state == "stopped" and not stored.case_ids:
        return RunProgress(results, state)
    return RunProgress(results, is_empty_shard=bool(stored.other_shard_ids) and not results)


def _write_state(run: Run, stored: StoredState) -> None:
    write_text(run.directory / STATE_FILE, stored.model_dump_json(indent=1))
