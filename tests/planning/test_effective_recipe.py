import pytest
import yaml
from planned import make_engine_plan, make_launch_config, parse_flags

from harness.errors import InputError
from harness.sizing.preflight import build_deployment


def test_vllms_names_reach_vllm_unchanged():
    options = {
        "enable_prefix_caching": True,
        "kv_cache_dtype": "fp8",
        "gpu_memory_utilization": 0.85,
        "block_size": 32,
        "num_gpu_blocks_override": 1000,
        "max_num_seqs": 33,
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "enable_expert_parallel": True,
        "async_scheduling": True,
        "cudagraph_capture_sizes": [8, 512],
    }
    launch_config = make_launch_config("vllm", options)
    expected_flags = {
        f"--{name.replace('_', '-')}": "" if value is True else str(value)
        for name, value in (options | {"cudagraph_capture_sizes": "8 512"}).items()
    }
    assert parse_flags(launch_config).items() >= expected_flags.items()
    assert (launch_config.notes, make_engine_plan("vllm", options).notes) == ((), ())


def test_vllms_names_are_converted_for_trtllm():
    options = {
        "kv_cache_dtype": "fp8_e4m3",
        "block_size": 32,
        "num_gpu_blocks_override": 101,
        "max_num_seqs": 32,
        "pipeline_parallel_size": 2,
        "enable_expert_parallel": True,
        "cudagraph_capture_sizes": [4, 16],
    }
    launch_config = make_launch_config("trtllm", options, scenario={"num_gpus": 8})
    assert yaml.safe_load(launch_config.files["llm_api_options.yaml"]) == {
        "kv_cache_config": {
            "dtype": "fp8",
            "enable_block_reuse": False,
            "max_tokens": 3200,
            "tokens_per_block": 32,
        },
        "max_batch_size": 16,
        "max_seq_len": 1024,
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "moe_expert_parallel_size": 4,
        "cuda_graph_config": {"batch_sizes": [4, 16], "enable_padding": False},
    }


@pytest.mark.parametrize(
    ("engine", "flag"),
    [("vllm", "--max-num-seqs"), ("sglang", "--max-running-requests"), ("llamacpp", "--parallel")],
)
def test_the_batch_limit_is_multiplied_by_the_pipeline_stages(engine, flag):
    options = {"pipeline_parallel_size": 2, "max_batch_size": 32}
    assert parse_flags(make_launch_config(engine, options))[flag] == "64"
    assert make_engine_plan(engine, options).max_batch_size == 64


@pytest.mark.parametrize(
    ("engine", "engine_options", "expected_limits"),
    [
        (
            "vllm",
            {"max_num_seqs": 16, "--max-num-batched-tokens": "8k", "max-model-len": "8K"},
            (16, 8000, 8192),
        ),
        (
            "sglang",
            {"max-running-requests": "16", "chunked-prefill-size": 700, "context-length": "8Ki"},
            (16, 700, 8192),
        ),
        ("sglang", {"max-prefill-tokens": "9k"}, (4, 999, 900)),
        ("sglang", {"max-prefill-tokens": "9k", "chunked-prefill-size": -1}, (4, 9000, 900)),
        (
            "trtllm",
            {"max_batch_size": 16, "--max_num_tokens": 700, "max_seq_len": 800},
            (16, 700, 800),
        ),
        ("llamacpp", {"np": 16, "-b": 700, "c": 16384}, (16, 700, 1024)),
        ("llamacpp", {"ctx-size": 16384, "kvu": True}, (4, 999, 16384)),
        ("transformers", {"cb-max-batch-tokens": 700, "max-model-len": 800}, (4, 700, 800)),
    ],
)
def test_limits_in_engine_options_reach_the_plan_and_sizing(
    engine, engine_options, expected_limits
):
    options = {"max_batch_size": 4, "max_num_tokens": 999, "max_seq_len": 900}
    plan = make_engine_plan(engine, options, engine_options)
    assert tuple(plan.explicit_limits.values()) == expected_limits
    deployment = build_deployment(plan)
    assert (
        deployment.max_batch_size,
        deployment.max_num_tokens,
        deployment.max_model_len,
    ) == expected_limits


def test_sglangs_totals_are_divided_among_attention_dp_ranks():
    options = {"tensor_parallel_size": 4, "enable_attention_dp": True}
    plan = make_engine_plan(
        "sglang", options, {"max-running-requests": 64, "chunked-prefill-size": 4096}
    )
    assert (plan.max_batch_size, plan.max_num_tokens) == (16, 1024)


def test_llama_cpps_slots_in_the_plan_equal_its_command():
    for options, engine_options in [({"max_batch_size": 512}, None), (None, {"c": 8192})]:
        plan = make_engine_plan("llamacpp", options, engine_options)
        flags = parse_flags(make_launch_config("llamacpp", options, engine_options))
        assert int(flags["--parallel"]) == plan.max_batch_size <= 256
        assert int(flags["--ctx-size"]) == plan.max_batch_size * plan.max_seq_len


def test_a_trtllm_flag_and_its_options_file_agree():
    launch_config = make_launch_config("trtllm", {"max_batch_size": 4}, {"--max_batch_size": 16})
    assert "max_batch_size: 16" in launch_config.files["llm_api_options.yaml"]


@pytest.mark.parametrize("value", [None, "auto"])
def test_a_limit_that_engine_options_omit_is_not_explicit(value):
    assert (
        make_engine_plan(
            "vllm", {"max_seq_len": 900}, {"max-model-len": value}
        ).explicit_limit_names
        == set()
    )


