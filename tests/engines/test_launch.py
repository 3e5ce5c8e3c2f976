import json
import sys

import pytest
from planned import make_engine_plan, parse_flags

from harness.engines.adapter import ReportedConfig
from harness.engines.launch import build_launch_config
from harness.engines.mismatches import find_config_mismatches
from harness.engines.registry import BUILTIN_ADAPTERS
from harness.errors import EngineError
from harness.spec.settings import Settings


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def build_with_prefix(engine, prefix, root, *arguments, probe=True, **sections):
    settings = Settings(root=root, engines={engine: tuple(prefix.split())})
    return build_launch_config(
        make_engine_plan(engine, *arguments, **sections), settings, "cuda", probe=probe
    )


def test_missing_engine_error_explains_installation_and_configuration(tmp_path):
    with pytest.raises(EngineError, match=r"pip install vllm.*recipebench_engines = vllm = "):
        build_with_prefix("vllm", "venv/bin/vllm", tmp_path)


def test_prefix_paths_are_relative_to_the_configuration_file(tmp_path):
    run, image = write_script(tmp_path / "bin/run", ""), write_script(tmp_path / "vllm.sif", "")
    (tmp_path / "vllm").mkdir()
    command = build_with_prefix("vllm", "bin/run exec vllm.sif vllm serve", tmp_path).command
    assert command[:6] == (str(run), "exec", str(image), "vllm", "serve", "org/model")


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("./models", "{root}/models"),
        ("../{name}/models", "{root}/../{name}/models"),
        ("--config=./engine.yaml", "--config={root}/engine.yaml"),
        ("--cache-dir=./models", "--cache-dir={root}/models"),
        ("--cache-dir=~/models", "--cache-dir={root}/models"),
        ("./missing", "./missing"),
        ("--config=./missing", "--config=./missing"),
        ("--name=models", "--name=models"),
        ("--name=", "--name="),
        pytest.param("x" * 300, "x" * 300, id="longer-than-a-file-name"),
    ],
)
def test_relative_prefix_arguments_are_resolved_if_they_exist(
    tmp_path, monkeypatch, argument, expected
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "models").mkdir()
    (tmp_path / "engine.yaml").touch()
    prefix = f"run {argument.format(name=tmp_path.name)} vllm"
    command = build_with_prefix("vllm", prefix, tmp_path, probe=False).command
    assert command[1] == expected.format(root=tmp_path, name=tmp_path.name)


def test_env_placeholder_expands_to_names_without_values(tmp_path):
    env = {"MY_TOKEN": "secret-value", "VLLM_HOST_IP": "::1"}
    config = build_with_prefix(
        "vllm", "docker run <env> image vllm", tmp_path, probe=False, env=env
    )
    env_arguments = config.command[2 : config.command.index("image")]
    assert set(env_arguments[::2]) == {"--env"}
    assert set(env_arguments[1::2]) >= {*config.env, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}
    assert config.env.items() >= env.items()
    assert "secret-value" not in str(config.command)


@pytest.mark.parametrize(
    ("output", "flag"),
    [
        ("sglang version: 1.0.1", "--disable-decode-cuda-graph"),
        ("sglang version: 0.5.9", "--disable-cuda-graph"),
        ("error: argument subcommand: invalid choice: 'version'", "--disable-cuda-graph"),
        ("usage: launch_server.py [--attn-dp-size N]", "--disable-decode-cuda-graph"),
    ],
)
def test_sglang_version_is_queried_once_and_selects_the_flags(tmp_path, output, flag):
    write_script(tmp_path / "sglang", f'echo "$@" >> {tmp_path}/calls; echo "{output}" >&2')
    no_graphs = {"cuda_graph_config": None}
    build_with_prefix("sglang", "./sglang", tmp_path, no_graphs, probe=False)
    assert not (tmp_path / "calls").exists()
    for _ in range(2):
        assert flag in parse_flags(build_with_prefix("sglang", "./sglang", tmp_path, no_graphs))
    assert (tmp_path / "calls").read_text() == "version\n"


