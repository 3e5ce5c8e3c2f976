"""User datasets: reading, writing and per-round variants."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from harness.errors import InputError
from harness.files import MIB, replace_atomically
from harness.models.hub import fetch_data_file
from harness.models.references import get_tokenizer_reference
from harness.models.tokenizer import encode_text, exceeds_token_count
from harness.spec.data_files import DataFile
from harness.spec.recipe import Recipe
from harness.workload.context_limit import ContextLimit
from harness.workload.dataset_formats import FORMAT_HINT, parse_row
from harness.workload.rows import check_line_count, get_file_version, read_json_rows
from harness.workload.vocabulary import Vocabulary, get_vocab_size, require_tokenizer
from harness.workload.workload import Request, compute_configured_count

# A tokenizer needs up to 300 bytes per token, and aborts the process if it runs out of memory.
MAX_TEXT_MIB = 8
MAX_TEXT_TOKENS = 2**21
_BATCH_BYTES = MIB
_BATCH_ROWS = 64
_DEFAULT_SENT_VALUES = {
    "temperature": 0,
    "top_p": 1,
    "n": 1,
    "best_of": 1,
    "stream": True,
    "ignore_eos": True,
    "role": "user",
}
_PREFIX_CHARACTERS = 256
_MAX_REPLACED_TOKENS = 8


class DatasetRecord(NamedTuple):
    source_location: str
    token_ids: NDArray[np.int32]
    text: str | None
    """None if the row has token ids."""
    output_tokens: int


@dataclass(frozen=True)
class Dataset:
    records: Sequence[DatasetRecord]
    notes: tuple[str, ...]
    uses_target_osl: bool


@dataclass(frozen=True)
class _CacheKey:
    """The inputs that determine a `Dataset`, so that a sweep tokenizes its file only once."""

    path: Path
    file_version: object
    request_count: int | None
    tokenizer_reference: str
    strips_whitespace: bool
    default_osl: int | None
    sent_values: Mapping[str, Any] = field(hash=False)
    recipe: Recipe = field(compare=False)
    context_limit: ContextLimit | None = field(compare=False)


class _UntokenizedRecord(NamedTuple):
    source_location: str
    prompt: NDArray[np.int32] | str
    output: int | str
    """The output length, or an answer to tokenize for its length."""


def read_dataset(
    file: DataFile, recipe: Recipe, context_limit: ContextLimit | None = None
) -> Dataset:
    """Return the first rows, up to the configured request count, or all rows without one.

    A row that exceeds `context_limit` ends the reading early. Cached rows are not checked again.
    """
    benchmark = recipe.benchmark
    if benchmark.duration_s and not benchmark.rate:
        raise InputError(
            "benchmark.duration_s: a closed loop could exhaust the dataset early, and prompts are "
            "never sent twice. Use num_requests, or add a rate.",
            "benchmark.duration_s",
        )
    path = fetch_data_file(file)
    cache_key = _CacheKey(
        path,
        get_file_version(path),
        compute_configured_count(benchmark),
        get_tokenizer_reference(recipe),
        # Many chat templates trim the message, which would change its token count.
        strips_whitespace=benchmark.endpoint == "chat",
        default_osl=recipe.scenario.target_osl,
        sent_values={
            **_DEFAULT_SENT_VALUES,
            "model": recipe.scenario.model,
            **benchmark.extra_body,
        },
        recipe=recipe,
        context_limit=context_limit,
    )
    return _read_dataset_cached(cache_key)


def write_dataset(requests: Iterable[Request], path: Path) -> None:
    """Write `requests` atomically in trtllm-bench's JSON Lines format."""
    with replace_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8") as file:
        for task_id, request in enumerate(requests):
            key = "prompt" if isinstance(request.prompt, str) else "input_ids"
            row = {"task_id": task_id, key: request.prompt, "output_tokens": request.output_tokens}
            file.write(json.dumps(row, separators=(",", ":")) + "\n")


