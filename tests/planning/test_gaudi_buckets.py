import itertools
import math
import random
from pathlib import Path

import pytest
import yaml
from gaudi_simulator import GaudiSimulator, SimulatedRequest
from planned import make_recipe, make_test_plan, parse_flags

from harness.embedded.config import EngineConfig
from harness.embedded.scheduler import Scheduler, SequenceState
from harness.engines.launch import build_launch_config
from harness.engines.registry import get_adapter
from harness.errors import InputError
from harness.planning import prefill
from harness.planning.engine_flags import PlanInputs
from harness.planning.limits import PlanLimits
from harness.planning.plan import find_smallest_bucket
from harness.planning.planner import build_plan
from harness.planning.step_model import DecodeStepModel
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings
from harness.workload.lengths import compute_length_distributions, sample_lengths
from harness.workload.workload import compute_synthetic_count

RECIPES = Path(__file__).parents[2] / "recipes"
LINEAR = {"strategy": "linear"}
PREFIX_CACHING = {"kv_cache_config": {"enable_block_reuse": True}}


def plan_gaudi(isl, osl, concurrency, **sections):
    return make_test_plan(
        "hpu", isl=isl, osl=osl, concurrency=concurrency, engine="vllm", **sections
    )


def make_gaudi_launch(plan):
    return build_launch_config(plan, Settings(), "hpu", probe=False)


def simulate_round(plan, steps_between_arrivals=0, **options):
    """Run the recipe's requests. The simulator raises on any bucket that is not warmed up."""
    recipe, generator, arrival_step, requests = plan.recipe, random.Random(0), 0, []
    for lengths in sample_lengths(
        recipe, compute_length_distributions(recipe), compute_synthetic_count(recipe)
    ):
        requests.append(SimulatedRequest(*lengths, arrival_step))
        arrival_step += generator.expovariate(1) * steps_between_arrivals
    simulator = GaudiSimulator(make_gaudi_launch(plan))
    simulator.run_round(requests, recipe.concurrency or math.inf, **options)
    return simulator


@pytest.mark.parametrize("client_delay_steps", [0, 2])
@pytest.mark.parametrize("name", ["llama-8b-gaudi3-1k1k", "llama-8b-gaudi3-8k1k"])
def test_shipped_recipes_pad_prefill_by_under_two_percent(name, client_delay_steps):
    recipe = Recipe.model_validate(yaml.safe_load((RECIPES / f"{name}.yaml").read_text()))
    plan = build_plan(
        recipe,
        compute_length_distributions(recipe),
        get_adapter(recipe.engine, Settings()).capabilities,
        "hpu",
    )
    simulator = simulate_round(plan, client_delay_steps=client_delay_steps)
    assert simulator.padded_tokens / simulator.real_tokens < 1.02
    assert plan.expected_padding.prompt == pytest.approx(simulator.padding_fraction, abs=0.003)
    assert simulator.warmed_buckets == set(simulator.listed_buckets)


@pytest.mark.parametrize(
    ("isl", "concurrency", "sections", "max_ratio"),
    [
        (1024, 32, {}, 1.07),
        (2048, 32, {}, 1.07),
        (128, 128, {}, 1.07),
        (1024, 32, {"benchmark": {"isl_stdev": 200, "osl_stdev": 10}}, 1.09),
        (4000, 16, {"benchmark": {"isl_range": [100, 8000]}}, 1.05),
        (5000, 1, {}, 1.03),
        (20000, 8, {}, 1.01),
        (16640, 8, {"options": {"max_num_tokens": 16384}}, 1.03),
        (1024, 32, {"options": {"enable_chunked_prefill": False}}, 1),
    ],
)
def test_default_buckets_hold_split_prompts(isl, concurrency, sections, max_ratio):
    plan = plan_gaudi(isl, 48, concurrency, **sections)
    simulator = simulate_round(plan, client_delay_steps=1)
    assert simulator.padded_tokens / simulator.real_tokens <= max_ratio
    assert plan.expected_padding.prompt == pytest.approx(simulator.padding_fraction, abs=0.015)


