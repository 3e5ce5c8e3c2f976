import json
import re

import pytest
from planned import make_test_plan, parse_flags

from harness.devices.inventory import detect_machine
from harness.engines.launch import build_launch_config
from harness.errors import CaseSkippedError, InputError
from harness.sizing.prediction import predict_memory_size
from harness.spec.settings import Settings


@pytest.fixture
def predict_memory(model):
    def predict_size(
        device,
        name="large",
        overrides=None,
        measured_gib=None,
        engine="vllm",
        version=None,
        **fields,
    ):
        machine = detect_machine([device])
        plan = make_test_plan(machine.accelerator, model=model(name), engine=engine, **fields)
        return predict_memory_size(
            plan, machine, Settings(memory=overrides or {}), measured_gib, version
        )

    return predict_size


def test_an_oversized_model_is_skipped_with_its_sizes_and_a_suggested_shape(predict_memory):
    with pytest.raises(
        CaseSkippedError,
        match=r"41\.\d+ GiB of weights.* has 22\.04 GiB.* that fits is 2xA100-40GB",
    ):
        predict_memory("NVIDIA L4")


@pytest.mark.parametrize(
    "fields",
    [
        {"options": {"quantization": "bitsandbytes"}},
        {"options": {"tensor_parallel_size": 2}},
        {"engine_options": {"vllm": {"--quantization": "bitsandbytes"}}},
        {"memory": {"size_gib": 20}},
        {"overrides": {"vllm": "0.4x"}},
    ],
)
def test_settings_that_reduce_memory_prevent_a_skip(predict_memory, fields):
    assert predict_memory("2 x NVIDIA L4", **fields).gib < 22.1


@pytest.mark.parametrize(
    "fields",
    [
        {"options": {"dtype": "float32"}},
        {"memory": {"multiplier": 2}},
        {"memory": {"size_gib": 90}},
    ],
)
def test_settings_that_increase_memory_cause_a_skip(predict_memory, fields):
    with pytest.raises(CaseSkippedError):
        predict_memory("NVIDIA H100", **fields)


def test_a_case_near_the_capacity_is_not_skipped(predict_memory):
    assert predict_memory("Some GPU, 42 GiB")


@pytest.mark.parametrize(
    "fields",
    [
        {"engine": "llamacpp"},
        {"engine_options": {"vllm": {"cpu-offload-gb": 30}}},
        {"options": {"quantization": "novel"}},
        {"name": "unknown", "device": "A GPU of no stated size"},
    ],
)
def test_a_case_of_unknown_size_is_not_skipped(predict_memory, fields):
    assert predict_memory(**{"device": "NVIDIA L4"} | fields) is None


def test_an_earlier_measurement_replaces_the_prediction(predict_memory):
    size = predict_memory("NVIDIA L4", measured_gib=20)
    assert (size.gib, size.is_measured) == (20, True)


def test_vllm_allocates_its_fraction_and_the_embedded_engine_only_a_full_batch(predict_memory):
    options = {"kv_cache_config": {"free_gpu_memory_fraction": 0.7}, "cuda_graph_config": None}
    assert predict_memory("NVIDIA H100", options=options).gib == pytest.approx(
        0.86 * 79.19, abs=0.01
    )
    assert 42 < predict_memory("NVIDIA H100", engine="embedded").gib < 46


@pytest.mark.parametrize(
    ("fields", "expected_gib"),
    [
        ({"version": "0.19.0"}, 0.9 * 79.19 + 0.9),
        ({"version": "0.26.0"}, 0.92 * 79.19),
        ({"version": "0.36.0"}, 79.19),
        ({"version": "0.36.0", "options": {"gpu_memory_utilization": 0.85}}, 0.85 * 79.19),
    ],
)
def test_vllms_predicted_memory_follows_its_version(predict_memory, fields, expected_gib):
    assert predict_memory("NVIDIA H100", **fields).gib == pytest.approx(expected_gib, abs=0.02)


@pytest.fixture
def launch_for_device(model):
    def build_launch(device, engine, options, **fields):
        accelerator = detect_machine([device]).accelerator
        plan = make_test_plan(
            accelerator, model=model("large"), engine=engine, options=options, **fields
        )
        settings = Settings(devices=(device,), engines={engine: ("true",)})
        return build_launch_config(plan, settings, accelerator)

    return build_launch