GRAPH_SIZES = {"cuda_graph_config": {"batch_sizes": [8]}}


@pytest.mark.parametrize(
    ("output", "has_decode_flag"),
    [("INFO 01-08 Detected platform\n0.26.0+cu129", False), ("0.36.0", True), ("Killed", False)],
)
def test_vllm_version_is_queried_once_and_only_for_graph_sizes(tmp_path, output, has_decode_flag):
    write_script(tmp_path / "run", f'echo "$@" >> {tmp_path}/calls; echo "{output}"')
    build_with_prefix("vllm", "./run image vllm", tmp_path)
    assert not (tmp_path / "calls").exists()
    for _ in range(2):
        flags = parse_flags(build_with_prefix("vllm", "./run image vllm", tmp_path, GRAPH_SIZES))
        assert ("--cudagraph-capture-sizes" not in flags) == has_decode_flag
    assert (tmp_path / "calls").read_text() == "image vllm --version\n"


def test_an_installed_packages_version_is_read_without_running_it(tmp_path):
    write_script(tmp_path / "bin/vllm", f"touch {tmp_path}/calls")
    metadata = tmp_path / "lib/python3.12/site-packages/vllm-0.26.0.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: vllm\nVersion: 0.26.0\n")
    assert build_with_prefix("vllm", "bin/vllm", tmp_path, GRAPH_SIZES).version == "0.26.0"
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(
    "log",
    [
        "'cudagraph_capture_sizes': [8, 16, 24]",
        "'decode_cudagraph_capture_request_sizes': [8], 'cudagraph_capture_sizes': [1, 8, 16]",
    ],
)
def test_vllm_prefill_graph_sizes_are_not_a_mismatch(log):
    reported = BUILTIN_ADAPTERS["vllm"].read_reported_config({}.get, f"device_config=cuda, {log}")
    assert reported.properties["cuda_graph_batch_sizes"][0] == 8
    assert find_config_mismatches(make_engine_plan("vllm", GRAPH_SIZES), reported) == []


def test_sglangs_module_takes_no_subcommand(tmp_path):
    command = build_with_prefix(
        "sglang", "python -m sglang.launch_server", tmp_path, probe=False
    ).command
    assert command[2:4] == ("sglang.launch_server", "--model-path")


def test_executable_next_to_python_is_found_without_path(tmp_path, monkeypatch):
    executable = write_script(tmp_path / "bin/trtllm-serve", "")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    assert build_launch_config(make_engine_plan("trtllm"), Settings(), "cuda").command[0] == str(
        executable
    )


def test_vllm_config_is_read_from_routes_and_log():
    routes = {
        "/version": '{"version": "0.32.0"}',
        "/v1/models": '{"data": [{"id": "org/model", "max_model_len": 1024}]}',
        "/metrics": 'vllm:cache_config_info{enable_prefix_caching="False"} 1.0',
    }
    log = """
        config: dtype=torch.bfloat16, device_config=cuda, {'cudagraph_capture_sizes': [1, 2, 4],
        GPU KV cache size: 46,592 tokens
        Graph capturing finished in 7 secs, took 0.10 GiB
    """
    properties = {
        "max_seq_len": 1024,
        "kv_cache_tokens": 46592,
        "prefix_caching": False,
        "device": "cuda",
        "dtype": "bfloat16",
        "cuda_graph_batch_sizes": [1, 2, 4],
    }
    reported = BUILTIN_ADAPTERS["vllm"].read_reported_config(routes.get, log)
    assert reported == ReportedConfig("0.32.0", properties, {"shape_warmup_s": 7})


