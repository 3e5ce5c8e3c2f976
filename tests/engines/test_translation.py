import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from planned import make_engine_plan, make_launch_config, parse_flags

from harness.engines.adapter import LaunchTarget
from harness.engines.endpoint import Endpoint
from harness.engines.registry import BUILTIN_ADAPTERS
from harness.errors import InputError
from harness.load.encoding import build_request_encoder

GOLDEN = yaml.safe_load(Path(__file__).with_name("launches.yaml").read_text())
CLI_ENGINES = ["vllm", "trtllm", "sglang", "llamacpp", "transformers"]
DECODE_SIZES = "decode_cudagraph_capture_request_sizes"
SPECULATION = {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 3}}


def read_trtllm_options(launch_config):
    return yaml.safe_load(launch_config.files["llm_api_options.yaml"])


@pytest.mark.parametrize(
    "golden",
    GOLDEN["launches"],
    ids=lambda golden: "{engine}-{version}-{accelerator}-{recipe}".format(**golden),
)
def test_launch_configs_equal_the_golden_file(golden, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    adapter, accelerator = BUILTIN_ADAPTERS[golden["engine"]], golden["accelerator"]
    plan = make_engine_plan(
        adapter.name, accelerator=accelerator, **GOLDEN["recipes"][golden["recipe"]]
    )
    launch_config = adapter.build_launch_config(
        plan, LaunchTarget(adapter.default_command, accelerator, golden["version"])
    )
    assert list(launch_config.command) == golden["command"].split()
    assert launch_config.env == golden.get("env", {})
    assert launch_config.files == golden.get("files", {})


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ("vllm", {"tensor_parallel_size": 8, "moe_expert_parallel_size": 2}, "all 8 ranks"),
        ("vllm", {"tensor_parallel_size": 4, "moe_tensor_parallel_size": 2}, "moe_tensor_par"),
        ("vllm", SPECULATION, "requires speculative-config"),
        ("vllm", {"max_beam_width": 4}, "max_beam_width is 4"),
        ("sglang", SPECULATION, "requires speculative-algorithm"),
        ("sglang", {"context_parallel_size": 2}, "context_parallel_size is 2"),
        ("trtllm", {"speculative_config": {"method": "mtp"}}, "has vLLM's keys"),
        ("trtllm", {"quantization": "fp8"}, "quantized scenario.model"),
        ("llamacpp", {"load_format": "dummy"}, "load_format is dummy"),
        ("llamacpp", {"quantization": "fp8"}, "q8_0"),
        ("llamacpp", {"kv_cache_config": {"dtype": "fp8"}}, "kv_cache_config.dtype is fp8"),
        ("llamacpp", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, "not both"),
        ("transformers", {"tensor_parallel_size": 2}, "tensor_parallel_size is 2"),
        ("transformers", {"quantization": "awq"}, "bnb-4bit"),
    ],
)
def test_an_option_that_changes_what_is_measured_is_never_dropped(engine, options, message):
    with pytest.raises(InputError, match=message):
        make_launch_config(engine, options)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp", "transformers"])
def test_an_option_of_another_engine_is_noted_as_not_applied(engine):
    launch_config = make_launch_config(
        engine, {"num_postprocess_workers": 4, "pipeline_parallel_size": 1}
    )
    assert launch_config == make_launch_config(engine)
    assert [note.partition(":")[0] for note in launch_config.notes] == [
        f"num_postprocess_workers is not applied on {engine}"
    ]
    assert launch_config.notes[0].endswith(f"set that under engine_options.{engine}.")


@pytest.mark.parametrize("engine", CLI_ENGINES)
@pytest.mark.parametrize("accelerator", ["cuda", None])
def test_a_minimal_recipe_has_no_notes_and_disables_telemetry(engine, accelerator):
    launch_config = make_launch_config(engine, accelerator=accelerator)
    assert launch_config.notes == ()
    assert launch_config.env["DO_NOT_TRACK"] == "1"
    assert "trust" not in str(launch_config)


