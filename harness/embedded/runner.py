"""Execution of a step on its planned shape, as a CUDA graph if one was captured."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.embedded import batch
from harness.embedded.batch import BatchBlock, BatchShape, pack_inputs
from harness.embedded.config import EngineConfig
from harness.embedded.logprobs import record_logprobs
from harness.embedded.model import DecoderModel
from harness.embedded.scheduler import SequenceChunk
from harness.planning.plan import find_smallest_bucket


class StepOutput(NamedTuple):
    logits: Tensor
    tokens: Tensor
    """The greedy token of each row."""


class CapturedGraph(NamedTuple):
    """The graph includes the copy to the device. Every torch call releases the GIL to the HTTP
    thread, so that thread overlaps with the GPU only if the replay is a step's first torch call."""

    graph: torch.cuda.CUDAGraph
    pinned_inputs: NDArray[np.int64]
    output: StepOutput

    def run_step(self, packed: NDArray[np.int64]) -> StepOutput:
        self.pinned_inputs[:] = packed
        self.graph.replay()
        return self.output


class ModelRunner:
    def __init__(self, config: EngineConfig, model: DecoderModel, cache: Tensor) -> None:
        self.config, self.model, self.cache = config, model, cache
        self.uses_cuda_graphs = bool(config.graph_sizes) and config.device == "cuda"
        self.graphs: dict[BatchShape, CapturedGraph] = {}
        self.annotate_step: Callable[[list[SequenceChunk]], AbstractContextManager[object]]
        self.annotate_step = nullcontext
        self.counters = Counter(tokens_computed=0, tokens_padding=0, shape_misses=0, preemptions=0)
        if config.graph_sizes or config.decode_buckets:
            self.counters.update(decode_steps=0, decode_steps_planned=0)
        start_s = time.perf_counter()
        self._run_warmup()
        self.warmup_s = time.perf_counter() - start_s

    @torch.inference_mode()
    def run_batch(self, chunks: list[SequenceChunk]) -> list[int]:
        """Return the next token of each chunk."""
        with self.annotate_step(chunks):
            return self._compute_next_tokens(chunks)

    def _compute_next_tokens(self, chunks: list[SequenceChunk]) -> list[int]:
        is_decode = not any(chunk.sequence.remaining_prompt_tokens for chunk in chunks)
        block = (self._select_decode_block if is_decode else self._select_prefill_block)(chunks)
        shape = (block,) if block else batch.compute_unpadded_shape(chunks)
        packed = pack_inputs(chunks, shape)
        if block and is_decode and self.uses_cuda_graphs:
            output = self.graphs[shape].run_step(packed)
        else:
            output = self._run_model(torch.from_numpy(packed), shape)

        counters, token_count = self.counters, batch.count_batch_tokens(shape)
        counters["tokens_computed"] += token_count
        counters["tokens_padding"] += token_count - sum(chunk.width for chunk in chunks)
        counters["shape_misses"] += bool(self.config.prompt_buckets and not block)
        if is_decode and "decode_steps" in counters:
            counters["decode_steps"] += 1
            counters["decode_steps_planned"] += bool(block)
        tokens = output.tokens.tolist()[: len(chunks)]
        record_logprobs(chunks, output.logits, tokens)
        return tokens

    def _run_model(self, packed: Tensor, shape: BatchShape, depth: int | None = None) -> StepOutput:
        """Run the first `depth` layers (default: all)."""
        packed = packed.to(self.model.device, non_blocking=True)
        logits = self.model(packed, shape, self.cache[:depth])
        return StepOutput(logits, logits.max(-1).indices)  # Faster than argmax.

    def _select_prefill_block(self, chunks: list[SequenceChunk]) -> BatchBlock | None:
        width = max(chunk.width for chunk in chunks)
        bucket = find_smallest_bucket(self.config.prompt_buckets, len(chunks), width)
        context = max(chunk.end for chunk in chunks)
        return BatchBlock(*bucket, max(bucket.seq_len, context)) if bucket else None

    def _select_decode_block(self, chunks: list[SequenceChunk]) -> BatchBlock | None:
        config, row_count = self.config, len(chunks)
        context = max(chunk.end for chunk in chunks)
        if config.decode_buckets:
            bucket = find_smallest_bucket(config.decode_buckets, row_count, context)
            return BatchBlock(bucket.batch_size, 1, bucket.seq_len) if bucket else None
        size = min((size for size in config.graph_sizes if size >= row_count), default=None)
        if size is None or (size > row_count and not config.graph_padding):
            return None
        # One graph must serve all context lengths. FlashAttention still stops at each row's length.
        return BatchBlock(size, 1, config.max_seq_len if self.uses_cuda_graphs else context)

    @torch.inference_mode()
    def _run_warmup(self) -> None:
        config = self.config
        context = config.max_seq_len if self.uses_cuda_graphs else 1
        decode_blocks = [BatchBlock(size, 1, seq_len) for size, seq_len in config.decode_buckets]
        decode_blocks = decode_blocks or [BatchBlock(n, 1, context) for n in config.graph_sizes]
        prefill_blocks = [BatchBlock(n, seq_len, seq_len) for n, seq_len in config.prompt_buckets]
        prefill_blocks = prefill_blocks or [BatchBlock(1, 2, 2)]
        # Kernels are selected and compiled per shape, so running one layer warms up all layers.
        for block in prefill_blocks + (decode_blocks or [BatchBlock(1, 1, 1)]):
            packed = torch.from_numpy(pack_inputs([], (block,)))
            self._run_model(packed, (block,), depth=1).tokens.tolist()
        if self.uses_cuda_graphs:
            # Capture the largest first, so that the smaller graphs reuse its memory pool.
            pool = torch.cuda.graph_pool_handle()
            for block in sorted(decode_blocks, reverse=True):
                graph, shape = torch.cuda.CUDAGraph(), (block,)
                pinned = torch.from_numpy(pack_inputs([], shape)).pin_memory()
                with torch.cuda.graph(graph, pool):
                    output = self._run_model(pinned, shape)
                self.graphs[shape] = CapturedGraph(graph, pinned.numpy(), output)
                graph.replay()  # The first replay uploads the graph.
                output.tokens.tolist()
