"""Per-request and per-chunk records of one round. Times are seconds from the round's start."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.files import replace_atomically

if TYPE_CHECKING:
    import pandas as pd

FloatArray = NDArray[np.floating[Any]]
DelayEstimator = Callable[[NDArray[np.int64]], FloatArray]
HEARTBEAT_INTERVAL_S = 0.005
"""The interval of the heartbeat that measures event loop lag."""
IN_FLIGHT_COLUMNS = ("sent_s", "ended_s")
GENERATION_COLUMNS = ("first_token_s", "last_token_s")
"""The start and end columns of a request phase."""
_MAX_FALLBACK_FRACTION = 0.01
_GAP_BATCH_SIZE = 2**16
_NO_TOKEN_COUNT_MESSAGE = (
    "Tokens cannot be counted: the server reports no usage and the model has no tokenizer. "
    "Pass --tokenizer."
)


class RequestRecord(NamedTuple):
    """One request. Unknown values are NaN. The field names are the stored Parquet columns."""

    request: float
    asked_input_tokens: float
    asked_output_tokens: float
    shared_tokens: float
    due_s: float
    ready_s: float
    """When the request was due and had a free slot. Any later delay is caused by the client."""
    sent_s: float
    ended_s: float
    resent: float
    ok: float = False
    first_token_s: float = math.nan
    first_answer_s: float = math.nan
    last_token_s: float = math.nan
    chunks: float = 0
    input_tokens: float = math.nan
    output_tokens: float = math.nan
    cached_tokens: float = math.nan
    hit_length: float = False
    """Whether the server reported stopping at `max_tokens`."""
    input_estimated: float = False
    output_estimated: float = False


_BOOLEAN_COLUMNS = ("resent", "ok", "hit_length", "input_estimated", "output_estimated")
_TOKEN_COLUMNS = [name for name in RequestRecord._fields if name.endswith("_tokens")]
_INTEGER_COLUMNS = (*_TOKEN_COLUMNS, "request", "chunks")
_ROW_DTYPE = np.dtype([(name, np.float64) for name in RequestRecord._fields])


@dataclass(frozen=True)
class Records:
    rows: NDArray[np.void]
    """One `RequestRecord` per request, in completion order."""
    errors: Mapping[int, str]
    """Error messages by request index."""
    chunk_times_s: FloatArray
    """The arrival time of each token chunk: `chunks` values per row."""
    heartbeat_times_s: FloatArray
    cpu_s: float
    abort_reason: str | None = None
    has_kernel_timestamps: bool = False
    """Whether arrival times are kernel timestamps rather than the times of the client's reads."""
    start_s: float = 0
    """The round's start on the monotonic clock."""

    @property
    def successful_rows(self) -> NDArray[np.void]:
        return self.rows[np.flatnonzero(self.rows["ok"])]

    @property
    def duration_s(self) -> float:
        return float(self.rows["ended_s"].max(initial=0))

    @property
    def loop_lag_s(self) -> FloatArray:
        """The delay of each heartbeat."""
        lag_s: FloatArray = np.maximum(np.diff(self.heartbeat_times_s) - HEARTBEAT_INTERVAL_S, 0)
        return lag_s

    def count_requests_at(
        self, times_s: FloatArray, start_column: str, end_column: str
    ) -> NDArray[np.intp]:
        """Return the number of requests between `start_column` and `end_column` at each time."""
        started_count, ended_count = (
            np.searchsorted(np.sort(self.rows[column]), times_s, side="right")
            for column in (start_column, end_column)
        )
        return started_count - ended_count

    def count_peak_requests(self, start_column: str, end_column: str) -> int:
        start_times_s = np.sort(self.rows[start_column])
        return int(self.count_requests_at(start_times_s, start_column, end_column).max(initial=0))

    def compute_stalls_s(self) -> FloatArray:
        """Return the loop lag around a time, by its insertion index in `heartbeat_times_s`."""
        lag_s = np.concatenate([[0, 0], self.loop_lag_s, [0]])
        stalls_s: FloatArray = np.maximum(lag_s[:-1], lag_s[1:])
        return stalls_s

    def build_delay_estimator(self) -> DelayEstimator:
        """Return a function from chunk indices to the estimated delay of their times.

        A chunk that arrives in a loop stall is timed near the late heartbeat that ends it, after
        half the stall on average. With kernel timestamps, only a chunk that got the next chunk's
        timestamp is delayed, and it arrived early in the stall.
        """
        delays_s = self.compute_stalls_s() / (1 if self.has_kernel_timestamps else 2)

        def estimate_delay_s(indices: NDArray[np.int64]) -> FloatArray:
            times_s = self.chunk_times_s[indices]
            is_merged = self.chunk_times_s.take(indices + 1, mode="clip") == times_s
            is_merged &= indices + 1 < len(self.chunk_times_s)
            delay_s = delays_s[np.searchsorted(self.heartbeat_times_s, times_s)]
            return np.where(is_merged | (not self.has_kernel_timestamps), delay_s, 0)

        return estimate_delay_s

    def compute_chunk_gaps_ms(self, estimate_delay_s: DelayEstimator | None = None) -> FloatArray:
        """Return the gaps between each request's chunks, minus the later chunk's delay."""
        chunk_counts = self.rows["chunks"][self.rows["chunks"] > 0].astype(np.int64)
        gaps_ms = np.empty(len(self.chunk_times_s), np.float32)
        for start in range(1, len(gaps_ms), _GAP_BATCH_SIZE):  # Batches limit peak memory.
            times_s = self.chunk_times_s[start - 1 : start + _GAP_BATCH_SIZE]
            gaps_s = np.diff(times_s)
            if estimate_delay_s:
                gaps_s -= estimate_delay_s(start + np.arange(len(gaps_s)))
            gaps_ms[start : start + _GAP_BATCH_SIZE] = 1e3 * np.maximum(gaps_s, 0)
        return np.delete(gaps_ms, np.cumsum(chunk_counts) - chunk_counts)

    def to_dataframe(self) -> "pd.DataFrame":
        import pandas as pd

        rows = np.sort(self.rows, order="request")
        columns: dict[str, Any] = {name: rows[name] for name in RequestRecord._fields}
        columns |= {name: pd.array(rows[name], "Int64") for name in _INTEGER_COLUMNS}
        columns |= {name: rows[name] == 1 for name in _BOOLEAN_COLUMNS}
        errors = pd.array([self.errors.get(int(index)) for index in rows["request"]], "string")
        return pd.DataFrame(columns | compute_latencies_ms(rows) | {"error": errors})


