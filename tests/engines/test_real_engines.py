"""One recipe on the real engines, as a managed server and then as an external one."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_models import write_tiny_model

from harness.engines import pool
from harness.engines.server import stop_server
from harness.models.hub import fetch_model_file

TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.usefixtures("_ignore_client_lag")

EXECUTABLES = {"llamacpp": "llama-server", "transformers": "transformers"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny Llama with a real tokenizer. It always generates " the", which is valid UTF-8."""
    vocab_size, width = 49152, 64
    dimensions = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    dimensions |= {"vocab_size": vocab_size, "intermediate_size": width, "head_dim": width}
    directory = write_tiny_model(tmp_path_factory.mktemp("model"), **dimensions)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(fetch_model_file(TOKENIZER_MODEL, name), directory / name)
    vocabulary = json.loads((directory / "tokenizer.json").read_bytes())["model"]["vocab"]
    output_weights = np.zeros((vocab_size, width), np.float32)
    output_weights[vocabulary["Ġthe"]] = 1
    weights = {"lm_head": output_weights, "model.embed_tokens": np.ones_like(output_weights)}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}"] = np.ones(width, np.float32)
    for name in (*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        weights[f"model.layers.0.{name}_proj"] = np.zeros((width, width), np.float32)
    tensors = {f"{name}.weight": tensor for name, tensor in weights.items()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return str(directory)


@pytest.fixture
def engine(request, find_program, tmp_path, monkeypatch):
    """Configure the executable of the engine `request.param`, and return the engine's name."""
    name, vllm_path = request.param, os.environ.get("RECIPEBENCH_TEST_VLLM")
    if not (path := find_program(EXECUTABLES[name]) if name in EXECUTABLES else vllm_path):
        pytest.skip("RECIPEBENCH_TEST_VLLM does not name a vllm executable")
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nrecipebench_engines = {name} = {path}\n")
    if name == "llamacpp":  # Keep the converted model out of the user's cache.
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return name


@pytest.fixture
def running_servers(monkeypatch):
    """Defer the stop of a run's servers to the end of the test, which saves a second start."""
    servers = []
    monkeypatch.setattr(pool, "stop_server", servers.append)
    yield servers
    for server in servers:
        stop_server(server)


def run_throughput(cli, model, *flags, isl=24, use_cache=False, **benchmark):
    """Return the summary row and the stored result."""
    recipe = {
        "scenario": {"model": model, "target_isl": isl, "target_osl": 6, "target_concurrency": 2},
        "benchmark": {"num_requests": 3, "warmup": 0, **benchmark},
        "gate": {"metrics": ["output_tok_s"], "tolerances": {"output_tok_s": 0.99}},
        "llm_api_options": {
            "cuda_graph_config": None,
            "dtype": "float32",  # Some builds of llama.cpp take ten times as long in bfloat16.
            "kv_cache_config": {"enable_block_reuse": use_cache},
        },
        "engine_options": {
            "llamacpp": {"threads": 1},  # Its threads spin-wait, which is slow on a busy machine.
            "transformers": {"cb-max-batch-tokens": 64},  # The default of 8192 allocates 1.5 GiB.
        },
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    outcome = cli("throughput", "--recipe", "recipe.yaml", *flags)
    assert outcome.code == 0, outcome.out + outcome.err
    with Path("reports/latest/summary.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    (result_path,) = Path("reports/latest").glob("cases/*/result.json")
    return row, json.loads(result_path.read_text())


def check_managed_run(cli, model, engine, isl=24, use_cache=False):
    row, result = run_throughput(cli, model, "--engine", engine, isl=isl, use_cache=use_cache)
    assert (row["engine"], row["status"]) == (engine, "ok")
    assert (row["input_tokens"], row["output_tokens"]) == (str(3 * isl), "18")
    assert result["engine_info"]["version"]
    assert not [note for note in result["notes"] if "not the planned" in note]


# transformers has no flag for its prefix cache, so the next test covers its only launch config.
@pytest.mark.parametrize("engine", ["llamacpp", "vllm"], indirect=True)
def test_token_counts_are_exact_without_a_prefix_cache(cli, model, engine):
    check_managed_run(cli, model, engine)


@pytest.mark.parametrize("engine", [*EXECUTABLES, "vllm"], indirect=True)
def test_server_with_a_prefix_cache_is_measured_as_managed_and_as_external(
    cli, model, engine, running_servers
):
    # vLLM caches whole blocks, of up to 128 tokens. A hit would make the second run invalid.
    isl = 160 if engine == "vllm" else 24
    check_managed_run(cli, model, engine, isl, use_cache=True)
    (url,) = (server.endpoint.url for server in running_servers)
    for _ in range(2):
        row, _ = run_throughput(cli, model, "--url", f"{url}/v1", isl=isl)
        assert (row["engine"], row["status"]) == (engine, "ok")
    has_logprobs = engine != "transformers"
    assert (row["output_check"], bool(row["output_divergence"])) == ("match", has_logprobs)
    row, _ = run_throughput(cli, model, "--url", url, endpoint="chat", seed=1, num_requests=2)
    assert (row["status"], row["output_tokens"]) == ("ok", "12")