@pytest.mark.parametrize("steps_between_arrivals", [0.2, 3, 100])
@pytest.mark.parametrize("isl", [1024, 2048, 5120])
def test_an_open_loop_pads_at_most_as_predicted_at_any_load(isl, steps_between_arrivals):
    plan = plan_gaudi(isl, 48, 32, benchmark={"rate": 5})
    padding_fraction = simulate_round(plan, steps_between_arrivals).padding_fraction
    assert padding_fraction - 0.005 < plan.expected_padding.prompt < 0.06


def test_buckets_fit_the_tokens_after_a_cached_prefix():
    plan = plan_gaudi(4096, 32, 8, options=PREFIX_CACHING, benchmark={"shared_prefix": 3900})
    assert simulate_round(plan, cached_tokens=3840).padding_fraction == 0
    assert plan.expected_padding.prompt == 0


def test_expected_padding_counts_both_passes_of_a_split_prompt():
    options, buckets = {"max_num_tokens": 8192}, {"max_count": 1}
    plan = plan_gaudi(8192, 256, 32, options=options, buckets=buckets)
    assert plan.expected_padding.prompt == pytest.approx(0.5, abs=0.01)


def test_expected_padding_counts_batched_prompts():
    plan = plan_gaudi(600, 48, 32, buckets=LINEAR, benchmark={"isl_stdev": 100})
    padding_fraction = simulate_round(plan).padding_fraction
    assert padding_fraction > 0.2
    assert plan.expected_padding.prompt == pytest.approx(padding_fraction, abs=0.04)


def test_short_prompts_of_one_length_are_batched():
    plan = plan_gaudi(128, 128, 64)
    assert make_gaudi_launch(plan).env["VLLM_PROMPT_BS_BUCKET_MAX"] == "8"
    assert plan.buckets.prompt == tuple((batch, 128) for batch in range(1, 9))
    assert plan.notes == ()


def test_gaudi_buckets_depend_on_neither_the_seed_nor_the_number_of_requests():
    benchmarks = [{"isl_stdev": 300, "seed": n, "num_requests": 10**n} for n in (1, 3)]
    assert len({plan_gaudi(2000, 32, 16, benchmark=b).buckets for b in benchmarks}) == 1


def test_the_planner_simulates_a_bounded_number_of_chunks():
    recipe = make_recipe(10**6, 32, 4096, engine="vllm")
    inputs = PlanInputs(recipe, get_adapter("vllm", Settings()).capabilities)
    step_model = DecodeStepModel(compute_length_distributions(recipe), 16, False)
    steps = prefill.simulate_prefill(inputs, step_model, PlanLimits(16, 16, 2**20, frozenset(), 1))
    assert len(steps) == prefill.MAX_SIMULATED_CHUNKS


def generate_random_plans(count):
    generator = random.Random(0)
    while count:
        isl, osl = generator.randint(1, generator.choice([200, 3000])), generator.randint(1, 300)
        osl = generator.choice([1, 2, osl])
        batch_axis = generator.choice([None, [2, 4, 16], [1, 3, 7]])
        seq_axis = generator.choice([None, [1, 256, 4096], [100, 300, 3000]])
        linear = LINEAR | {"prompt": {"batch": batch_axis, "seq": seq_axis}}
        linear |= {"decode": {"seq": [128, 512, 4096]}}
        options = {
            "max_num_tokens": generator.choice([None, generator.randint(128, 9000)]),
            "max_seq_len": generator.choice([None, isl + osl]),
            "max_batch_size": generator.choice([None, 3]),
            "enable_chunked_prefill": generator.choice([None, None, False]),
        }
        try:
            plan = plan_gaudi(
                isl,
                osl,
                generator.choice([1, 2, 5, 16]),
                options=options | generator.choice([{}, PREFIX_CACHING]),
                benchmark={"isl_range": [generator.choice([1, isl]), isl], "num_requests": 20},
                buckets=generator.choice([linear, {"max_count": generator.randint(1, 20)}]),
            )
            plan.check_coverage()
        except InputError:
            continue
        count -= 1
        yield plan


