"""The stored progress of a bisection, from which the same command resumes it."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from harness.files import read_text, write_text
from harness.results.bisection import Probe
from harness.results.paired import SamplePair
from harness.results.progress import is_run_locked
from harness.results.result import Outputs, Result, StoredModel
from harness.results.store import Run, list_runs

STATE_FILE = "bisect-state.json"
"""It exists only while the search is unfinished."""


class SearchState(StoredModel):
    key: str
    """A digest of everything that determines the measurements."""
    ends: Result | None = None
    """The comparison of the two ends."""
    reference: Outputs = {}
    """The outputs of the good end."""
    probes: tuple[Probe, ...] = ()
    """Every pair, in order, starting with those of `ends`."""
    skip_reasons: dict[int, str] = {}
    """By revision index."""
    start_count: int = 0

    @property
    def end_pairs(self) -> list[SamplePair]:
        comparison = self.ends and self.ends.comparison
        count = len(comparison.baseline.samples) if comparison else 0
        return [probe.pair for probe in self.probes[:count]]


def save_state(run: Run, state: SearchState) -> None:
    write_text(run.directory / STATE_FILE, state.model_dump_json(by_alias=True))


def find_unfinished_search(output_directory: Path, key: str) -> tuple[Run | None, SearchState]:
    """Return the newest run with this `key` and its state, or None and an empty state."""
    for run in list_runs(output_directory):
        if (path := run.directory / STATE_FILE).is_file() and not is_run_locked(run):
            with suppress(ValidationError):  # A damaged state cannot be resumed.
                state = SearchState.model_validate_json(read_text(path, limit_mib=64))
                if state.key == key:
                    return run, state
    return None, SearchState(key=key)
