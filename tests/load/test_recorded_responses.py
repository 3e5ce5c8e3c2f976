"""Parsing of responses recorded byte for byte from real engines."""

import random
from itertools import pairwise
from pathlib import Path

import pytest
from wire import replay_response

RECORDINGS_DIRECTORY = Path(__file__).with_name("wire")

# (input tokens, output tokens, token chunks), or a substring of the error message.
EXPECTED = {
    "llama.cpp/bos_model_text": (6, 1, 1),
    "llama.cpp/bos_model_token_ids": (5, 1, 1),
    "llama.cpp/chat": (37, 8, 8),
    "llama.cpp/chat_ignore_eos": (37, 24, 24),
    "llama.cpp/completions_continuous_usage": (5, 8, 8),
    "llama.cpp/completions_no_usage": (5, 3, 3),
    "llama.cpp/completions_nonstream": "not a stream of events",
    "llama.cpp/completions_text": (5, 8, 8),
    "llama.cpp/completions_token_ids": (5, 8, 8),
    "llama.cpp/error_too_long_ids": "HTTP 400: request (1500 tokens) exceeds",
    "llama.cpp/error_too_long_text": "HTTP 400: request (1501 tokens) exceeds",
    "llama.cpp/invalid_utf8_output": "HTTP 500: Failed to parse input at pos 0",
    "llama.cpp/invalid_utf8_output_chat": "error in the stream: Failed to parse input at pos 22",
    "llama.cpp/multibyte": (36, 13, 4),
    "llama.cpp/prompt_cache_hit": (5, 1, 1),
    "llama.cpp/prompt_plus_output_too_long": (1020, 4, 4),
    "llama.cpp/token_id_out_of_range": "HTTP 400: Prompt contains invalid tokens",
    "llama.cpp/unknown_field": (1, 2, 2),
    "llama.cpp/unknown_model": (1, 2, 2),
    "transformers/chat": (37, 8, 8),
    "transformers/chat_eos_disabled": (37, 24, 19),
    "transformers/chat_ignore_eos": "HTTP 422: Unexpected fields",
    "transformers/completions_continuous_usage": "HTTP 422: Unexpected fields",
    "transformers/completions_no_usage": (8, 3, 3),
    "transformers/completions_nonstream": "not a stream of events",
    "transformers/completions_text": (5, 8, 8),
    "transformers/completions_token_ids": "HTTP 422: Unexpected fields",
    "transformers/completions_token_ids_plain": "HTTP 400: prompt must be a string.",
    "transformers/error_too_long_ids": "HTTP 400: prompt must be a string.",
    "transformers/error_too_long_text": "HTTP 400: The prompt has 1501 tokens",
    "transformers/multibyte": (36, 13, 4),
    "transformers/prompt_plus_output_too_long": (1020, 16, 16),
    "transformers/token_id_out_of_range": "HTTP 400: prompt must be a string.",
    "transformers/unknown_field": "HTTP 422: Unexpected fields",
    "transformers/unknown_model": "HTTP 400: Server is pinned to",
    "vllm/chat": (37, 8, 8),
    "vllm/chat_ignore_eos": (37, 24, 24),
    "vllm/completions_continuous_usage": (5, 8, 8),
    "vllm/completions_no_usage": (8, 3, 3),
    "vllm/completions_nonstream": "not a stream of events",
    "vllm/completions_text": (5, 8, 8),
    "vllm/completions_token_ids": (5, 8, 8),
    "vllm/dummy_stream_interval_4": (5, 11, 4),
    "vllm/error_too_long_ids": "HTTP 400: This model's maximum context length is 1024",
    "vllm/error_too_long_text": "HTTP 400: This model's maximum context length is 1024",
    "vllm/invalid_utf8_output": (2, 4, 4),
    "vllm/multibyte": (36, 13, 13),
    "vllm/prompt_plus_output_too_long": (1020, 4, 4),
    "vllm/sigterm_mid_stream": "truncated",
    "vllm/token_id_out_of_range": "error in the stream: Token id 999999 is out of vocabulary",
    "vllm/unknown_field": (1, 2, 2),
    "vllm/unknown_model": "HTTP 404: The model `no-such-model` does not exist",
}


def iter_fragmentations(data):
    rng = random.Random(0)
    yield [data]
    yield [data[i : i + 1] for i in range(len(data))]
    yield data.splitlines(keepends=True)
    for _ in range(8):
        offsets = [0, *sorted(rng.sample(range(1, len(data)), rng.randint(1, 40))), len(data)]
        yield [data[start:end] for start, end in pairwise(offsets)]


def test_every_recorded_completion_has_an_expectation():
    recorded = {f"{path.parent.name}/{path.stem}" for path in RECORDINGS_DIRECTORY.glob("*/*.http")}
    assert recorded - set(EXPECTED) == {"vllm/metrics", "llama.cpp/metrics"}


@pytest.mark.parametrize(("name", "expected"), EXPECTED.items())
def test_recorded_response_is_parsed_correctly_for_any_fragmentation(name, expected):
    token_counts = {" Paris. Paris": 3}
    for index, fragments in enumerate(
        iter_fragmentations((RECORDINGS_DIRECTORY / f"{name}.http").read_bytes())
    ):
        requested_tokens = 32 if isinstance(expected, str) else expected[1]
        records = replay_response(
            [(1, fragment) for fragment in fragments],
            requested_tokens,
            reads_per_parse=1 + index,
            count_tokens=token_counts.get,
        )
        (row,) = records.rows
        if isinstance(expected, str):
            assert not row["ok"]
            assert expected in records.errors[0]
        else:
            assert (row["input_tokens"], row["output_tokens"], row["chunks"]) == expected


def test_llama_cpp_cached_tokens_are_recorded():
    records = replay_response(
        [(1, (RECORDINGS_DIRECTORY / "llama.cpp/prompt_cache_hit.http").read_bytes())], 1
    )
    assert records.rows["cached_tokens"].tolist() == [4]
