"""Random prompts with exact lengths and exact shared prefix lengths."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.workload.vocabulary import Vocabulary
from harness.workload.workload import Prompt

PromptSegment = tuple[int, int, int]
"""The serial number that seeds a prompt segment, and its start and end token positions."""


class PromptGenerator:
    """Builds prompts from segments of random tokens, each seeded by a serial number.

    Engines cache prefixes per block or per token, so each serial number has a distinct first token.
    First tokens repeat only after `len(vocabulary)` serial numbers.
    """

    def __init__(self, vocabulary: Vocabulary, seed: int) -> None:
        self.vocabulary = vocabulary
        self._seed = seed
        self._first_token_indices = np.random.default_rng(seed).permutation(len(vocabulary))

    def build_prompt(self, segments: Sequence[PromptSegment]) -> Prompt:
        indices = [
            self._sample_indices(serial, start, end)
            for serial, start, end in segments
            if end > start
        ]
        return self.vocabulary.build_prompt(np.concatenate(indices))

    def _sample_indices(self, serial: int, start: int, end: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self._seed, start, serial])
        indices = rng.integers(len(self.vocabulary), size=end - start)
        indices[0] = self._first_token_indices[serial % len(self._first_token_indices)]
        return indices
