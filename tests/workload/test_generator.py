import tracemalloc
from itertools import combinations, islice

import pytest
from tokenizers import Tokenizer, models
from workload_models import (
    count_common_prefix,
    generate_requests,
    make_workload_generator,
    make_workload_recipe,
    write_model_directory,
)

from harness.errors import InputError
from harness.models.tokenizer import encode_text, load_tokenizer
from harness.workload.generator import WorkloadGenerator

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_prompts(requests):
    return [request.prompt for request in requests]


def test_requests_are_identical_across_engines_and_calls(dummy_model):
    recipe = make_workload_recipe(dummy_model, isl_stdev=5, rate=9)
    request_round = WorkloadGenerator(recipe, accepts_token_ids=True).build_round(1)
    vllm_round = WorkloadGenerator(
        recipe.model_copy(update={"engine": "vllm"}), accepts_token_ids=True
    ).build_round(1)
    assert (
        list(request_round.generate_requests())
        == list(request_round.generate_requests())
        == list(vllm_round.generate_requests())
    )


def test_rounds_differ_only_in_their_prompts(dummy_model):
    first, second = (
        generate_requests(dummy_model, n, isl_stdev=5, osl_stdev=2, rate=9) for n in (0, 1)
    )
    assert [request[1:] for request in first] == [request[1:] for request in second]
    assert first[0].prompt != second[0].prompt


@pytest.mark.parametrize("settings", [{"num_requests": 300}, {"duration_s": 60}])
def test_prompts_of_a_case_have_distinct_first_tokens(dummy_model, settings):
    generator = make_workload_generator(dummy_model, repeats=3, **settings)
    rounds = [
        generator.build_probe(),
        generator.build_warmup(),
        *map(generator.build_round, range(5)),
    ]
    first_tokens = [
        request.prompt[0]
        for request_round in rounds
        for request in islice(request_round.generate_requests(), 300)
    ]
    assert len(set(first_tokens)) == len(first_tokens) == 3 + 4 + 5 * 300


def test_prompts_stay_distinct_after_first_tokens_are_exhausted(tmp_path):
    generator = make_workload_generator(
        write_model_directory(tmp_path, vocab_size=100), duration_s=60
    )
    requests = [
        request
        for n in range(3)
        for request in islice(generator.build_round(n).generate_requests(), 1000)
    ]
    assert len({tuple(request.prompt[:6]) for request in requests}) == 3000


def test_sweep_points_have_the_same_lengths_and_different_prompts(dummy_model):
    points = [{"streams": 1}, {"streams": 4}, {"streams": 1, "mode": "latency"}]
    runs = [
        generate_requests(dummy_model, isl_stdev=5, num_requests=50, **point) for point in points
    ]
    assert len({tuple(request.input_tokens for request in run) for run in runs}) == 1
    runs.append(generate_requests(dummy_model, isl_stdev=5, num_requests=50, streams=1, seed=1))
    assert len({tuple(request.prompt[:3]) for run in runs for request in run}) == 200


def test_shared_prefix_has_the_exact_length_and_is_included_in_the_warmup(dummy_model):
    generator = make_workload_generator(dummy_model, shared_prefix=20, num_requests=30)
    requests = [
        *generator.build_warmup().generate_requests(),
        *generator.build_round(0).generate_requests(),
    ]
    assert {count_common_prefix(a, b) for a, b in combinations(get_prompts(requests), 2)} == {20}
    assert {(len(request.prompt), request.shared_tokens) for request in requests} == {(32, 20)}


def test_ids_exclude_special_tokens_of_the_config(dummy_model):
    token_ids = {
        token for request in generate_requests(dummy_model, isl=1000) for token in request.prompt
    }
    assert token_ids == set(range(5000)) - {1, 2, 4999}


def test_ids_are_within_both_tokenizer_and_model_vocabularies(text_model, tmp_path):
    size = load_tokenizer(text_model).get_vocab_size()
    for vocab_size in (300, size + 500):
        model = write_model_directory(tmp_path, vocab_size=vocab_size)
        requests = generate_requests(model, isl=500, tokenizer=text_model)
        token_ids = {token for request in requests for token in request.prompt}
        assert token_ids == set(range(3, min(size, vocab_size)))


