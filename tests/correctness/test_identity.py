"""Which recipes share a reference, and which are not checked."""

import pytest

from harness.correctness.exemptions import find_exemption
from harness.correctness.identity import compute_model_key, select_max_divergence
from harness.engines.registry import get_adapter
from harness.planning.effective_recipe import resolve_recipe
from harness.planning.engine_flags import PlanInputs
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings

SCENARIO = {"model": "acme/small", "target_isl": 8, "target_osl": 8, "target_concurrency": 2}


def make_inputs(**sections):
    recipe = Recipe.model_validate({"scenario": SCENARIO, "engine": "vllm"} | sections)
    capabilities = get_adapter(recipe.engine, Settings()).capabilities
    return resolve_recipe(PlanInputs(recipe, capabilities), "cuda")[0]


def compute_key(url=None, **sections):
    inputs = make_inputs(**sections)
    return compute_model_key(inputs, inputs.recipe.engine, url)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"scenario": SCENARIO | {"target_isl": 999, "num_gpus": 4, "gpu": "H100"}},
        {"llm_api_options": {"max_batch_size": 4}, "env": {"VLLM_USE_FAST_KERNEL": "1"}},
        {"engine_options": {"vllm": {"hf-overrides": '{"rope_theta": 1}'}}},
    ],
)
def test_workloads_and_tuning_share_the_stored_key(sections):
    assert compute_key(**sections) == "f72d50d658989106"


def test_model_precision_quantization_engine_and_server_have_their_own_keys():
    variants = [
        {},
        {"scenario": SCENARIO | {"model": "acme/large"}},
        {"llm_api_options": {"revision": "v2"}},
        {"llm_api_options": {"dtype": "float16"}},
        {"llm_api_options": {"quantization": "fp8"}},
        {"llm_api_options": {"kv_cache_config": {"dtype": "fp8"}}},
        {"engine": "llamacpp"},
        {"engine": "llamacpp", "engine_options": {"llamacpp": {"m": "q4.gguf"}}},
        {"engine": "llamacpp", "engine_options": {"llamacpp": {"ctk": "q8_0"}}},
        {"benchmark": {"extra_body": {"repetition_penalty": 1.2}}},
        {"output_check": {"reference_name": "yarn"}},
        {"url": "http://127.0.0.1:8000"},
        {"url": "http://127.0.0.1:8000", "benchmark": {"server_name": "staging"}},
    ]
    assert len({compute_key(**sections) for sections in variants}) == len(variants)
    as_flag = compute_key(engine_options={"vllm": {"quantization": "fp8"}})
    assert as_flag == compute_key(llm_api_options={"quantization": "fp8"})
    assert compute_key("http://127.0.0.1:8000") == compute_key("http://localhost:8001")


@pytest.mark.parametrize(
    ("sections", "model_config", "expected_limit"),
    [
        ({}, {}, 0.3),
        ({}, {"quantization_config": {"quant_method": "awq"}}, 0.3),
        ({"llm_api_options": {"quantization": "q4_0"}}, {}, 0.3),
        ({"llm_api_options": {"kv_cache_config": {"dtype": "q8_0"}}}, {}, 0.3),
        ({"llm_api_options": {"kv_cache_config": {"dtype": "q4_0"}}}, {}, 1),
        ({"llm_api_options": {"quantization": "fp8"}}, {}, 1),
        ({}, {"quantization_config": {"quant_method": "mxfp4"}}, 1),
        ({"scenario": SCENARIO | {"model": "acme/small-FP8"}}, {}, 1),
        ({"output_check": {"max_divergence": 0.01}}, {}, 0.01),
    ],
)
def test_coarse_activations_get_a_higher_limit(sections, model_config, expected_limit):
    assert select_max_divergence(make_inputs(**sections), model_config) == expected_limit


SYNTHETIC = {"method": "ngram", "synthetic_acceptance_length": 2.5}
FORCED = "forced speculative acceptance"


@pytest.mark.parametrize(
    ("sections", "expected_reason"),
    [
        ({}, None),
        ({"llm_api_options": {"load_format": "dummy"}}, "dummy weights"),
        ({"engine_options": {"vllm": {"load-format": "dummy"}}}, "dummy weights"),
        ({"engine_options": {"sglang": {"load-format": "dummy"}}}, None),
        ({"env": {"SGLANG_SIMULATE_ACC_LEN": "2.5"}}, FORCED),
        ({"env": {"SGLANG_SIMULATE_ACC_LEN": "-1"}}, None),
        ({"env": {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "0.5"}}, FORCED),
        ({"env": {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "0"}}, None),
        ({"engine_options": {"vllm": {"speculative-config": SYNTHETIC}}}, FORCED),
        ({"env": {"ENABLE_PERFECT_ROUTER": "1"}}, "simulated expert routing"),
        ({"env": {"ENABLE_PERFECT_ROUTER": "", "OTHER": "1"}}, None),
        ({"output_check": {"enabled": False}}, "output_check.enabled is false"),
    ],
)
def test_settings_that_break_the_output_on_purpose_are_exempt(sections, expected_reason):
    assert find_exemption(make_inputs(**sections).recipe) == expected_reason


@pytest.mark.parametrize(
    "command", ["serve --load-format dummy", "env SGLANG_SIMULATE_ACC_LEN=3 x"]
)
def test_a_command_prefix_can_be_exempt(command):
    assert find_exemption(make_inputs().recipe, command.split())


def test_an_inherited_variable_is_exempt_only_by_its_name():
    recipe = make_inputs().recipe
    assert find_exemption(recipe, env={"SGLANG_SIMULATE_ACC_LEN": "3"}) == FORCED
    assert not find_exemption(recipe, env={"CI_COMMIT_MESSAGE": "Fix load_format: dummy"})