@pytest.mark.parametrize(
    ("route", "line"),
    [
        ("/get_server_info", "Capture cuda graph bs [1, 2]"),
        ("/server_info", "Capture target decode CUDA graph end. bs=[1, 2], elapsed=1.00 s"),
    ],
)
def test_sglang_config_is_read_for_both_versions(route, line):
    info = {"version": "v", "max_total_num_tokens": 900, "disable_radix_cache": True}
    log = f"{line}\nmax_running_requests=16, context_len=2048, available_gpu_mem=1.00 GB"
    assert BUILTIN_ADAPTERS["sglang"].read_reported_config(
        {route: json.dumps(info)}.get, log
    ).properties == {
        "max_seq_len": 2048,
        "max_batch_size": 16,
        "kv_cache_tokens": 900,
        "prefix_caching": False,
        "cuda_graph_batch_sizes": [1, 2],
    }


def test_trtllm_reports_the_last_kv_cache_allocation():
    line = "[MemUsageChange] Allocated 1.00 GiB for max tokens in paged KV cache ({}).\n"
    reported = BUILTIN_ADAPTERS["trtllm"].read_reported_config(
        {}.get, line.format(8256) + line.format(220480)
    )
    assert reported.properties == {"kv_cache_tokens": 220480}


@pytest.mark.parametrize("engine", ["vllm", "trtllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("body", [None, "<html>", "[]", '{"data": 1}'])
def test_unreported_values_are_absent(engine, body):
    reported = BUILTIN_ADAPTERS[engine].read_reported_config(lambda path: body, "")
    assert reported == ReportedConfig()


def test_mismatches_name_the_reported_and_planned_values():
    options = {
        "max_batch_size": 16,
        "cuda_graph_config": {"batch_sizes": [4, 8]},
        "kv_cache_config": {"max_tokens": 10_000},
    }
    plan = make_engine_plan("vllm", options)
    rounded = {"max_seq_len": 1280, "kv_cache_tokens": 10_016, "cuda_graph_batch_sizes": [4, 8]}
    assert find_config_mismatches(plan, ReportedConfig(properties=rounded)) == []
    mismatched = {
        "max_batch_size": 12,
        "prefix_caching": True,
        "cuda_graph_batch_sizes": [4],
        "kv_cache_tokens": 4096,
    }
    assert find_config_mismatches(plan, ReportedConfig(properties=mismatched)) == [
        "The engine's max_batch_size is 12, not the planned 16.",
        "The engine's prefix cache is on, against the recipe.",
        "The engine's cuda_graph_batch_sizes is [4], not the planned [4, 8].",
        "The engine's kv_cache_tokens is 4096, not the planned 10000.",
    ]


def test_logged_gaudi_buckets_are_compared_with_the_bucket_file():
    plan = make_engine_plan("vllm", accelerator="hpu")
    lines = (
        build_launch_config(plan, Settings(), "hpu", probe=False).files["buckets.txt"].splitlines()
    )
    decode = [line for line in lines if ", 1, " in line]

    def find_bucket_mismatches(shapes):
        log = f"Generated 1 decode buckets [bs, query, num_blocks]: [{', '.join(shapes)}]"
        return find_config_mismatches(
            plan, BUILTIN_ADAPTERS["vllm"].read_reported_config({}.get, log)
        )

    assert find_bucket_mismatches(decode) == []
    assert "hpu_decode_buckets is [[1, 1, 1]]" in find_bucket_mismatches(["(1, 1, 1)"])[0]


@pytest.mark.parametrize(
    "line",
    [
        "Prompt bucket for (1, 700, 0) was not prepared. Adding new bucket: (1, 864, 0)",
        "Configuration: ('decode', 4, 1, 96) was not warmed-up!",
        "Fallback ctx 96 exceeds max prepared decode bucket ctx 40, capping.",
    ],
)
def test_bucket_miss_in_the_log_is_an_error(line):
    assert (
        BUILTIN_ADAPTERS["vllm"].find_log_errors("INFO Avg prompt throughput: 1 tokens/s\n") == []
    )
    (error,) = BUILTIN_ADAPTERS["vllm"].find_log_errors(
        f"INFO fine\nWARNING [common.py:1] {line}\n"
    )
    assert line in error
