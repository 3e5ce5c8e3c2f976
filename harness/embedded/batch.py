"""The shape of a step, and its inputs as one flat tensor.

A step's tokens are stored as consecutive row-major blocks. Each row of a block is a request that
computes `width` tokens. A short row is padded on the left, where causal attention ignores the
padding, and a block with too few requests ends with padding rows.
"""

from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harness.embedded.scheduler import SCRATCH_SLOT, SequenceChunk


class BatchBlock(NamedTuple):
    row_count: int
    width: int
    context_length: int
    """The maximum number of tokens that a row attends to."""
    is_full_prefill: bool = False
    """Every row is a prompt from its first token, without padding."""


BatchShape = tuple[BatchBlock, ...]


class StepInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """The KV cache slot of each token."""
    start_slots: Tensor
    """The first KV cache slot of each row."""
    context_lengths: Tensor
    """The context length of each row, including this step."""
    last_token_indices: Tensor


def count_batch_tokens(shape: BatchShape) -> int:
    return sum(block.row_count * block.width for block in shape)


def compute_unpadded_shape(chunks: list[SequenceChunk]) -> BatchShape:
    """Put consecutive chunks of equal width in one block, so that no padding is needed."""
    blocks = []
    for width, group in groupby(chunks, key=lambda chunk: chunk.width):
        ends = [chunk.end for chunk in group]
        is_full_prefill = 1 < width == max(ends)
        blocks.append(BatchBlock(len(ends), width, max(ends), is_full_prefill))
    return tuple(blocks)


def pack_inputs(chunks: list[SequenceChunk], shape: BatchShape) -> NDArray[np.int64]:
    """Concatenate the fields of `StepInputs`, so that one copy transfers them to the device."""
    fields: list[list[int]] = [[] for _ in StepInputs._fields]
    tokens, positions, slots, start_slots, context_lengths, last_token_indices = fields
    chunk_iterator = iter(chunks)
    for block in shape:
        rows = list(islice(chunk_iterator, block.row_count))
        for chunk in [*rows, *[None] * (block.row_count - len(rows))]:
            padding = block.width - (chunk.width if chunk else 0)
            tokens += [0] * padding
            positions += [0] * padding
            slots += [SCRATCH_SLOT] * padding
            if chunk:
                sequence = chunk.sequence
                tokens += sequence.tokens[chunk.begin : chunk.end]
                positions += range(chunk.begin, chunk.end)
                slots += range(sequence.start_slot + chunk.begin, sequence.start_slot + chunk.end)
            start_slots.append(chunk.sequence.start_slot if chunk else SCRATCH_SLOT)
            context_lengths.append(chunk.end if chunk else 1)
            last_token_indices.append(len(tokens) - 1)
    return np.concatenate(fields, dtype=np.int64)


def unpack_inputs(packed: Tensor, shape: BatchShape) -> StepInputs:
    row_count = sum(block.row_count for block in shape)
    return StepInputs(*packed.split([count_batch_tokens(shape)] * 3 + [row_count] * 3))