def test_graph_options_without_cuda_are_noted_and_do_not_turn_compilation_off():
    launch_config = make_launch_config(
        "vllm", {"cuda_graph_config": {"batch_sizes": [8]}}, accelerator=None
    )
    assert not {"--enforce-eager", "--cudagraph-capture-sizes"} & parse_flags(launch_config).keys()
    assert "no CUDA device" in launch_config.notes[0]


@pytest.mark.parametrize("key", ["max_num_seqs", "max-num-seqs", "--max-num-seqs"])
def test_engine_options_override_options_in_any_spelling(key):
    arguments = ("vllm", {"max_batch_size": 16}, {key: 32})
    assert parse_flags(make_launch_config(*arguments))["--max-num-seqs"] == "32"
    assert make_engine_plan(*arguments).notes == (
        f"engine_options.vllm.{key} overrides max_batch_size.",
    )


def test_engine_options_of_every_type_become_arguments():
    native_flags = {
        "enable_prefix_caching": True,
        "no-enable-prompt-tokens-details": True,
        "max-model-len": None,
        "-cc.custom_ops": '["all"]',
        "hf-overrides": {"rope_theta": 5},
        "allowed-media-domains": ["a", "b c"],
        "seed": 0,
    }
    assert parse_flags(make_launch_config("vllm", native_flags=native_flags)) == {
        "--enable-prefix-caching": "",
        "--no-enable-prompt-tokens-details": "",
        "--compilation-config.custom_ops": '["all"]',
        "--hf-overrides": '{"rope_theta": 5}',
        "--allowed-media-domains": "a b c",
        "--seed": "0",
        "--host": "127.0.0.1",
        "--port": "<port>",
    }


def test_llama_cpp_accepts_short_flags_and_yaml_booleans():
    flags = parse_flags(
        make_launch_config(
            "llamacpp", native_flags={"np": 2, "-ngl": 10, "fa": True, "no-webui": False}
        )
    )
    assert (flags["--parallel"], flags["--ctx-size"]) == ("2", "2048")
    assert (flags["--n-gpu-layers"], flags["--flash-attn"], flags["--webui"]) == ("10", "on", "")


@pytest.mark.parametrize("engine", CLI_ENGINES)
@pytest.mark.parametrize("key", ["host", "--port", "host=0.0.0.0", "--port 80"])
def test_engine_options_cannot_change_the_server_address(engine, key):
    with pytest.raises(InputError, match=f"engine_options.{engine}"):
        make_launch_config(engine, native_flags={key: True})


@pytest.mark.parametrize("engine", CLI_ENGINES)
def test_host_and_port_are_the_last_arguments(engine):
    command = make_launch_config(engine, native_flags={"--hos": "0.0.0.0"}).command
    assert command[-4:] == ("--host", "127.0.0.1", "--port", "<port>")


@pytest.mark.parametrize(
    ("engine", "native_flags"),
    [
        ("vllm", {"tp": 2}),
        ("vllm", {"dp": "x"}),
        ("sglang", {"dp": 2}),
        ("trtllm", {"--tp_size": 2}),
    ],
)
def test_engine_options_cannot_change_the_world_size(engine, native_flags):
    with pytest.raises(InputError, match=r"scenario\.num_gpus"):
        make_launch_config(engine, native_flags=native_flags)


def test_engine_options_may_change_the_parallel_layout():
    launch_config = make_launch_config(
        "vllm", native_flags={"tp": 2, "dp": 2}, scenario={"num_gpus": 4}
    )
    assert (parse_flags(launch_config)["--tensor-parallel-size"], launch_config.num_gpus) == (
        "2",
        4,
    )


def build_flags(engine, version, *arguments, **sections):
    adapter = BUILTIN_ADAPTERS[engine]
    plan = make_engine_plan(engine, *arguments, **sections)
    return parse_flags(
        adapter.build_launch_config(plan, LaunchTarget(adapter.default_command, "cuda", version))
    )


