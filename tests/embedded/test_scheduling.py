import random
from itertools import pairwise

import pytest
from embedded_engines import create_engine, generate_outputs, make_random_prompts
from tiny_models import write_tiny_model

from harness.embedded.config import EngineConfig
from harness.embedded.scheduler import PAGE_SIZE, Scheduler, SequenceState
from harness.planning.plan import Bucket, find_smallest_bucket


def iter_steps(scheduler):
    while chunks := scheduler.schedule_step():
        yield chunks
        for sequence, _, end in chunks:
            sequence.computed_tokens = end
            if not sequence.remaining_prompt_tokens:
                sequence.append_token(0)


def get_chunk_widths(lengths, cache_tokens=4096, **options):
    limits = {"max_batch_size": 8, "max_num_tokens": 16, "max_seq_len": 128}
    scheduler = Scheduler(EngineConfig("model", **limits | options), cache_tokens)
    scheduler.waiting += [SequenceState([0] * length, 2) for length in lengths]
    return [[chunk.width for chunk in chunks] for chunks in iter_steps(scheduler)]


def test_decodes_come_first_and_prompts_fill_the_rest_of_the_budget():
    assert get_chunk_widths([10, 30]) == [[10, 6], [1, 15], [9], [1]]


def test_without_chunked_prefill_a_prompt_waits_until_it_fits_and_is_not_overtaken():
    assert get_chunk_widths([10, 16, 2], chunked_prefill=False) == [[10], [1], [16], [1, 2], [1]]


def test_with_buckets_a_step_is_all_prompt_or_all_decode():
    buckets = (Bucket(2, 4), Bucket(1, 8))
    assert get_chunk_widths([3, 4, 11, 2], prompt_buckets=buckets) == [
        [3, 4],
        [8],
        [3, 2],
        [1, 1, 1, 1],
    ]


def test_a_request_waits_for_free_cache_slots():
    assert get_chunk_widths([4, 4, 4], cache_tokens=2 * PAGE_SIZE) == [[4, 4], [1, 1], [4], [1]]


@pytest.mark.parametrize("seed", range(40))
def test_every_request_finishes_within_the_limits_in_disjoint_slots(seed):
    rng = random.Random(seed)
    buckets = rng.choice([(), (Bucket(1, 32), Bucket(4, 8))])
    limits = rng.randint(1, 12), rng.randint(32 if buckets else 1, 64), 300
    config = EngineConfig("model", *limits, prompt_buckets=buckets)
    scheduler = Scheduler(config, cache_tokens=PAGE_SIZE * rng.randint(5, 70))
    sequences = [SequenceState([0] * rng.randint(1, 260), rng.randint(1, 40)) for _ in range(20)]
    scheduler.waiting += sequences
    for chunks in iter_steps(scheduler):
        assert len(chunks) <= config.max_batch_size
        assert sum(chunk.width for chunk in chunks) <= config.max_num_tokens
        if buckets and chunks[0].sequence.remaining_prompt_tokens:
            assert find_smallest_bucket(buckets, len(chunks), max(chunk.width for chunk in chunks))
        slot_ranges = sorted(
            (s.start_slot, s.start_slot + s.prompt_length + s.max_tokens) for s in scheduler.running
        )
        bounds = [
            PAGE_SIZE,
            *(slot for pair in slot_ranges for slot in pair),
            PAGE_SIZE + scheduler.cache_tokens,
        ]
        assert all(low <= high for low, high in pairwise(bounds))
    assert [len(s.tokens) - s.prompt_length for s in sequences] == [s.max_tokens for s in sequences]


def test_aborted_requests_are_removed_whether_running_or_waiting():
    scheduler = Scheduler(EngineConfig("model", 1, 16, 64), cache_tokens=64)
    scheduler.waiting += (sequences := [SequenceState([0], 50) for _ in range(3)])
    assert scheduler.schedule_step()[0].sequence is sequences[0]
    sequences[0].is_aborted = sequences[1].is_aborted = True
    assert scheduler.schedule_step()[0].sequence is sequences[2]


@pytest.mark.parametrize(
    ("options", "computed", "padding", "misses", "planned"),
    [
        ({}, 9, 0, 0, None),
        ({"graph_sizes": [1, 4]}, 9, 0, 0, 4),
        ({"graph_sizes": [4]}, 9, 0, 0, 0),
        ({"graph_sizes": [4], "graph_padding": True}, 5 + 4 * 4, 4 * 3, 0, 4),
        ({"prompt_buckets": [(2, 8)], "decode_buckets": [(2, 7)]}, 16 + 2 * 2 + 2, 11 + 2, 2, 2),
    ],
)
def test_padding_and_misses_are_counted(options, computed, padding, misses, planned, tmp_path):
    engine = create_engine(write_tiny_model(tmp_path), load_format="dummy", **options)
    generate_outputs(engine, make_random_prompts(5), [5])
    counters = engine.runner.counters
    assert (counters["tokens_computed"], counters["tokens_padding"]) == (computed, padding)
    assert (counters["shape_misses"], counters.get("decode_steps_planned")) == (misses, planned)
    assert counters.get("decode_steps") == (None if planned is None else 4)