def test_text_has_the_exact_token_count_in_any_template(any_text_model):
    tokenizer = load_tokenizer(any_text_model)
    requests = generate_requests(any_text_model, isl_range=(1, 300), prompts="text")
    for template, expected_counts in (
        ("{}", {0}),
        ("user\n{}\nassistant", None),
        ("[I] {} [/I]", None),
    ):
        added_counts = {
            len(encode_text(tokenizer, template.format(request.prompt.strip())))
            - request.input_tokens
            for request in requests
        }
        assert len(added_counts) == 1
        assert expected_counts in (None, added_counts)


def test_text_has_the_exact_shared_prefix_length(any_text_model):
    tokenizer = load_tokenizer(any_text_model)
    requests = generate_requests(any_text_model, shared_prefix=7, num_requests=10, endpoint="chat")
    ids = [encode_text(tokenizer, request.prompt) for request in requests]
    assert {count_common_prefix(a, b) for a, b in combinations(ids, 2)} == {7}


def test_real_tokenizer_counts_4000_tokens_in_every_prompt():
    tokenizer = load_tokenizer(SMOLLM)
    texts = get_prompts(
        generate_requests(SMOLLM, isl=4000, osl=16, num_requests=100, prompts="text")
    )
    counts = map(len, tokenizer.encode_batch_fast(texts, add_special_tokens=False))
    assert set(counts) == {4000}


def test_text_is_sent_to_an_engine_that_rejects_token_ids(text_model):
    generator = WorkloadGenerator(make_workload_recipe(text_model), accepts_token_ids=False)
    request = next(generator.build_round(0).generate_requests())
    assert generator.count_tokens(request.prompt) == 32
    with pytest.raises(InputError, match="this engine accepts only text"):
        WorkloadGenerator(make_workload_recipe(text_model, prompts="ids"), accepts_token_ids=False)


def test_text_is_rejected_if_its_length_cannot_be_exact(dummy_model, tmp_path):
    assert make_workload_generator(dummy_model).count_tokens("a b") is None
    with pytest.raises(InputError, match="need a tokenizer"):
        make_workload_generator(dummy_model, endpoint="chat")
    Tokenizer(models.BPE({"a": 0, "b": 1, " ": 2}, [])).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match="does not encode words as single tokens"):
        make_workload_generator(str(tmp_path), prompts="text")


def test_explicit_tokenizer_suffices_for_a_served_model_name(text_model):
    assert len(generate_requests("my served name", tokenizer=text_model)[0].prompt) == 32
    with pytest.raises(InputError, match="--tokenizer"):
        generate_requests("my served name")


@pytest.mark.parametrize(
    ("settings", "count", "warmup", "warmup_concurrency"),
    [
        ({"streams": 4}, 128, 4, 4),
        ({"streams": 64}, 256, 64, 64),
        ({"streams": 64, "num_requests": 10}, 10, 10, 10),
        ({"streams": 64, "mode": "latency"}, 128, 1, 1),
        ({"streams": 4, "warmup": 0}, 128, 0, 4),
        ({"streams": 4, "warmup": 9, "num_requests": 5}, 5, 9, 4),
        ({"streams": 4, "duration_s": 5}, None, 4, 4),
        ({"rate": 2}, 128, 8, 8),
    ],
)
def test_warmup_concurrency_matches_the_measured_round(
    dummy_model, settings, count, warmup, warmup_concurrency
):
    generator = make_workload_generator(dummy_model, **settings)
    warmup_round = generator.build_warmup()
    assert (generator.build_round(0).request_count, warmup_round.request_count) == (count, warmup)
    assert warmup_round.concurrency == warmup_concurrency
    assert [request[1:4] for request in warmup_round.generate_requests()] == [
        (32, 8, None)
    ] * warmup


@pytest.mark.parametrize(("isl", "lengths"), [(4000, [16, 32, 48]), (2, [1, 2]), (1, [1])])
def test_probe_prompts_never_exceed_the_maximum_isl(dummy_model, isl, lengths):
    requests = list(make_workload_generator(dummy_model, isl=isl).build_probe().generate_requests())
    assert [(len(request.prompt), request.output_tokens) for request in requests] == [
        (n, 1) for n in lengths
    ]


def test_memory_does_not_grow_with_the_prompt_count(dummy_model):
    tracemalloc.start()
    try:
        generator = make_workload_generator(dummy_model, num_requests=10**7, isl_stdev=5, rate=9)
        tracemalloc.reset_peak()
        request_round = generator.build_round(0)
        assert sum(1 for _ in islice(request_round.generate_requests(), 2000)) == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20