def compute_shared_prefix_lengths(records: Sequence[DatasetRecord]) -> list[int]:
    """Return, for each record, the length of its longest common prefix with another record."""
    prefix_lengths = [0] * len(records)
    # In sorted order, the longest common prefix is with a neighbour.
    order = sorted(range(len(records)), key=lambda index: records[index].token_ids.tobytes())
    for left, right in pairwise(order):
        left_ids, right_ids = records[left].token_ids, records[right].token_ids
        differs = left_ids[: len(right_ids)] != right_ids[: len(left_ids)]
        length = int(differs.argmax()) if differs.any() else len(differs)
        prefix_lengths[left], prefix_lengths[right] = max(prefix_lengths[left], length), length
    return prefix_lengths


@lru_cache(maxsize=2)
def _read_dataset_cached(cache_key: _CacheKey) -> Dataset:
    path, request_count = cache_key.path, cache_key.request_count
    if not request_count:
        check_line_count(path)
    note_counts: Counter[str] = Counter()
    rows = islice(_parse_rows(cache_key, note_counts), request_count)
    records: list[DatasetRecord] = []
    try:
        for batch in _batch_records(rows, cache_key):
            records += _tokenize_records(batch, cache_key)
    except MemoryError:
        records.clear()
        message = f"{path}: out of memory. Set benchmark.num_requests to read only the first rows."
        raise InputError(message, "benchmark.num_requests") from None
    if not records:
        raise InputError(f"{path}: contains no requests. {FORMAT_HINT}")
    if request_count and len(records) < request_count:
        key = "num_requests" if cache_key.recipe.benchmark.num_requests else "duration_s"
        raise InputError(
            f"benchmark.{key}: {request_count:,} requests are needed, but {path} contains "
            f"{len(records):,}, and prompts are never sent twice. Lower it, or omit it.",
            f"benchmark.{key}",
        )
    notes = tuple(f"{path.name}: {note}: {count:,}." for note, count in note_counts.items())
    return Dataset(records, notes, _describe_default_osl(cache_key) in note_counts)


def _parse_rows(cache_key: _CacheKey, note_counts: Counter[str]) -> Iterator[_UntokenizedRecord]:
    for location, item in read_json_rows(cache_key.path, dict, FORMAT_HINT):
        prompt, output, omissions = parse_row(location, item, cache_key.sent_values)
        for note in omissions:
            note_counts[note] += 1
        if prompt is None:
            continue
        if output is None:
            if (output := cache_key.default_osl) is None:
                raise InputError(
                    f"{location}: has no output_tokens. Add it, set target_osl, or pass --osl."
                )
            note_counts[_describe_default_osl(cache_key)] += 1
        if isinstance(prompt, list):
            yield _UntokenizedRecord(location, np.array(prompt, np.int32), output)
        else:
            text = prompt.strip() if cache_key.strips_whitespace else prompt
            yield _UntokenizedRecord(location, text, output)


def _describe_default_osl(cache_key: _CacheKey) -> str:
    return f"rows without output_tokens, assigned the target OSL of {cache_key.default_osl}"


def _batch_records(
    records: Iterable[_UntokenizedRecord], cache_key: _CacheKey
) -> Iterator[list[_UntokenizedRecord]]:
    """Yield batches that are small enough to tokenize at once."""
    batch, batch_bytes = [], 0
    for record in records:
        batch.append(record)
        for name, value in (("prompt", record.prompt), ("answer", record.output)):
            if isinstance(value, str):
                batch_bytes += (size := len(value.encode()))
                if size > _BATCH_BYTES:
                    _check_long_text(f"{record.source_location}: the {name}", value, cache_key)
            elif isinstance(value, np.ndarray):
                batch_bytes += value.nbytes
        if batch_bytes >= _BATCH_BYTES or len(batch) == _BATCH_ROWS:
            yield batch
            batch, batch_bytes = [], 0
    yield batch


def _check_long_text(subject: str, text: str, cache_key: _CacheKey) -> None:
    if len(text.encode()) > MAX_TEXT_MIB * MIB:
        raise InputError(f"{subject} exceeds the limit of {MAX_TEXT_MIB} MiB. Remove the row.")
    max_tokens, limit_name = MAX_TEXT_TOKENS, "the limit for text"
    if (limit := cache_key.context_limit) and limit.length < max_tokens:
        max_tokens, limit_name = limit.length, f"the context length of {limit.source}"
    if exceeds_token_count(require_tokenizer(cache_key.recipe), text, max_tokens):
        raise InputError(f"{subject} exceeds {limit_name}, {max_tokens} tokens. Remove the row.")


