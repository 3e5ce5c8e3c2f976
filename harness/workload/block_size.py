"""The number of tokens that each hash id of a trace stands for."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.workload.trace_formats import TraceFormat

_CANDIDATE_SIZES = tuple(1 << exponent for exponent in range(13))
_MIN_DISTINCT_ID_COUNTS = 3
"""With fewer, ids of larger blocks cannot be told from ids of only the leading blocks."""


def find_block_size(
    trace_format: TraceFormat,
    input_tokens: NDArray[np.int32],
    id_counts: NDArray[np.int64],
    declared_sizes: NDArray[np.int32],
    get_source_location: Callable[[int], str],
) -> int | None:
    """Return the declared size, the format's, or the only one that fits. None without hash ids.

    The arrays have one item per row with hash ids. A declared size of 0 means none.
    """
    default_size = trace_format.block_tokens or 0
    if not (len(id_counts) and default_size):
        return None

    def count_blocks(size: int) -> NDArray[np.int32]:
        return -(-input_tokens // size)

    def match_rows(size: int) -> NDArray[np.bool_]:
        # The id of a partial last block is optional, up to the format's block size.
        min_counts = input_tokens // size if size <= default_size else count_blocks(size)
        return (min_counts <= id_counts) & (id_counts <= count_blocks(size))

    size = int(declared_sizes.max()) or default_size
    if len(indices := np.flatnonzero((declared_sizes != 0) & (declared_sizes != size))):
        raise InputError(
            f"{get_source_location(indices[0])}: block_size: {declared_sizes[indices[0]]} differs "
            f"from the {size} of another row. Use one block size per file."
        )
    # A row may have ids for only its leading blocks.
    is_invalid = id_counts > count_blocks(size)
    if not (declared_sizes.any() or match_rows(size).all()):
        sizes = [candidate for candidate in _CANDIDATE_SIZES if match_rows(candidate).all()]
        has_evidence = is_invalid.any() or len(set(id_counts.tolist())) >= _MIN_DISTINCT_ID_COUNTS
        if len(sizes) == 1 and has_evidence and trace_format.has_variants:
            return sizes[0]
        if sizes:
            is_invalid = ~match_rows(size)
    if len(indices := np.flatnonzero(is_invalid)):
        index = indices[0]
        raise InputError(
            f"{get_source_location(index)}: hash_ids: {id_counts[index]} ids for "
            f"{input_tokens[index]} tokens. Expected {count_blocks(size)[index]}, one per {size} "
            'tokens. Correct the row, or add the tokens per id to each row: "block_size": N.'
        )
    return size
