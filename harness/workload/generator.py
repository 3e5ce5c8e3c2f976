"""The request rounds of one case: a probe, a warm-up and any number of measured rounds."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, cycle, islice, repeat

from harness.errors import InputError
from harness.models.tokenizer import encode_text
from harness.spec.benchmark import MAX_RESTARTS
from harness.spec.recipe import Recipe
from harness.workload.datasets import (
    DatasetRecord,
    compute_shared_prefix_lengths,
    convert_to_ids,
    convert_to_text,
    read_dataset,
    replace_first_token,
    replace_text_prefix,
)
from harness.workload.lengths import (
    compute_length_distributions,
    describe_reduced_stdevs,
    sample_lengths,
)
from harness.workload.prompts import PromptGenerator
from harness.workload.traces import Trace, read_trace
from harness.workload.vocabulary import (
    build_id_vocabulary,
    build_word_vocabulary,
    find_tokenizer,
    require_tokenizer,
)
from harness.workload.workload import (
    Request,
    RequestRound,
    compute_synthetic_count,
    generate_arrival_times,
)

# Prompt serial numbers, in order: shared prefix, probe, warm-up, then each measured round.
# With a `prompt_seed`, each round is preceded by serial numbers for its own probe and warm-up.
_PREFIX_SERIAL, _PROBE_SERIAL, _WARMUP_SERIAL = 0, 1, 4
_MAX_PROBE_TOKENS = 48
_MAX_PROMPT_SEED = 10**9
_DEFAULT_WARMUP_CONCURRENCY = 8


class WorkloadGenerator:
    """Builds rounds that have identical lengths and arrival times, but different prompts."""

    def __init__(
        self,
        recipe: Recipe,
        *,
        accepts_token_ids: bool,
        default_prompt_seed: int | None = None,
        sample_count: int = 1 + MAX_RESTARTS,
    ) -> None:
        """`sample_count` is the most samples that one server receives."""
        benchmark = recipe.benchmark
        self.prompt_seed = benchmark.prompt_seed
        if self.prompt_seed is None:
            self.prompt_seed = default_prompt_seed
        self._recipe = recipe
        self.distributions = compute_length_distributions(recipe)
        self.seed = _derive_seed(recipe, self.prompt_seed)
        self._trace = read_trace(benchmark.trace, recipe) if benchmark.trace else None
        dataset = read_dataset(benchmark.dataset, recipe) if benchmark.dataset else None
        records = dataset.records if dataset else ()
        self._uses_text = should_send_text(recipe, accepts_token_ids, records)
        build_vocabulary = build_word_vocabulary if self._uses_text else build_id_vocabulary
        self._prompts = PromptGenerator(build_vocabulary(recipe), self.seed)
        self._records = (convert_to_text if self._uses_text else convert_to_ids)(records, recipe)
        self._shared_prefix_lengths = compute_shared_prefix_lengths(records)
        self._request_count = len(self._trace or records) or compute_synthetic_count(recipe)
        # The warm-up never has more requests in flight than a measured round can have.
        concurrency = recipe.concurrency or _DEFAULT_WARMUP_CONCURRENCY
        concurrency = min(concurrency, self._request_count or concurrency)
        self._warmup_concurrency = concurrency
        self._max_round_count = benchmark.repeats * sample_count
        self._warmup_count = concurrency if benchmark.warmup is None else benchmark.warmup
        self.notes = (*(dataset.notes if dataset else ()), *self._iter_notes())

    @property
    def content_key(self) -> object:
        """Equal for two generators that may send the same prompts at the same round index."""
        dataset = self._recipe.benchmark.dataset
        return dataset if dataset and not self.prompt_seed else self.seed

    def build_probe(self, first_round_index: int = 0) -> RequestRound:
        """Build short requests of different lengths, to measure how many tokens the server adds."""
        max_length = min(self.distributions.isl.max_length, _MAX_PROBE_TOKENS)
        lengths = sorted({max(1, max_length * thirds // 3) for thirds in (1, 2, 3)})
        first_serial = _PROBE_SERIAL + self._compute_serial_offset(first_round_index)
        requests = [
            Request(self._prompts.build_prompt([(serial, 0, length)]), length, 1)
            for serial, length in enumerate(lengths, first_serial)
        ]
        return RequestRound(lambda: iter(requests), len(requests), concurrency=1)

    def build_warmup(self, first_round_index: int = 0) -> RequestRound:
        """Build synthetic prompts of the measured lengths, so that no measured prompt is cached."""
        first_serial = _WARMUP_SERIAL + self._compute_serial_offset(first_round_index)

        def generate_requests() -> Iterator[Request]:
            lengths = islice(cycle(self._iter_lengths()), self._warmup_count)
            return self._generate_requests(first_serial, lengths, repeat(None))

        return RequestRound(generate_requests, self._warmup_count, self._warmup_concurrency)

    def build_round(self, round_index: int) -> RequestRound:
        first_serial = _WARMUP_SERIAL + self._warmup_count + round_index * self._compute_stride()
        records = self._build_round_records(round_index)  # Tokenize before timing starts.

        def generate_requests() -> Iterator[Request]:
            if self._trace:
                return self._generate_trace_requests(self._trace, first_serial)
            due_times_s = self._iter_arrival_times()
            if records:
                return map(_build_request, records, due_times_s, self._shared_prefix_lengths)
            return self._generate_requests(first_serial, self._iter_lengths(), due_times_s)

        recipe, request_count = self._recipe, self._request_count
        duration_s = None if request_count else recipe.benchmark.duration_s
        return RequestRound(generate_requests, request_count, recipe.concurrency, duration_s)

    def count_tokens(self, text: str) -> int | None:
        tokenizer = find_tokenizer(self._recipe)
        return None if tokenizer is None else len(encode_text(tokenizer, text))

    def _iter_lengths(self) -> Iterator[tuple[int, int]]:
        if self._records:
            return ((len(record.token_ids), record.output_tokens) for record in self._records)
        if self._trace:
            return ((request.input_tokens, request.output_tokens) for request in self._trace)
        return sample_lengths(self._recipe, self.distributions, self._request_count)

    def _iter_arrival_times(self) -> Iterator[float | None]:
        benchmark = self._recipe.benchmark
        if benchmark.rate and self._request_count:
            return generate_arrival_times(benchmark, benchmark.rate, self._request_count)
        return repeat(None)

    def _compute_serial_offset(self, first_round_index: int) -> int:
        return first_round_index * self._compute_stride() if self.prompt_seed else 0

    def _compute_stride(self) -> int:
        unmeasured_count = _WARMUP_SERIAL + self._warmup_count if self.prompt_seed else 0
        if self._request_count:
            return self._request_count + unmeasured_count
        # Each unbounded round gets an equal fraction of the first tokens. Adding a multiple of the
        # vocabulary size keeps the serial numbers of consecutive rounds disjoint.
        vocab_size = len(self._prompts.vocabulary)
        return vocab_size * 2**32 + vocab_size // self._max_round_count + unmeasured_count

    def _generate_requests(
        self, first_serial: int, lengths: Iterable[tuple[int, int]], times_s: Iterable[float | None]
    ) -> Iterator[Request]:
        shared_tokens = self._recipe.benchmark.shared_prefix
        for serial, (isl, osl), due_s in zip(count(first_serial), lengths, times_s):
            segments = [(_PREFIX_SERIAL, 0, shared_tokens), (serial, shared_tokens, isl)]
            yield Request(self._prompts.build_prompt(segments), isl, osl, due_s, shared_tokens)

    def _generate_trace_requests(self, trace: Trace, first_serial: int) -> Iterator[Request]:
        for index, (due_s, isl, osl) in enumerate(trace):
            segments = trace.prefixes.list_shared_segments(index, isl)
            shared_tokens = segments[-1][2] if segments else 0
            segments.append((index, shared_tokens, isl))
            prompt = self._prompts.build_prompt(
                [(first_serial + owner, start, end) for owner, start, end in segments]
            )
            yield Request(prompt, isl, osl, due_s, shared_tokens)

    def _build_round_records(self, round_index: int) -> Sequence[DatasetRecord]:
        if not self._records or not (round_index or self.prompt_seed):
            return self._records
        records, vocabulary = self._records, self._prompts.vocabulary
        # With a step of 1, rows that differ only in consecutive first ids repeat in the next round.
        step = max(1, (len(vocabulary) - 1) // self._max_round_count) if self.prompt_seed else 1
        shift = 1 + (self.seed + round_index * step) % (len(vocabulary) - 1)
        if not self._uses_text:
            return [replace_first_token(record, vocabulary, shift) for record in records]
        tokenizer = require_tokenizer(self._recipe)
        return [replace_text_prefix(record, vocabulary, shift, tokenizer) for record in records]

    def _iter_notes(self) -> Iterator[str]:
        yield from describe_reduced_stdevs(self._recipe, self.distributions)
        if self._trace:
            yield from self._trace.notes
        if self._records and (self.prompt_seed or self._recipe.benchmark.repeats > 1):
            rounds = "In every round" if self.prompt_seed else "After the first round"
            yield (
                f"{rounds}, the leading tokens of the dataset's prompts are replaced, "
                "so that they miss the engine's prefix cache."
            )


def generate_prompt_seed() -> int:
    """An external server's prefix cache outlives a run, so each run needs new prompts."""
    return 1 + secrets.randbelow(_MAX_PROMPT_SEED)


