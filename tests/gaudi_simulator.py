"""A step-by-step model of vLLM's scheduler and of vllm-gaudi's warm-up and bucket lookup.

It reads only a launch's flags, environment and files, and shares no code with the planner.
The rules are those of vLLM be2de711 and vllm-gaudi 091bbadd and 0a9322b7.
"""

import ast
import math
from collections import deque
from dataclasses import dataclass

from planned import parse_flags

BLOCK_TOKENS = 128


class BucketMissError(AssertionError):
    pass


@dataclass
class SimulatedRequest:
    prompt_tokens: int
    output_tokens: int
    arrival_step: float = 0
    computed_tokens: int = 0
    generated_tokens: int = 0


class GaudiSimulator:
    def __init__(self, launch_config):
        flags = parse_flags(launch_config)
        self.token_budget = int(flags["--max-num-batched-tokens"])
        self.max_num_seqs = int(flags["--max-num-seqs"])
        self.model_length = int(flags["--max-model-len"])
        self.long_prefill_threshold = int(flags.get("--long-prefill-token-threshold", 0))
        self.uses_chunked_prefill = "--no-enable-chunked-prefill" not in flags
        self.max_prompt_batch = int(launch_config.env["VLLM_PROMPT_BS_BUCKET_MAX"])
        lines = launch_config.files["buckets.txt"].splitlines()
        self.listed_buckets = sorted(map(ast.literal_eval, lines))
        self.buckets = [bucket for bucket in self.listed_buckets if self._is_valid_bucket(*bucket)]
        self.warmed_buckets = {
            warmed_bucket
            for bucket in self.buckets
            for warmed_bucket in self._simulate_warmup(*bucket)
        }
        self.real_tokens = self.padded_tokens = 0

    @property
    def padding_fraction(self):
        return 1 - self.real_tokens / self.padded_tokens

    def _is_valid_bucket(self, batch, query, blocks):
        if query == 1:
            return batch <= blocks <= batch * math.ceil(self.model_length / BLOCK_TOKENS)
        return (
            batch * query <= self.token_budget
            and query <= self.model_length
            and blocks <= math.ceil((self.model_length - 1) / BLOCK_TOKENS)
        )

    def _simulate_warmup(self, batch, query, blocks):
        """Return the buckets that the dummy step for this bucket runs in."""
        if query == 1:
            return [self._find_bucket(batch, 1, blocks, is_prompt=False)]
        context = min(blocks, (self.model_length - query) // BLOCK_TOKENS) * BLOCK_TOKENS
        return self._find_prefill_buckets([(query, context)] * batch)

    def _find_bucket(self, batch, query, blocks, is_prompt=True):
        for bucket in self.buckets:
            is_large_enough = bucket[0] >= batch and bucket[1] >= query and bucket[2] >= blocks
            if is_large_enough and (bucket[1] > 1) == is_prompt:
                return bucket
        raise BucketMissError(f"no bucket for {batch, query, blocks}")

    def _find_prefill_buckets(self, chunks):
        """Return the bucket of each forward pass. Only chunks without context are batched."""
        batches = []
        for query, context in chunks:
            last_batch = batches[-1] if batches else []
            if (
                last_batch
                and not context
                and not last_batch[0][1]
                and len(last_batch) < self.max_prompt_batch
            ):
                last_batch.append((query, context))
                self._find_bucket(len(last_batch), max(last_batch)[0], 0)
            else:
                batches.append([(query, context)])
        return [
            self._find_bucket(len(batch), max(batch)[0], math.ceil(batch[0][1] / BLOCK_TOKENS))
            for batch in batches
        ]

    def _require_warmed(self, bucket):
        if bucket not in self.warmed_buckets:
            raise BucketMissError(f"{bucket} was not warmed up")

    def run_prefill(self, chunks):
        """`chunks` are the (query tokens, context tokens) of one step."""
        self.real_tokens += sum(query for query, _ in chunks)
        for bucket in self._find_prefill_buckets(chunks):
            self._require_warmed(bucket)
            self.padded_tokens += bucket[0] * bucket[1]

    def run_decode(self, sequence_lengths):
        blocks = sum(math.ceil(length / BLOCK_TOKENS) for length in sequence_lengths)
        self._require_warmed(self._find_bucket(len(sequence_lengths), 1, blocks, is_prompt=False))

    def run_round(self, requests, concurrency=math.inf, client_delay_steps=0, cached_tokens=0):
        """A request is sent at its `arrival_step`, or later if `concurrency` are in flight."""
        unsent, waiting, running, step = deque(requests), deque(), [], 0
        release_steps = deque()
        while unsent or waiting or running:
            while release_steps and release_steps[0] <= step:
                release_steps.popleft()
            while (
                unsent
                and unsent[0].arrival_step <= step
                and len(waiting) + len(running) + len(release_steps) < concurrency
            ):
                waiting.append(unsent.popleft())
            scheduled = self._schedule_step(waiting, running, cached_tokens)
            self._run_step(scheduled)
            step += 1
            for request, _ in scheduled:
                if request.generated_tokens == request.output_tokens:
                    running[:] = [other for other in running if other is not request]
                    release_steps.append(step + client_delay_steps)

    def _schedule_step(self, waiting, running, cached_tokens):
        threshold = (
            self.long_prefill_threshold if len(waiting) + len(running) > 1 else 0
        ) or math.inf
        budget, scheduled = self.token_budget, []
        for request in running:
            pending = request.prompt_tokens + request.generated_tokens - request.computed_tokens
            if token_count := min(pending, threshold, budget):
                scheduled.append((request, token_count))
                budget -= token_count
        while waiting and budget and len(running) < self.max_num_seqs:
            token_count = min(waiting[0].prompt_tokens - cached_tokens, threshold)
            if token_count > budget and not self.uses_chunked_prefill:
                break
            running.append(waiting.popleft())
            running[-1].computed_tokens = cached_tokens
            scheduled.append((running[-1], min(token_count, budget)))
            budget -= scheduled[-1][1]
        return scheduled

    def _run_step(self, scheduled):
        chunks, decode_lengths = [], []
        for request, token_count in scheduled:
            if request.computed_tokens < request.prompt_tokens:
                chunks.append((token_count, request.computed_tokens))
            else:
                decode_lengths.append(request.computed_tokens + 1)
            request.computed_tokens += token_count
            request.generated_tokens += request.computed_tokens >= request.prompt_tokens
        self.run_prefill(chunks)
        if decode_lengths:
            self.run_decode(decode_lengths)
