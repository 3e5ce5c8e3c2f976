"""The prefixes that a trace's requests share, according to their hash ids."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from harness.workload.prompts import PromptSegment

_MAX_SEGMENT_TOKENS = 512
"""Segments seed the prompts, so stored histories of Mooncake traces depend on this value."""
_ROOT = -1


class PrefixTree:
    """A radix tree with at most one edge per request. A block is shared only if all before it are.

    The first request that contains a block owns it. Each request follows the edges of earlier
    owners, and then branches off with the blocks that it owns.
    """

    def __init__(self, hash_ids: Iterable[tuple[int, Sequence[int]]], block_tokens: int) -> None:
        """`hash_ids` has the index and the non-empty ids of each request, in order."""
        self._branch_points: dict[int, tuple[int, int]] = {}
        """By request: the last owner that it follows, and the token position where it leaves."""
        self._exit_positions: dict[int, set[int]] = defaultdict(set)
        """By owner: the token positions where other requests leave its edge."""
        edges: dict[tuple[int, int, int], tuple[int, Sequence[int]]] = {}
        for index, ids in hash_ids:
            owner, depth = _ROOT, 0
            while depth < len(ids):
                child, child_ids = edges.setdefault((owner, depth, ids[depth]), (index, ids))
                if child == index:
                    break
                owner, depth = child, _find_first_difference(ids, child_ids, depth)
            if owner != _ROOT:
                self._branch_points[index] = owner, depth * block_tokens
                self._exit_positions[owner].add(depth * block_tokens)

    def list_shared_segments(self, index: int, input_tokens: int) -> list[PromptSegment]:
        """Return the owner, start and end of each segment of a request's shared prefix.

        A segment starts wherever two requests diverge, so that their next tokens differ.
        """
        segments: list[PromptSegment] = []
        owner, end = index, max(self._exit_positions.get(index, ()), default=0)
        while owner != _ROOT:
            parent, start = self._branch_points.get(owner, (_ROOT, 0))
            end = min(end, input_tokens)
            aligned_start = start - start % _MAX_SEGMENT_TOKENS
            cuts = {
                *range(aligned_start, end, _MAX_SEGMENT_TOKENS),
                *self._exit_positions.get(owner, ()),
            }
            if start < end:
                positions = [start, *sorted(cut for cut in cuts if start < cut < end), end]
                segments[:0] = [(owner, *bounds) for bounds in pairwise(positions)]
            owner, end = parent, start
        return segments


def _find_first_difference(ids: Sequence[int], other_ids: Sequence[int], start: int) -> int:
    end = min(len(ids), len(other_ids))
    differences = np.flatnonzero(np.asarray(ids)[start:end] != np.asarray(other_ids)[start:end])
    return start + int(differences[0]) if len(differences) else end
