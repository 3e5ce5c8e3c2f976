import random

import pytest
from planned import join_notes, make_test_plan


def make_graph_plan(config, engine="trtllm", concurrency=64, **options):
    options["cuda_graph_config"] = config
    return make_test_plan(engine=engine, concurrency=concurrency, isl=1, options=options)


def test_null_turns_graphs_off():
    assert make_graph_plan(None).to_dict()["cuda_graph_batch_sizes"] is None


def test_only_the_embedded_engine_has_graph_sizes_on_the_cpu_and_none_has_on_gaudi():
    assert make_test_plan(None).graphs.sizes == (1, 2, 4, 8, 16, 24, 32)
    assert make_test_plan(None, engine="vllm").graphs is None
    assert make_test_plan("hpu", engine="vllm").graphs is None


@pytest.mark.parametrize(
    ("engine", "config", "sizes"),
    [
        ("trtllm", {}, (*range(1, 33), 40)),
        ("trtllm", {"batch_sizes": []}, (*range(1, 33), 40)),
        ("trtllm", {"enable_padding": True}, (1, 2, 4, 8, 16, 24, 32, 40)),
        ("vllm", {}, (1, 2, 4, 8, 16, 24, 32, 40)),
        ("sglang", {}, (1, 2, 4, 8, 12, 16, 24, 32, 40)),
        ("sglang", {"enable_padding": False}, tuple(range(1, 41))),
    ],
)
def test_default_sizes_are_predicted_but_not_explicit(engine, config, sizes):
    graphs = make_graph_plan(config, engine, max_batch_size=40).graphs
    assert (graphs.sizes, graphs.is_explicit) == (sizes, False)


def test_max_batch_size_truncates_the_sizes_and_larger_batches_are_noted():
    plan = make_graph_plan({"max_batch_size": 20, "enable_padding": True})
    assert (plan.graphs.sizes, plan.graphs.is_explicit) == ((1, 2, 4, 8, 16, 20), True)
    assert "above 20 run without a graph" in join_notes(plan)


def test_configured_sizes_are_sorted_and_raise_an_unset_batch_limit():
    assert make_graph_plan({"batch_sizes": [200, 3, 3]}, "embedded").graphs.sizes == (3, 200)


@pytest.mark.parametrize(
    ("configured_sizes", "padding", "sizes"),
    [([1, 2, 99], False, (1, 2)), ([1, 2, 99], True, (1, 2, 10)), ([99], False, (10,))],
)
def test_configured_sizes_above_the_budget_are_dropped_with_a_note(
    configured_sizes, padding, sizes
):
    config = {"batch_sizes": configured_sizes, "enable_padding": padding}
    plan = make_graph_plan(config, max_batch_size=128, max_num_tokens=10)
    assert plan.graphs.sizes == sizes
    assert "[99] are dropped" in join_notes(plan)
    assert "max_num_tokens 10" in join_notes(plan)


def test_fitted_sizes_end_at_the_concurrency_and_pad_less_than_the_standard_sizes():
    fitted = make_graph_plan({"strategy": "fitted", "max_count": 4}, concurrency=50)
    standard = make_graph_plan({"enable_padding": True}, concurrency=50)
    assert len(fitted.graphs.sizes) == 4
    assert fitted.graphs.sizes[-1] == 50
    assert fitted.graphs.uses_padding
    assert fitted.expected_padding.graphs < standard.expected_padding.graphs / 2


def test_decode_buckets_replace_graph_sizes():
    plan = make_test_plan(buckets={}, options={"cuda_graph_config": {"batch_sizes": [3]}})
    assert set(plan.graphs.sizes) == {bucket.batch_size for bucket in plan.buckets.decode}
    assert "not applied" in join_notes(plan)


@pytest.mark.parametrize(
    ("options", "limit", "sizes", "note"),
    [
        ({"max_batch_size": 2}, 2, (2,), "[1] are dropped"),
        ({"max_batch_size": 1}, 2, (2,), "raised from 1 to 2"),
        ({"max_batch_size": 3}, 4, (2, 4), "raised from 3 to 4"),
        ({"max_batch_size": 3, "max_num_tokens": 3}, 2, (2,), "lowered from 3 to 2"),
        ({"max_batch_size": 1, "max_num_tokens": 1}, 1, None, "CUDA graphs are off"),
    ],
)
def test_two_expert_ranks_get_even_sizes_and_a_note(options, limit, sizes, note):
    plan = make_graph_plan({}, moe_expert_parallel_size=2, **options)
    assert (plan.max_batch_size, plan.graphs and plan.graphs.sizes) == (limit, sizes)
    assert note in join_notes(plan)


def test_deepep_alignment_does_not_make_the_budget_explicit():
    assert make_graph_plan({}, moe_expert_parallel_size=2).explicit_limit_names == {
        "max_batch_size",
        "max_seq_len",
    }


def test_four_expert_ranks_make_every_size_valid():
    assert not make_graph_plan({}, moe_expert_parallel_size=4).graphs.is_explicit


def test_configured_sizes_invalid_for_deepep_are_retained_with_a_note():
    plan = make_graph_plan({"batch_sizes": [1, 2, 3]}, moe_expert_parallel_size=2, max_batch_size=3)
    assert (plan.max_batch_size, plan.graphs.sizes) == (3, (1, 2, 3))
    assert "[1, 3] are kept, but may crash" in join_notes(plan)


def test_truncating_valid_sizes_adds_no_invalid_size():
    config = {"batch_sizes": [2, 8], "enable_padding": True}
    assert make_graph_plan(config, moe_expert_parallel_size=2, max_batch_size=3).graphs.sizes == (
        2,
        4,
    )


def test_generated_sizes_satisfy_the_budget_and_deepep_and_cover_the_largest_batch():
    rng = random.Random(0)
    for _ in range(1500):
        rank_count, draft_count = rng.choice([1, 2, 3, 4, 6, 8]), rng.choice([0, 0, 3])
        budget, concurrency = rng.randint(4, rng.choice([20, 3000])), rng.randint(1, 300)
        max_graph_size = rng.choice([0, 0, rng.randint(1, 400)])
        config = {"strategy": rng.choice([None, "fitted"]), "max_batch_size": max_graph_size}
        plan = make_graph_plan(
            config | {"enable_padding": rng.random() < 0.5},
            rng.choice(["embedded", "trtllm", "vllm", "sglang"]),
            concurrency,
            moe_expert_parallel_size=rank_count,
            max_batch_size=rng.choice([None, rng.randint(1, 5), rng.randint(1, 600)]),
            max_num_tokens=budget,
            speculative_config={"max_draft_len": draft_count},
        )
        budget_batch_size = budget // (1 + draft_count)
        if plan.graphs is None:
            assert all(rank_count * size % 4 for size in range(1, budget_batch_size + 1))
            continue
        sizes, max_batch = plan.graphs.sizes, min(plan.max_batch_size, budget_batch_size)
        assert sizes == tuple(sorted(set(sizes)))
        assert 1 <= sizes[0] <= sizes[-1] <= max_batch
        if rank_count > 1:
            assert all(rank_count * size % 4 == 0 for size in sizes)
        if plan.graphs.is_explicit:
            assert plan.graphs.uses_padding or rank_count == 1
            reached_batch = concurrency if config["strategy"] else max_batch
            assert sizes[-1] >= min(max_batch, reached_batch, max_graph_size or max_batch)