def test_every_listed_bucket_is_warmed_up_and_every_reachable_step_has_one():
    for plan in generate_random_plans(120):
        simulator = simulate_round(plan, client_delay_steps=1)
        assert simulator.warmed_buckets == set(simulator.listed_buckets)
        # After a preemption, the prefill includes the output so far.
        lengths = compute_length_distributions(plan.recipe)
        is_preemptible = plan.recipe.concurrency > 1
        longest = lengths.max_sequence_length - 1 if is_preemptible else lengths.isl.max_length
        limit = min(longest, simulator.token_budget)
        edges = {query + offset for _, query, _ in simulator.buckets for offset in (0, 1)}
        for query in {min(edge, limit) for edge in edges}:
            simulator.run_prefill([(query, 0)] + [(1, 0)] * (simulator.max_prompt_batch - 1))
            if simulator.uses_chunked_prefill:
                for context in (*range(0, longest - query, 128), longest - query):
                    simulator.run_prefill([(query, context)])


@pytest.mark.parametrize("concurrency", [1, 8])
def test_linear_buckets_shorter_than_a_chunk_are_rejected(concurrency):
    with pytest.raises(InputError, match=r"holds 1 x 1500 .*Extend the axes of buckets\.prompt"):
        plan_gaudi(1500, 32, concurrency, buckets=LINEAR).check_coverage()
    buckets = LINEAR | {"prompt": {"seq": [128, 128, 1536]}}
    plan = plan_gaudi(1500, 32, concurrency, buckets=buckets)
    assert plan.coverage_errors == ()
    assert simulate_round(plan).real_tokens == 128 * 1500


def test_linear_buckets_need_only_hold_the_token_budget():
    buckets = LINEAR | {"decode": {"seq": [128, 128, 1024]}}
    plan = plan_gaudi(1500, 1, 1, buckets=buckets, options={"max_num_tokens": 1024})
    assert plan.coverage_errors == ()
    assert simulate_round(plan).padded_tokens == 128 * (1024 + 512)


def test_rounding_the_context_does_not_exceed_an_unchunked_budget():
    options = {"max_num_tokens": 700, "max_seq_len": 700, "enable_chunked_prefill": False}
    plan = plan_gaudi(600, 32, 4, options=options)
    assert parse_flags(make_gaudi_launch(plan))["--max-model-len"] == "700"


@pytest.mark.parametrize(
    "sections", [{"options": {"block_size": 64}}, {"engine_options": {"vllm": {"block-size": 64}}}]
)
def test_another_block_size_is_rejected(sections):
    with pytest.raises(InputError, match="is 64, but Gaudi buckets are planned in blocks of 128"):
        make_gaudi_launch(plan_gaudi(600, 32, 4, **sections))


@pytest.mark.parametrize("isl", [700, 2048, 2500])
def test_the_embedded_scheduler_does_not_split_at_the_remaining_budget(isl):
    plan = make_test_plan(isl=isl, osl=8, concurrency=4, buckets={})
    limits = plan.max_batch_size, plan.max_num_tokens, plan.max_seq_len
    scheduler = Scheduler(EngineConfig("model", *limits, prompt_buckets=plan.buckets.prompt), 2**20)
    computed_tokens = 0
    for step_index in itertools.count():
        if step_index in (0, 1, 4, 6):  # The last two arrive while others decode.
            scheduler.waiting.append(SequenceState([0] * isl, 8, frozenset()))
        if not (chunks := scheduler.schedule_step()):
            break
        if chunks[0].sequence.remaining_prompt_tokens:
            width = max(chunk.width for chunk in chunks)
            computed_tokens += find_smallest_bucket(
                plan.buckets.prompt, len(chunks), width
            ).token_count
        for sequence, _, end in chunks:
            sequence.computed_tokens = end
            if not sequence.remaining_prompt_tokens:
                sequence.append_token(0)
    assert computed_tokens == 4 * isl
    assert plan.expected_padding.prompt == pytest.approx(0)
