import json
import random
from itertools import combinations, product

import numpy as np
import pytest
from planned import join_notes, make_recipe, make_test_plan

from harness.errors import InputError
from harness.planning import bucket_optimizer
from harness.planning.buckets import fit_tiered_buckets
from harness.planning.plan import find_smallest_bucket
from harness.workload.distributions import Distribution
from harness.workload.lengths import compute_length_distributions

# The ranges of the upstream pull request 206, whose log is the reference data.
LINEAR_BUCKETS = {
    "strategy": "linear",
    "prompt": {"batch": [1, 32, 64], "seq": [128, 128, 1024]},
    "decode": {"batch": [1, 128, 256], "seq": [128, 128, 2048]},
}


def test_linear_buckets_equal_the_reference_log(reference_data):
    cases = json.loads((reference_data / "sizing/hpu_buckets.json").read_text())["cases"]
    assert [case["count"] for case in cases] == [23, 31, 52, 95]
    for case in cases:
        plan = make_test_plan(
            buckets=LINEAR_BUCKETS, options={"max_num_tokens": case["max_num_batched_tokens"]}
        )
        assert plan.to_dict()[f"{case['phase']}_buckets"] == case["buckets"]


@pytest.mark.parametrize(("budget", "counts"), [(2048, (23, 31)), (32768, (52, 95))])
def test_linear_buckets_over_the_budget_are_dropped_and_counted(budget, counts):
    plan = make_test_plan(buckets=LINEAR_BUCKETS, options={"max_num_tokens": budget})
    assert (len(plan.buckets.prompt), len(plan.buckets.decode)) == counts
    assert f"{56 - counts[0]} of 56 prompt buckets are dropped" in join_notes(plan)


@pytest.mark.parametrize(
    ("axis", "values"),
    [([1, 8, 20], [1, 2, 4, 8, 16]), ([3, 16, 10], [3, 6]), ([8, 4, 12], [4, 8, 12])],
)
def test_an_axis_doubles_up_to_its_step_and_then_takes_the_multiples(axis, values):
    plan = make_test_plan(
        buckets={"strategy": "linear", "prompt": {"batch": axis, "seq": [1, 1, 1]}}
    )
    assert [bucket.batch_size for bucket in plan.buckets.prompt] == values


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, r"100 admits no prompt bucket\. The smallest, 1 x 128, needs 128"),
        ({"seq": [256, 128, 128]}, r"buckets\.prompt\.seq: \[256, 128, 128\]"),
        ({"seq": [1, 1, 2**24]}, "larger step"),
        ({"seq": [1, 1, 1000], "batch": [1, 1, 1000]}, "larger step"),
    ],
)
def test_invalid_linear_buckets_are_rejected(prompt, message):
    with pytest.raises(InputError, match=message):
        make_test_plan(
            buckets={"strategy": "linear", "prompt": prompt}, options={"max_num_tokens": 100}
        )


def test_an_uncovered_shape_names_the_budget_that_covers_it():
    with pytest.raises(InputError, match=r"holds 12 x 159 .*max_num_tokens to 4096"):
        make_test_plan(
            concurrency=12, buckets=LINEAR_BUCKETS, options={"max_num_tokens": 4095}
        ).check_coverage()
    make_test_plan(
        concurrency=12, buckets=LINEAR_BUCKETS, options={"max_num_tokens": 4096}
    ).check_coverage()


def test_a_shape_beyond_the_axes_is_rejected_unless_it_can_be_chunked():
    (error,) = make_test_plan(isl=3000, buckets=LINEAR_BUCKETS).coverage_errors
    assert "Extend the axes of buckets.decode" in str(error)
    chunked = make_test_plan(isl=1500, buckets=LINEAR_BUCKETS)
    assert not chunked.coverage_errors
    assert "chunks of 1024" in join_notes(chunked)
    unchunked = make_test_plan(
        isl=1500, buckets=LINEAR_BUCKETS, options={"enable_chunked_prefill": False}
    )
    assert "No prompt bucket holds 1 x 1500" in str(unchunked.coverage_errors[0])