def _build_request(record: DatasetRecord, due_s: float | None, shared_tokens: int) -> Request:
    prompt = record.text or record.token_ids.tolist()
    return Request(prompt, len(record.token_ids), record.output_tokens, due_s, shared_tokens)


def should_send_text(
    recipe: Recipe, accepts_token_ids: bool, records: Sequence[DatasetRecord] = ()
) -> bool:
    benchmark = recipe.benchmark
    is_chat = benchmark.endpoint == "chat"
    if benchmark.prompts == "ids" and (is_chat or not accepts_token_ids):
        raise InputError(
            f"benchmark.prompts: ids cannot be sent, since {'chat' if is_chat else 'this engine'} "
            "accepts only text. Use auto or text.",
            "benchmark.prompts",
        )
    if benchmark.prompts != "auto":
        return benchmark.prompts == "text"
    is_text_dataset = bool(records) and all(record.text for record in records)
    return is_chat or not accepts_token_ids or is_text_dataset


def _derive_seed(recipe: Recipe, prompt_seed: int | None) -> int:
    """Return a seed that differs between sweep points, but not between engines or machines."""
    scenario = recipe.scenario
    local_fields = {"dataset", "trace", "tokenizer", "api_key_env", "timeouts"}
    excluded = {*local_fields, "server_name", "prompt_seed", "headers", "extra_body"}
    settings = recipe.benchmark.model_dump_json(exclude=excluded, exclude_defaults=True)
    file = recipe.benchmark.dataset or recipe.benchmark.trace
    file_name = file and file.name
    key = settings, file_name, scenario.target_isl, scenario.target_osl, recipe.concurrency
    text = repr((key, prompt_seed) if prompt_seed else key)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
