"""The selection of the output check's prompts. A word counts as one token."""

import pytest

from harness.correctness.prompts import PromptLimits, select_prompts
from harness.results.series import compute_digest


def count_words(text):
    return len(text.split())


def select(user_texts=(), **changes):
    limits = {"concurrency": 8, "request_count": 128, "mean_input_tokens": 128}
    limits |= {"context_tokens": 4096, "chunk_tokens": 8192}
    return select_prompts(PromptLimits(**limits | changes), count_words, "completions", user_texts)


def list_lengths(prompts):
    return [count_words(prompt.text) for prompt in prompts]


@pytest.mark.parametrize(("concurrency", "expected_count"), [(1, 4), (3, 4), (8, 8), (300, 300)])
def test_the_requests_fill_the_concurrency_and_repeat_a_prompt(concurrency, expected_count):
    prompts = select(concurrency=concurrency)
    assert len(prompts) == expected_count
    assert prompts[0] == prompts[-1]
    assert 90 < max(list_lengths(prompts)) <= 128


@pytest.mark.parametrize("chunk_tokens", [16, 200, 512, 2048])
def test_one_prompt_exceeds_a_chunk_that_the_context_exceeds(chunk_tokens):
    longest = max(list_lengths(select(chunk_tokens=chunk_tokens)))
    assert chunk_tokens < longest <= max(128, 1.5 * chunk_tokens)


def test_prompts_of_the_cases_length_exceed_a_chunk_together():
    lengths = list_lengths(select(concurrency=64, request_count=256, mean_input_tokens=1024))
    assert max(lengths) <= 1024
    assert 8192 < sum(length for length in lengths if length > 100) <= 8192 + 1024


def test_another_chunk_size_keeps_a_long_prompt_of_the_reference():
    shared = set(select(chunk_tokens=32)) & set(select(chunk_tokens=2048))
    assert max(list_lengths(shared)) > 90


@pytest.mark.parametrize("limit", [{"context_tokens": 68}, {"max_input_tokens": 60}])
def test_no_prompt_exceeds_a_limit(limit):
    assert 40 < max(list_lengths(select(**limit))) <= 60


def test_a_tiny_context_has_no_prompts():
    assert select(context_tokens=12) == []


def test_user_prompts_are_added():
    assert [p.text for p in select(["SELECT", "x = "]) if p.name == "user"] == ["SELECT", "x = "]


def test_prompt_ids_are_those_of_stored_references():
    prompts = select(concurrency=32, chunk_tokens=1000)
    assert prompts[0].id == "weekdays-2dafbe2d"
    assert compute_digest(sorted({prompt.id for prompt in prompts})) == "f3a1a35697cd9903"