def test_buckets_are_the_default_on_gaudi_only():
    buckets = make_test_plan("hpu", engine="vllm", benchmark={"isl_stdev": 40}).buckets
    assert all(bucket.seq_len % 128 == 0 for bucket in buckets.prompt + buckets.decode)
    assert make_test_plan().buckets is None
    cuda_plan = make_test_plan(engine="vllm", buckets={})
    assert cuda_plan.buckets is None
    assert "not applied" in join_notes(cuda_plan)


def test_fitted_buckets_depend_on_neither_the_seed_nor_the_number_of_requests():
    benchmarks = [{"isl_stdev": 30, "seed": n, "num_requests": 10**n} for n in (1, 3)]
    assert len({make_test_plan(buckets={}, benchmark=b).buckets for b in benchmarks}) == 1


def test_fitted_buckets_respect_max_count_and_the_budget_and_cover_every_step():
    rng = random.Random(0)
    for _ in range(150):
        isl, osl = rng.randint(1, rng.choice([50, 5000, 100000])), rng.randint(1, 600)
        budget, count = rng.randint(1, rng.choice([60, 9000])), rng.randint(1, 20)
        concurrency = rng.randint(1, rng.choice([4, 4000]))
        benchmark = {"isl_stdev": rng.choice([0, isl / 4]), "osl_stdev": rng.choice([0, osl / 4])}
        plan = make_test_plan(
            rng.choice(["cuda", "hpu", None]),
            isl=isl,
            osl=osl,
            concurrency=concurrency,
            benchmark=benchmark | rng.choice([{}, {"rate": 5}, {"endpoint": "chat"}]),
            buckets={"max_count": count},
            options={"max_num_tokens": budget, "max_batch_size": rng.choice([None, 7, 1000])},
        )
        distributions, prompt, decode = (
            compute_length_distributions(plan.recipe),
            plan.buckets.prompt,
            plan.buckets.decode,
        )
        assert len(prompt) <= count >= len(decode)
        assert all(bucket.batch_size * bucket.seq_len <= budget for bucket in prompt)
        assert all(bucket.batch_size <= min(budget, plan.max_batch_size) for bucket in decode)
        assert all(bucket.seq_len <= plan.max_seq_len for bucket in prompt + decode)
        running = min(plan.recipe.concurrency or budget, budget, plan.max_batch_size)
        assert find_smallest_bucket(prompt, 1, min(distributions.isl.max_length, budget))
        assert find_smallest_bucket(decode, running, distributions.max_sequence_length)
        assert not plan.coverage_errors
        assert -1e-9 < plan.expected_padding.decode < 1


def compute_padded_mean(lengths, sizes):
    padded_lengths = [min(size for size in sizes if size >= length) for length in lengths.lengths]
    return padded_lengths @ lengths.weights


def list_size_sets(lengths, count):
    *shorter, longest = lengths
    return [(*sizes, longest) for n in range(count) for sizes in combinations(shorter, n)]


def test_fitted_sizes_equal_brute_force():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = np.unique(rng.integers(1, 300, rng.integers(1, 10)))
        lengths, count = (
            Distribution(values, rng.dirichlet([0.5] * len(values))),
            rng.integers(1, 6),
        )
        sizes = bucket_optimizer.fit_bucket_sizes(lengths, count)
        min_cost = min(
            compute_padded_mean(lengths, candidate) for candidate in list_size_sets(values, count)
        )
        assert len(sizes) <= count
        assert compute_padded_mean(lengths, sizes) == pytest.approx(min_cost)


def test_fitted_decode_buckets_equal_brute_force_over_all_tiers():
    def compute_cost(buckets):
        return sum(
            weight
            * min(b * s for b, s in buckets if b == find_tier(buckets, batch) and s >= context)
            for (batch, context), weight in zip(
                product(batches, contexts), weights.flat, strict=True
            )
        )

    def find_tier(buckets, batch):
        return min(b for b, _ in buckets if b >= batch)

    rng = np.random.default_rng(0)
    for _ in range(30):
        batches, contexts = np.unique(rng.integers(1, 20, 3)), np.unique(rng.integers(1, 99, 4))
        weights, count = rng.random((len(batches), len(contexts))) ** 4, int(rng.integers(1, 6))
        candidates = (
            [(batch, seq) for batch, seqs in zip(tiers, size_sets, strict=True) for seq in seqs]
            for tiers in list_size_sets(batches, count)
            for size_sets in product(list_size_sets(contexts, count), repeat=len(tiers))
        )
        min_cost = min(compute_cost(buckets) for buckets in candidates if len(buckets) <= count)
        fitted = fit_tiered_buckets(batches, contexts, weights, count)
        assert len(fitted) <= count
        assert compute_cost(fitted) == pytest.approx(min_cost)