@pytest.mark.parametrize(
    ("engine", "device", "fraction", "options", "expected_value"),
    [
        # The weights take 52% of an H100: 0.52 + 0.48 x 0.5.
        ("vllm", "NVIDIA H100", 0.5, {}, "0.76"),
        ("vllm", "NVIDIA H100", 0.9, {}, "0.92"),
        ("vllm", "NVIDIA H100", 0.95, {}, "0.95"),
        ("vllm", "A GPU of no stated size", 0.5, {}, "0.5"),
        # SGLang reserves 14.1 GiB (18%), or 26.1 GiB (33%) at a budget of 16384.
        ("sglang", "NVIDIA H100", 0.5, {}, "0.674"),
        ("sglang", "NVIDIA H100", 1, {}, "0.822"),
        ("sglang", "NVIDIA H100", 1, {"max_num_tokens": 16384}, "0.67"),
        # vllm-gaudi reserves a tenth for graphs, unless they are off.
        ("vllm", "Gaudi3", 0.72, {}, "0.8"),
        ("vllm", "Gaudi3", 0.9, {}, "0.92"),
        ("vllm", "Gaudi3", 0.72, {"enforce_eager": True}, "0.72"),
    ],
)
def test_the_free_memory_fraction_is_converted_for_the_engines_flag(
    launch_for_device, engine, device, fraction, options, expected_value
):
    options = options | {"kv_cache_config": {"free_gpu_memory_fraction": fraction}}
    launch_config = launch_for_device(device, engine, options)
    flag = "--gpu-memory-utilization" if engine == "vllm" else "--mem-fraction-static"
    assert parse_flags(launch_config)[flag] == expected_value
    has_note = any(f"{flag} {expected_value}," in note for note in launch_config.notes)
    assert has_note == ("enforce_eager" not in options)


def test_gaudis_graph_reserve_is_read_from_the_recipes_environment(launch_for_device):
    options = {"kv_cache_config": {"free_gpu_memory_fraction": 0.4}}
    launch_config = launch_for_device(
        "Gaudi3", "vllm", options, env={"VLLM_GRAPH_RESERVED_MEM": "0.5"}
    )
    assert parse_flags(launch_config)["--gpu-memory-utilization"] == "0.8"


@pytest.mark.parametrize(
    ("engine", "pattern", "base"),
    [
        ("trtllm", r"free_gpu_memory_fraction: ([\d.]+)", "free"),
        ("transformers", r"--cb-max-memory-percent ([\d.]+)", "free"),
        ("embedded", r'"kv_memory_fraction": ([\d.]+)', "free"),
        ("sglang", r"--mem-fraction-static ([\d.]+)", "device"),
    ],
)
def test_gpu_memory_utilization_gives_every_engine_the_same_kv_pool(
    launch_for_device, as_json, model, engine, pattern, base
):
    options = {"gpu_memory_utilization": 0.75, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
    launch_config = launch_for_device("NVIDIA H100", engine, options)
    fraction = float(
        re.search(pattern, " ".join([*launch_config.command, *launch_config.files.values()]))[1]
    )
    report = as_json(
        "fit",
        model("large"),
        "--gpu",
        "H100",
        "--max-num-seqs",
        8,
        "--max-num-batched-tokens",
        2048,
    )
    memory, fixed = report["gpu_memory_bytes"], report["budget_bytes"] - report["kv_pool_bytes"]
    pool = (
        fraction * (memory - fixed)
        if base == "free"
        else fraction * memory - report["gpu_weights_bytes"]
    )
    assert pool == pytest.approx(0.75 * memory - fixed, rel=0.06)


def test_gpu_memory_utilization_that_cannot_be_converted_is_reported(launch_for_device):
    (note,) = launch_for_device(
        "A GPU of no stated size", "trtllm", {"gpu_memory_utilization": 0.8}
    ).notes
    assert note.startswith("gpu_memory_utilization is not applied on trtllm: its fraction is of")
    with pytest.raises(InputError, match=r"gpu_memory_utilization: 0\.3 .*Raise it above 0\.60"):
        launch_for_device("NVIDIA H100", "trtllm", {"gpu_memory_utilization": 0.3})


def test_a_real_run_shows_the_prediction_beside_the_measurement(cli, model, tmp_path):
    model_directory = model("tiny", hidden_size=1024, intermediate_size=8192, vocab_size=32000)
    cli(
        *("throughput", "--model", model_directory, "--isl", 8, "--osl", 2, "--concurrency", 1),
        *("--num-requests", 1, "--set", "llm_api_options.load_format=dummy"),
        *("--set", "llm_api_options.max_num_tokens=64"),
    )
    (result,) = (tmp_path / "reports/latest").glob("cases/*/result.json")
    metrics = json.loads(result.read_text())["figures"]
    assert 0.4 < metrics["memory_measured_gib"] / metrics["memory_predicted_gib"] < 2.5