@pytest.mark.parametrize(
    ("options", "engine_options"),
    [
        (SPECULATION, {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}),
        (SPECULATION, {"spec-method": "mtp", "spec-tokens": 3}),
        ({}, {"sc": '{"method": "mtp", "num_speculative_tokens": 3}'}),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}, None),
    ],
)
def test_vllm_speculation_uses_native_flags_and_counts_graph_sizes_in_tokens(
    options, engine_options
):
    options = options | {"max_batch_size": 4, "cuda_graph_config": {"batch_sizes": [1, 4]}}
    flags = build_flags("vllm", "0.26.0", options, engine_options)
    assert flags["--cudagraph-capture-sizes"] == "4 16 24 32"
    assert "mtp" in flags.get("--speculative-config", flags.get("--spec-method"))


@pytest.mark.parametrize(
    ("version", "sizes", "flag", "expected_value"),
    [
        ("0.26.0", [4, 8], "--cudagraph-capture-sizes", "4 8 16 24 32"),
        ("0.33.0", [2, 4], "--cudagraph-capture-sizes", "2 4"),  # Batches of 8 get no graph.
        ("0.34.0", [4, 8], f"--compilation-config.{DECODE_SIZES}", "[4, 8]"),
    ],
)
def test_planned_graph_sizes_keep_vllms_prefill_graphs(version, sizes, flag, expected_value):
    options = {"max_batch_size": 16, "cuda_graph_config": {"batch_sizes": sizes}}
    flags = build_flags("vllm", version, options)
    assert {name: flags[name] for name in flags if "cudagraph" in name} == {flag: expected_value}


def test_planned_graph_sizes_are_merged_into_the_users_compilation_config():
    options = {"cuda_graph_config": {"batch_sizes": [8]}}
    flags = build_flags("vllm", "0.36.0", options, {"cc": '{"mode": 3}'})
    assert json.loads(flags.pop("--compilation-config")) == {"mode": 3, DECODE_SIZES: [8]}
    assert "compilation" not in str(flags)


@pytest.mark.parametrize(
    ("version", "flag"),
    [
        ("0.5.13", "--cuda-graph-bs"),
        ("0.5.14", "--cuda-graph-bs-decode"),
        ("0.5.20", "--cuda-graph-bs-decode"),
    ],
)
def test_sglangs_graph_size_flag_follows_its_version(version, flag):
    assert build_flags("sglang", version, {"cuda_graph_config": {"batch_sizes": [8]}})[flag] == "8"


def test_trtllms_metrics_stay_off_unless_the_recipe_enables_them():
    options = {"return_perf_metrics": True, "enable_iter_perf_stats": True}
    assert read_trtllm_options(make_launch_config("trtllm")).keys().isdisjoint(options)
    assert read_trtllm_options(make_launch_config("trtllm", options)).items() >= options.items()


@pytest.mark.parametrize(("api", "prompt_field"), [("completions", "prompt"), ("chat", "messages")])
def test_requests_have_only_fields_that_trtllm_accepts(api, prompt_field):
    """Its request models forbid extra fields, and only the chat model has cache_salt."""
    adapter = BUILTIN_ADAPTERS["trtllm"]
    endpoint = Endpoint("http://127.0.0.1:1", "org/model", adapter.dialect)
    encode = build_request_encoder(
        endpoint.add_request_fields(
            adapter.build_cache_bypass_fields(make_engine_plan("trtllm").recipe)
        ),
        api,
    )
    body = json.loads(
        encode(SimpleNamespace(prompt="a", output_tokens=4)).partition(b"\r\n\r\n")[2]
    )
    assert body.pop("stream_options") == {"include_usage": True}
    assert body.keys() == {
        "model",
        "max_tokens",
        "temperature",
        "stream",
        "ignore_eos",
        prompt_field,
    }


def test_trtllm_receives_passthrough_options_unchanged():
    options = SPECULATION | {
        "moe_config": {"backend": "TRTLLM", "load_balancer": None},
        "torch_compile_config": None,
        "env_overrides": {"TRTLLM_ENABLE_PDL": 1},
    }
    assert read_trtllm_options(make_launch_config("trtllm", options)).items() >= options.items()