def test_downsampling_lengths_adds_almost_no_padding():
    lengths = compute_length_distributions(make_recipe(isl=1024, benchmark={"isl_stdev": 200})).isl
    exact = bucket_optimizer.BucketOptimizer(lengths.lengths, lengths.weights[None, :], 8).costs[
        0, -1
    ]
    assert len(lengths.lengths) > bucket_optimizer.MAX_EXACT_LENGTH_COUNT
    assert compute_padded_mean(
        lengths, bucket_optimizer.fit_bucket_sizes(lengths, 8)
    ) == pytest.approx(exact, rel=1e-3)


def assert_pads_half_as_much_as_powers_of_two(accelerator, **workload):
    lengths = compute_length_distributions(make_recipe(**workload)).isl
    powers_of_two = sorted({max(128, 1 << int(n - 1).bit_length()) for n in lengths.lengths})
    buckets, options = {"max_count": len(powers_of_two)}, {"max_num_tokens": powers_of_two[-1]}
    options |= {"max_batch_size": 1}  # No other request shares the budget, so no prompt is split.
    plan = make_test_plan(accelerator, buckets=buckets, options=options, **workload)
    fitted = compute_padded_mean(lengths, [bucket.seq_len for bucket in plan.buckets.prompt])
    assert fitted - lengths.mean <= (compute_padded_mean(lengths, powers_of_two) - lengths.mean) / 2
    assert plan.expected_padding.prompt == pytest.approx(1 - lengths.mean / fitted, abs=1e-3)


@pytest.mark.parametrize("accelerator", ["cuda", "hpu"])
def test_normal_lengths_are_padded_half_as_much_as_by_powers_of_two(accelerator):
    assert_pads_half_as_much_as_powers_of_two(accelerator, isl=1024, benchmark={"isl_stdev": 200})


@pytest.mark.parametrize("accelerator", ["cuda", "hpu"])
def test_the_azure_trace_is_padded_half_as_much_as_by_powers_of_two(accelerator, reference_data):
    trace = reference_data / "traces/azure_llm_2023_conv_200.csv"
    assert_pads_half_as_much_as_powers_of_two(accelerator, benchmark={"trace": trace})


def test_expected_prompt_padding_counts_each_chunk():
    buckets = {"strategy": "linear", "prompt": {"seq": [128, 128, 256]}}
    plan = make_test_plan(isl=600, buckets=buckets)
    assert plan.expected_padding.prompt == pytest.approx(1 - 600 / (256 + 256 + 128))


@pytest.mark.parametrize("osl_stdev", [0, 30])
def test_expected_decode_padding_agrees_with_a_simulated_closed_loop(osl_stdev):
    benchmark = {"isl_stdev": 60, "osl_stdev": osl_stdev}
    plan = make_test_plan(isl=300, osl=100, concurrency=16, benchmark=benchmark, buckets={})
    distributions, rng = compute_length_distributions(plan.recipe), np.random.default_rng(0)
    unpadded = padded = 0
    for _ in range(10):
        isls, osls = (
            rng.choice(d.lengths, 64, p=d.weights) for d in (distributions.isl, distributions.osl)
        )
        waiting, running = list(zip(isls + 1, isls + osls, strict=True)), []
        while waiting or running:
            while waiting and len(running) < 16:
                running.append(waiting.pop())
            shape = len(running), max(context for context, _ in running)
            unpadded += shape[0] * shape[1]
            padded += find_smallest_bucket(plan.buckets.decode, *shape).token_count
            running = [(context + 1, end) for context, end in running if context + 1 < end]
    assert plan.expected_padding.decode == pytest.approx(1 - unpadded / padded, abs=0.02)