def compute_latencies_ms(rows: NDArray[np.void]) -> dict[str, FloatArray]:
    """Return each request's latencies, with NaN for undefined values."""
    first_s, last_s = rows["first_token_s"], rows["last_token_s"]
    sent_s, due_s = rows["sent_s"], rows["due_s"]
    steps = np.where((rows["chunks"] > 1) & (rows["output_tokens"] > 1), rows["output_tokens"], 0)
    latencies_s = {
        "ttft_ms": first_s - sent_s,
        "first_answer_ms": rows["first_answer_s"] - sent_s,
        "tpot_ms": (last_s - first_s) / np.where(steps, steps - 1, np.nan),
        "e2e_ms": last_s - sent_s,
        "wait_ms": sent_s - due_s,
        "scheduled_ttft_ms": first_s - due_s,
        "scheduled_e2e_ms": last_s - due_s,
        "send_delay_ms": sent_s - rows["ready_s"],
    }
    return {name: 1e3 * values for name, values in latencies_s.items()}


class RoundRecorder:
    """Accumulates a round in flat arrays: 8 bytes per chunk, and no objects for the GC to track."""

    def __init__(self) -> None:
        self.request_count = 0
        self.consecutive_failures = 0
        self.fallback_timestamp_count = math.inf
        self.heartbeat_times_s = array("d")
        self._rows = array("d")
        self._chunk_times_s = array("d")
        self.errors: dict[int, str] = {}
        self._uncounted_texts: dict[int, bytes] = {}

    def record_success(
        self, row: RequestRecord, chunk_times_s: "array[float]", text: bytearray
    ) -> None:
        if row.output_estimated:
            self._uncounted_texts[self.request_count] = bytes(text)
        self._rows.extend(row)
        self._chunk_times_s += chunk_times_s
        self.consecutive_failures = 0
        self.request_count += 1

    def record_failure(self, row: RequestRecord, error: str) -> None:
        self.errors[int(row.request)] = error
        self.consecutive_failures += 1
        self._rows.extend(row)
        self.request_count += 1

    def build_records(
        self,
        start_s: float,
        cpu_s: float,
        abort_reason: str | None,
        count_tokens: Callable[[str], int | None] | None,
    ) -> Records:
        rows = np.frombuffer(self._rows, _ROW_DTYPE)
        chunks_s = np.frombuffer(self._chunk_times_s)
        heartbeats_s = np.frombuffer(self.heartbeat_times_s)
        time_columns = [rows[name] for name in RequestRecord._fields if name.endswith("_s")]
        for times_s in (chunks_s, heartbeats_s, *time_columns):
            times_s -= start_s
        for index, text in self._uncounted_texts.items():
            token_count = count_tokens(text.decode()) if count_tokens else None
            if token_count is None:
                abort_reason = abort_reason or _NO_TOKEN_COUNT_MESSAGE
            else:
                rows["output_tokens"][index] = token_count
        has_timestamps = self.fallback_timestamp_count < _MAX_FALLBACK_FRACTION * len(chunks_s)
        return Records(
            rows, self.errors, chunks_s, heartbeats_s, cpu_s, abort_reason, has_timestamps, start_s
        )


def write_records(rounds: Sequence[Records], path: Path) -> None:
    import pandas as pd

    frames = [records.to_dataframe().assign(round=index) for index, records in enumerate(rounds)]
    with replace_atomically(path) as temp_path:
        pd.concat(frames, ignore_index=True).to_parquet(temp_path, index=False)
