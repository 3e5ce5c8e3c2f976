"""Continuous batching: selection of the sequences and tokens that the next step computes."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.embedded.config import EngineConfig
from harness.planning.bucket_optimizer import round_up
from harness.planning.plan import find_smallest_bucket

PAGE_SIZE = 64
"""KV cache slots per page. A slot holds one token; a sequence owns a contiguous range of pages."""
SCRATCH_SLOT = 0
"""The slot that padding writes to. No request owns its page."""


def round_up_to_page(token_count: int) -> int:
    return round_up(token_count, PAGE_SIZE)


class TopLogprobs(NamedTuple):
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]
    """The most probable tokens and their log-probabilities, in descending order."""


@dataclass(eq=False)
class SequenceState:
    tokens: list[int]
    """The prompt, then the output so far."""
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    top_logprob_count: int | None = None
    """None unless the request asks for log-probabilities."""
    logprobs: list[TopLogprobs] = field(default_factory=list)
    prompt_length: int = field(init=False)
    computed_tokens: int = 0
    """The number of `tokens` that are in the KV cache."""
    start_slot: int = SCRATCH_SLOT
    finish_reason: str | None = None
    is_aborted: bool = False
    """Set by any thread when the output is no longer needed."""
    arrival_s: float = field(default_factory=time.perf_counter)
    scheduled_s: float = 0
    """The start of its first step."""
    first_token_s: float = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def remaining_prompt_tokens(self) -> int:
        return max(0, self.prompt_length - self.computed_tokens)

    @property
    def is_active(self) -> bool:
        return not (self.finish_reason or self.is_aborted)

    def append_token(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.prompt_length + self.max_tokens:
            self.finish_reason = "length"


class SequenceChunk(NamedTuple):
    """The tokens [begin, end) of a sequence."""

    sequence: SequenceState
    begin: int
    end: int

    @property
    def width(self) -> int:
        return self.end - self.begin


def _build_next_chunk(sequence: SequenceState, count: int) -> SequenceChunk:
    return SequenceChunk(sequence, sequence.computed_tokens, sequence.computed_tokens + count)


class Scheduler:
    """FIFO. Admission reserves slots for all tokens of a sequence, so there is no preemption."""

    def __init__(self, config: EngineConfig, cache_tokens: int) -> None:
        self.config = config
        self.cache_tokens = cache_tokens
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._reserved_slot_count = 0

    @property
    def cache_usage(self) -> float:
        """The fraction of the KV cache that the running sequences have reserved."""
        return self._reserved_slot_count / self.cache_tokens

    def schedule_step(self) -> list[SequenceChunk]:
        """Return the next step's chunks; an empty list only if no sequence is active."""
        active = [sequence for sequence in self.running if sequence.is_active]
        if len(active) < len(self.running):
            self._reserved_slot_count = sum(map(self._count_reserved_slots, active))
        self.running = active
        self._admit_sequences()
        prefills = [sequence for sequence in self.running if sequence.remaining_prompt_tokens]
        decodes = [_build_next_chunk(s, 1) for s in self.running if not s.remaining_prompt_tokens]
        if self.config.prompt_buckets:
            return self._fill_bucket(prefills) or decodes
        return decodes + self._fill_token_budget(
            prefills, self.config.max_num_tokens - len(decodes)
        )

    def _admit_sequences(self) -> None:
        limit = min(self.config.max_batch_size, self.config.max_num_tokens)
        while self.waiting and len(self.running) < limit:
            sequence = self.waiting[0]
            if sequence.is_active:
                slot_count = self._count_reserved_slots(sequence)
                if (start := self._find_free_range(slot_count)) is None:
                    return
                self._reserved_slot_count += slot_count
                sequence.start_slot = start
                self.running.append(sequence)
            self.waiting.popleft()

    def _count_reserved_slots(self, sequence: SequenceState) -> int:
        # Ranges of one size cannot fragment the cache, so use them whenever it is large enough.
        max_slot_count = round_up_to_page(self.config.max_seq_len)
        if self.cache_tokens >= self.config.max_batch_size * max_slot_count:
            return max_slot_count
        return round_up_to_page(sequence.prompt_length + sequence.max_tokens)

    def _find_free_range(self, size: int) -> int | None:
        start = PAGE_SIZE
        for sequence in sorted(self.running, key=lambda sequence: sequence.start_slot):
            if start + size <= sequence.start_slot:
                break
            start = sequence.start_slot + self._count_reserved_slots(sequence)
        return start if start + size <= PAGE_SIZE + self.cache_tokens else None

    def _fill_token_budget(self, prefills: list[SequenceState], budget: int) -> list[SequenceChunk]:
        chunks = []
        for sequence in prefills:
            count = min(sequence.remaining_prompt_tokens, budget)
            if count < (1 if self.config.chunked_prefill else sequence.remaining_prompt_tokens):
                break
            chunks.append(_build_next_chunk(sequence, count))
            budget -= count
        return chunks

    def _fill_bucket(self, prefills: list[SequenceState]) -> list[SequenceChunk]:
        buckets = self.config.prompt_buckets
        max_width = max(bucket.seq_len for bucket in buckets)
        limit = max_width if self.config.chunked_prefill else self.config.max_num_tokens
        chunks: list[SequenceChunk] = []
        width = 0
        for sequence in prefills:
            count = min(sequence.remaining_prompt_tokens, limit)
            width = max(width, count)
            if chunks and not find_smallest_bucket(buckets, len(chunks) + 1, width):
                break
            chunks.append(_build_next_chunk(sequence, count))
        return chunks
