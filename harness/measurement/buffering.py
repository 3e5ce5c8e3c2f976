"""Detect a proxy that buffers streamed responses, whole or in blocks.

An engine sends its first token without waiting for later ones, also with speculative decoding or
a stream interval. A buffer delays that token until many more have been generated. The one-token
probe shows the TTFT without that delay, because the end of a response flushes the buffer.
"""

from collections.abc import Sequence

import numpy as np

from harness.load.records import FloatArray, Records

_MIN_BURST_CHUNKS = 8
"""A 4 KiB buffer holds more events than this."""
_MAX_BURST_S = 0.002
_MIN_MERGED_TOKENS = 32
"""A single chunk with this many tokens is a whole response that a gateway has collected."""
_MIN_DELAY_S = 0.01


def describe_buffering(rounds: Sequence[Records], probe: Records) -> list[str]:
    """Return a validation error if most responses were buffered."""
    ttft_s, burst_ttft_s = np.concatenate([*map(_compute_ttfts_s, rounds)], axis=1)
    probe_rows = probe.successful_rows
    probe_ttft_s = (probe_rows["first_token_s"] - probe_rows["sent_s"]).min()
    threshold_s = probe_ttft_s + _MIN_DELAY_S
    buffered_count = int((burst_ttft_s > threshold_s).sum())
    # A queue in front of a very fast engine delays most requests, but a buffer delays all.
    if 2 * buffered_count <= len(ttft_s) or ttft_s.min() <= threshold_s:
        return []
    return [
        f"The stream was buffered: in {buffered_count} of {len(ttft_s)} responses the first token "
        f"arrived together with many later ones, after {1e3 * np.median(ttft_s):.0f} ms, while a "
        f"one-token response took {1e3 * probe_ttft_s:.0f} ms. TTFT and TPOT are not the engine's. "
        "Disable response buffering and compression in the proxy (nginx: proxy_buffering off), "
        "or measure the engine directly."
    ]


def _compute_ttfts_s(records: Records) -> FloatArray:
    """Return two rows, with a column for each response that is long enough to show buffering.

    The first is the TTFT. The second is the TTFT without the client's own stalls, which also
    coalesce chunks, or 0 if the response does not start with a burst.
    """
    rows = records.successful_rows
    counts = rows["chunks"].astype(np.int64)
    is_merged = (counts == 1) & (rows["output_tokens"] >= _MIN_MERGED_TOKENS)
    is_long = is_merged | (counts >= _MIN_BURST_CHUNKS)
    first_indices = (np.cumsum(counts) - counts)[is_long]
    last_indices = first_indices + np.minimum(counts[is_long], _MIN_BURST_CHUNKS) - 1
    times_s = records.chunk_times_s
    is_burst = times_s[last_indices] - times_s[first_indices] < _MAX_BURST_S
    ttft_s = (rows["first_token_s"] - rows["sent_s"])[is_long]
    stall_s = records.compute_stalls_s()[
        np.searchsorted(records.heartbeat_times_s, times_s[first_indices])
    ]
    return np.stack([ttft_s, np.where(is_burst, ttft_s - stall_s, 0)])