def _tokenize_records(
    batch: list[_UntokenizedRecord], cache_key: _CacheKey
) -> Iterator[DatasetRecord]:
    """Tokenize `batch` in one call, which the tokenizer parallelizes over all cores."""
    texts = [value for _, *values in batch for value in values if isinstance(value, str)]
    encodings_by_text = {}
    if texts:
        tokenizer = require_tokenizer(cache_key.recipe)
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        encodings_by_text = dict(zip(texts, encodings, strict=True))
    for location, prompt, output in batch:
        text = prompt if isinstance(prompt, str) else None
        ids = np.asarray(prompt if text is None else encodings_by_text[text].ids, np.int32)
        output_tokens = len(encodings_by_text[output]) if isinstance(output, str) else output
        if not (len(ids) and output_tokens):
            raise InputError(f"{location}: its text has no tokens. Remove the row.")
        if cache_key.context_limit:
            cache_key.context_limit.check_row(location, len(ids), output_tokens)
        yield DatasetRecord(location, ids, text, output_tokens)


def convert_to_ids(records: Sequence[DatasetRecord], recipe: Recipe) -> Sequence[DatasetRecord]:
    vocab_size = get_vocab_size(recipe)
    for record in records:
        if (max_id := record.token_ids.max()) >= vocab_size:
            raise InputError(
                f"{record.source_location}: token id {max_id} exceeds the vocabulary size "
                f"{vocab_size} of {recipe.scenario.model}. Regenerate the dataset for this model."
            )
    return [record._replace(text=None) for record in records]


def convert_to_text(records: Sequence[DatasetRecord], recipe: Recipe) -> Sequence[DatasetRecord]:
    tokenizer = require_tokenizer(recipe)
    return [record if record.text else _decode_record(record, tokenizer) for record in records]


def replace_first_token(record: DatasetRecord, vocabulary: Vocabulary, shift: int) -> DatasetRecord:
    """Advance the first non-special token by `shift` vocabulary entries, leaving a BOS unchanged.

    Equal prefixes remain equal, which preserves the dataset's shared prefixes.
    """
    tokens, ids = vocabulary.tokens, record.token_ids.copy()
    for position, token in enumerate(ids):
        index = int(np.searchsorted(tokens, token))
        if index < len(tokens) and tokens[index] == token:
            ids[position] = tokens[(index + shift) % len(tokens)]
            break
    return record._replace(token_ids=ids)


def replace_text_prefix(
    record: DatasetRecord, vocabulary: Vocabulary, shift: int, tokenizer: Tokenizer
) -> DatasetRecord:
    """Replace the fewest leading tokens with single-token words that preserve the token count."""
    assert record.text is not None
    prefix, suffix = record.text[:_PREFIX_CHARACTERS], record.text[_PREFIX_CHARACTERS:]
    encoding = tokenizer.encode(prefix, add_special_tokens=False)
    indices = (int(record.token_ids[0]) + shift + np.arange(_MAX_REPLACED_TOKENS)) % len(vocabulary)
    # A new word can merge with the remainder of a partly replaced word. Then replace more tokens.
    for count, (_, end) in enumerate(encoding.offsets[:_MAX_REPLACED_TOKENS], 1):
        new_prefix = f"{vocabulary.build_prompt(indices[:count])}{prefix[end:]}"
        ids = encode_text(tokenizer, new_prefix)
        if len(ids) == len(encoding) and ids[0] != record.token_ids[0]:
            return record._replace(text=new_prefix + suffix)
    text = f"{vocabulary.build_prompt(indices[:1])} {record.text}"
    return record._replace(text=text, token_ids=np.array(encode_text(tokenizer, text), np.int32))


def _decode_record(record: DatasetRecord, tokenizer: Tokenizer) -> DatasetRecord:
    text = tokenizer.decode(record.token_ids.tolist(), skip_special_tokens=False)
    if (count := len(encode_text(tokenizer, text))) != len(record.token_ids):
        raise InputError(
            f"{record.source_location}: this run sends text, but the row's {len(record.token_ids)} "
            f"token ids become {count} tokens as text. Use a text dataset, such as the output of "
            "`recipebench dataset --set benchmark.prompts=text`.",
            "benchmark.prompts",
        )
    return record._replace(text=text)