@pytest.mark.parametrize(
    ("engine", "engine_options", "field"),
    [
        ("vllm", {"max-model-len": 600}, "vllm.max-model-len to 640"),
        ("llamacpp", {"c": 4096}, "llamacpp.c to"),
        ("trtllm", {"--max_num_tokens": 256}, "trtllm.--max_num_tokens to 519"),
        (
            "vllm",
            {"no-enable-chunked-prefill": True, "max_num_batched_tokens": 256},
            "vllm.max_num",
        ),
        ("vllm", {"max-num-seqs": "many"}, "vllm.max-num-seqs: should be a valid integer"),
        ("vllm", {"enforce-eager": 3}, "vllm.enforce-eager: should be true or false"),
        ("sglang", {"chunked-prefill-size": 0}, "sglang.chunked-prefill-size: should be greater"),
    ],
)
def test_an_error_names_the_flag_that_set_the_value(engine, engine_options, field):
    with pytest.raises(InputError, match=f"engine_options.{field}") as raised:
        make_engine_plan(engine, native_flags=engine_options).check_coverage()
    assert raised.value.field_path.startswith(f"engine_options.{engine}.")


@pytest.mark.parametrize(
    ("engine", "engine_options", "expected_sizes"),
    [
        ("vllm", {"enforce-eager": True, "cudagraph-capture-sizes": [2]}, None),
        ("vllm", {"cc": '{"cudagraph_mode": "NONE"}'}, None),
        ("vllm", {"-O": 0}, None),
        ("vllm", {"cudagraph_capture_sizes": [2, 512]}, [2, 16]),
        ("vllm", {"compilation_config": {"cudagraph_capture_sizes": [2, 6]}}, [2, 6]),
        ("vllm", {"-cc.decode_cudagraph_capture_request_sizes": [2, 6]}, [2, 6]),
        ("vllm", {"max-cudagraph-capture-size": 4}, [1, 2, 4]),
        ("sglang", {"disable-cuda-graph": True}, None),
        ("sglang", {"disable-decode-cuda-graph": True}, None),
        ("sglang", {"cuda-graph-bs-decode": [2, 6]}, [2, 6]),
        ("sglang", {"cuda-graph-max-bs": 4}, [1, 2, 4]),
        ("trtllm", {"cuda_graph_config": None}, None),
        ("trtllm", {"cuda_graph_config": {"batch_sizes": [2, 6]}}, [2, 6]),
        ("trtllm", {"cuda_graph_config": {"max_batch_size": 3}}, [1, 2, 3]),
        ("transformers", {"no-cb-use-cuda-graph": True}, None),
    ],
)
def test_graph_flags_replace_the_planned_sizes(engine, engine_options, expected_sizes):
    options = {"max_batch_size": 16, "cuda_graph_config": {"batch_sizes": [13]}}
    plan = make_engine_plan(engine, options, engine_options)
    assert plan.to_dict()["cuda_graph_batch_sizes"] == expected_sizes
    launch_config = make_launch_config(engine, options, engine_options)
    assert "13" not in str((launch_config.command, launch_config.files))


def test_a_flag_enables_the_graphs_that_the_recipe_disables():
    arguments = ("vllm", {"cuda_graph_config": None}, {"enforce-eager": False})
    assert make_engine_plan(*arguments).graphs
    assert "--enforce-eager" not in parse_flags(make_launch_config(*arguments))


def test_deepep_does_not_change_a_batch_limit_that_a_flag_sets():
    options = {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2}
    plan = make_engine_plan("vllm", options, {"max-num-seqs": 5})
    assert (plan.max_batch_size, plan.graphs.sizes) == (5, (2, 4))


@pytest.mark.parametrize(
    ("engine", "engine_options"),
    [
        ("vllm", {"enable-prefix-caching": True}),
        ("vllm", {"enable-prefix-caching": None}),
        ("sglang", {"disable-radix-cache": False}),
        ("trtllm", {"kv_cache_config": {"enable_block_reuse": True}}),
        ("llamacpp", {"cache-prompt": True}),
    ],
)
def test_prefix_caching_flags_reach_the_plan(engine, engine_options):
    options = make_engine_plan(engine, native_flags=engine_options).recipe.llm_api_options
    assert options.kv_cache_config.enable_block_reuse


@pytest.mark.parametrize(
    ("engine", "engine_options"),
    [
        ("vllm", {"sc.num_speculative_tokens": 3}),
        ("sglang", {"speculative-algorithm": "EAGLE3", "speculative-num-draft-tokens": 4}),
        ("trtllm", {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 3}}),
        ("llamacpp", {"spec-type": "ngram-mod", "spec-draft-n-max": 3}),
    ],
)
def test_draft_token_flags_count_against_the_budget(engine, engine_options):
    assert make_engine_plan(engine, native_flags=engine_options).tokens_per_request == 4


def test_an_invalid_flag_is_reported_with_its_file_and_line(cli, tmp_path):
    (tmp_path / "r.yaml").write_text(
        "scenario: {model: org/model, target_isl: 8, target_osl: 8, target_concurrency: 1}\n"
        "engine: vllm\nengine_options:\n  vllm:\n    max-num-seqs: 0\n"
    )
    assert "r.yaml:5: engine_options.vllm.max-num-seqs: " in cli("plan", "--recipe", "r.yaml").err
