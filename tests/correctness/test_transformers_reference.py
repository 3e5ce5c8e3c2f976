"""`recipebench reference` judges the first run of a real engine."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import write_tiny_model

from harness.models.hub import fetch_model_file

pytestmark = pytest.mark.usefixtures("_ignore_client_lag")
TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAULTY_ENGINE = Path(__file__).parents[2] / "benchmarks/faulty_engine.py"


@pytest.fixture
def run_command(project):
    """The model has random weights, large enough that every tensor affects the output."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(
        write_tiny_model(project.model, vocab_size=49152)
    )
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in network.named_parameters():
        torch.nn.init.normal_(parameter, mean=float(name.endswith("norm.weight")), std=0.3)
    network.save_pretrained(project.model)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(fetch_model_file(TOKENIZER_MODEL, name), project.model / name)
    engines = f"recipebench_engines = embedded = {sys.executable} {FAULTY_ENGINE}"
    project.write_file("pytest.ini", f"[pytest]\n{engines}\n")
    project.write_recipe(
        "chat",
        benchmark={"warmup": 0},
        llm_api_options={"max_num_tokens": 64},
        engine_options={"embedded": {"threads": 1}},
    )
    return lambda *arguments: project.run_recipebench_in_process(*arguments, "--recipe", "chat")


def test_a_correct_engine_matches_and_a_fault_in_batches_does_not(
    project, run_command, monkeypatch
):
    process = run_command("reference")
    assert (process.returncode, "Wrote 3 outputs" in process.out) == (0, True), process.out
    assert "Wrote 6 outputs" in run_command("reference", "--set", "endpoint=chat").out

    assert run_command("throughput").returncode == 0
    row = project.read_summary_rows()["chat"]
    assert (row["output_check"], row["output_check_reason"]) == ("match", "")
    assert float(row["output_divergence"]) < 0.002

    monkeypatch.setenv("FAULT", "batched_cache")
    assert run_command("throughput").returncode == 1
    assert "(from transformers " in project.read_summary_rows()["chat"]["reason"]


def test_a_model_without_weights_is_an_error(project):
    project.write_recipe("chat")
    process = project.run_recipebench_in_process("reference", "--recipe", "chat")
    assert (process.returncode, "cannot load" in process.out) == (2, True)
    assert not (project.directory / "accepted").exists()


def test_a_low_bit_conversion_is_skipped(project):
    project.write_recipe("chat", engine="llamacpp", llm_api_options={"quantization": "q4_0"})
    process = project.run_recipebench_in_process("reference", "--recipe", "chat")
    assert (process.returncode, "Skipped chat: transformers would" in process.out) == (2, True)