def test_trtllm_engine_options_merge_into_its_file_unless_they_have_dashes():
    native_flags = {
        "kv_cache_config": {"dtype": "fp8"},
        "backend": "_autodeploy",
        "--log_level": "debug",
    }
    launch_config = make_launch_config(
        "trtllm", {"kv_cache_free_gpu_memory_fraction": 0.5, "dtype": "auto"}, native_flags
    )
    assert read_trtllm_options(launch_config)["kv_cache_config"] == {
        "enable_block_reuse": False,
        "free_gpu_memory_fraction": 0.5,
        "dtype": "fp8",
    }
    flags = parse_flags(launch_config)
    assert (flags["--backend"], flags["--log_level"]) == ("_autodeploy", "debug")


def test_trtllm_gets_fitted_graph_sizes_as_a_list():
    graphs = read_trtllm_options(
        make_launch_config("trtllm", {"cuda_graph_config": {"strategy": "fitted"}})
    )
    assert graphs["cuda_graph_config"].keys() == {"batch_sizes", "enable_padding"}


def test_nvidias_reference_configs_reach_trtllm_unchanged(reference_data):
    files = sorted((reference_data / "tensorrt-llm/examples/configs").rglob("*.yaml"))
    configs = [yaml.safe_load(file.read_text()) for file in files if "lookup" not in file.name]
    assert configs
    for options in configs:
        file_options = read_trtllm_options(
            make_launch_config("trtllm", options, scenario={"target_concurrency": 1})
        )
        cache = options.pop("kv_cache_config", {})
        if fraction := options.pop("kv_cache_free_gpu_memory_fraction", None):
            cache["free_gpu_memory_fraction"] = fraction
        options.pop("cuda_graph_config", None)  # The planner's tests cover it.
        options.pop("backend", None)  # A flag.
        assert file_options.items() >= options.items()
        assert file_options["kv_cache_config"] == {"enable_block_reuse": False} | cache


def test_transformers_rejects_a_shared_prefix_without_block_reuse():
    benchmark = {"shared_prefix": 256}
    with pytest.raises(InputError, match="enable_block_reuse"):
        make_launch_config("transformers", benchmark=benchmark)
    make_launch_config(
        "transformers", {"kv_cache_config": {"enable_block_reuse": True}}, benchmark=benchmark
    )


def test_a_configured_gguf_file_is_not_converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        parse_flags(make_launch_config("llamacpp", native_flags={"m": "a.gguf"}))["--model"]
        == f"{tmp_path}/a.gguf"
    )
    hub_flags = parse_flags(
        make_launch_config("llamacpp", native_flags={"hf": "org/model-GGUF:Q4_K_M"})
    )
    assert not {"--model", "--offline"} & hub_flags.keys()
    with pytest.raises(InputError, match="has its own precision"):
        make_launch_config("llamacpp", {"dtype": "bfloat16"}, {"model": "a.gguf"})
    with pytest.raises(InputError, match="no such GGUF file"):
        BUILTIN_ADAPTERS["llamacpp"].prepare_launch(
            make_engine_plan("llamacpp", native_flags={"model": "a.gguf"})
        )


def test_gaudi_buckets_stay_within_the_limits_that_the_engine_filters_by():
    options = {"max_num_tokens": 1024, "max_seq_len": 700, "enable_chunked_prefill": False}
    launch_config = make_launch_config(
        "vllm", options, accelerator="hpu", buckets={"strategy": "linear"}
    )
    shapes = [
        yaml.safe_load(f"[{line[1:-1]}]")
        for line in launch_config.files["buckets.txt"].splitlines()
    ]
    prompt = [shape for shape in shapes if shape[1] > 1]
    assert 0 < len(prompt) < len(shapes)
    assert parse_flags(launch_config)["--max-model-len"] == "768"
    assert all(
        batch * query <= 1024 and query <= 768 and not context for batch, query, context in prompt
    )
    max_batch = int(launch_config.env["VLLM_PROMPT_BS_BUCKET_MAX"])
    assert [max_batch, max(query for _, query, _ in prompt), 0] in prompt
