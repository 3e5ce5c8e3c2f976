"""The prompts of an external server differ between runs."""

import pytest
from workload_models import count_common_prefix, make_workload_recipe, write_jsonl

from harness.workload.generator import WorkloadGenerator, generate_prompt_seed

TRACE_ROW = {"timestamp": 0, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]}


@pytest.fixture(params=["synthetic", "shared_prefix", "trace", "dataset", "text_dataset"])
def build_generator(request, dummy_model, text_model, tmp_path):
    id_rows = [{"input_ids": [1, token, 6, 7], "output_tokens": 2} for token in (8, 9)]
    text_rows = [{"prompt": "the first request", "output_tokens": 2}]
    settings = {
        "synthetic": {"num_requests": 4, "isl_stdev": 4, "rate": 5},
        "shared_prefix": {"num_requests": 4, "shared_prefix": 8},
        "trace": {"trace": write_jsonl(tmp_path / "trace.jsonl", [TRACE_ROW] * 2)},
        "dataset": {"dataset": write_jsonl(tmp_path / "ids.jsonl", id_rows)},
        "text_dataset": {"dataset": write_jsonl(tmp_path / "text.jsonl", text_rows)},
    }[request.param]
    model = text_model if request.param == "text_dataset" else dummy_model

    def build(is_external=True, **benchmark):
        recipe = make_workload_recipe(model, **settings, **benchmark)
        seed = generate_prompt_seed() if is_external else None
        return WorkloadGenerator(recipe, accepts_token_ids=True, default_prompt_seed=seed)

    return build


def list_requests(generator, round_index=0):
    builders = generator.build_probe, generator.build_warmup, generator.build_round
    return [request for build in builders for request in build(round_index).generate_requests()]


def get_tokens(request):
    return request.prompt.split() if isinstance(request.prompt, str) else request.prompt


def test_the_prompt_seed_changes_only_the_tokens(build_generator):
    runs = [list_requests(build_generator(prompt_seed=seed)) for seed in (1, 2)]
    for first, second in zip(*runs, strict=True):
        assert first[1:] == second[1:]
        bos_count = get_tokens(first)[0] == 1
        assert count_common_prefix(get_tokens(first), get_tokens(second)) == bos_count


def test_each_run_has_a_new_prompt_seed_that_repeats_it(build_generator):
    first, second = build_generator(), build_generator()
    assert first.prompt_seed != second.prompt_seed
    assert first.content_key != second.content_key
    assert list_requests(build_generator(prompt_seed=first.prompt_seed)) == list_requests(first)


def test_a_confirmation_repeats_no_prompt(build_generator):
    generator = build_generator(prompt_seed=1)
    first, second = ({str(r.prompt) for r in list_requests(generator, index)} for index in (0, 1))
    assert first.isdisjoint(second)


def test_a_managed_server_has_the_prompts_of_seed_zero(build_generator):
    managed = build_generator(is_external=False)
    assert managed.prompt_seed is None
    assert list_requests(managed) == list_requests(build_generator(prompt_seed=0, server_name="a"))
