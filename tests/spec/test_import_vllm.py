import json
import shlex
from pathlib import Path

import pytest
import yaml

from harness.errors import InputError
from harness.preparation import prepare_case_offline
from harness.spec.importing.conversion import convert_file
from harness.spec.lists import ListOptions, read_list
from harness.spec.loading import load_case
from harness.spec.settings import Settings

ADDED_ARGUMENTS = ("--enable-prompt-tokens-details", "--host", "--port")
SWEEP = """#!/bin/bash
set -euo pipefail
export HF_TOKEN=hf_private CUDA_VISIBLE_DEVICES=2,3 VLLM_USE_V1=1
MODEL=org/a
touch executed
NCCL_DEBUG=WARN nohup vllm serve $MODEL -tp ${TP:-2} --port 8001 --api-key sk-private > log 2>&1 &
vllm serve org/b --served-model-name b &
until curl -s localhost:8001/health; do sleep 1; done
for c in 1 8; do
  vllm bench serve --port=8001 --model "$MODEL" --max-concurrency $c --num-prompts $((c * 10)) \\
    --header "Authorization=Bearer sk-private" --result-filename "$(date +%s).json" | tee log
done
vllm bench serve --model b --request-rate 2.5
pkill -f "vllm serve"
"""
SERVING_TEST = {
    "test_name": "serving_a",
    "qps_list": [4, "inf"],
    "server_environment_variables": {"VLLM_CPU_KVCACHE_SPACE": 40},
    "server_parameters": {"model": "org/m", "tensor_parallel_size": 2, "disable_log_stats": ""},
    "client_parameters": {"random-input-len": 64, "ignore-eos": "", "num_prompts": 20},
}


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_text(text, name="s.sh", engine=None, **flags):
    Path(name).write_text(text)
    return list(convert_file(Path(name), flags, Settings(), engine))


def import_one(text, *arguments, **flags):
    (recipe,) = convert_text(text, *arguments, **flags)
    Path("imported.yaml").write_text(recipe.text)
    return yaml.safe_load(recipe.text)


def group_flags(text):
    return sorted(group.strip() for group in f" {text}".split(" --"))


def get_planned_flags(accelerator="cuda"):
    case = load_case("imported.yaml", {}, Settings())
    command = prepare_case_offline(case, Settings(), accelerator).launch_config.command
    groups = group_flags(" ".join(command[command.index("serve") + 1 :]))
    return [group for group in groups if not f"--{group}".startswith(ADDED_ARGUMENTS)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", None),
        ("--no-enable-prefix-caching --max-model-len 8k --max-num-seqs 4 --seed 0", None),
        ("--tensor-parallel-size 2 --data-parallel-size 2 --enable-expert-parallel", None),
        ("--data-parallel-size 4 --pipeline-parallel-size 2", None),
        ("--prefill-context-parallel-size 2 --no-enable-chunked-prefill", None),
        ("--cudagraph-capture-sizes 1 2 4 --max-model-len -1 --revision 1.10", None),
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""", None),
        (
            "-tp=2 --max_num_seqs=8 -O0",
            "--tensor-parallel-size 2 --max-num-seqs 8 --optimization-level 0",
        ),
        (
            "--tensor-parallel 2 -tp 4 --gpu-memory-util 0.90",
            "--tensor-parallel-size 4 --gpu-memory-utilization 0.9",
        ),
        (
            "-cc.mode=3 --compilation_config.custom_ops+ a,b -cc.pass_config.x true",
            """--compilation-config '{"mode": 3, "custom_ops": ["a", "b"],"""
            """ "pass_config": {"x": true}}'""",
        ),
    ],
)
def test_the_planned_command_has_the_original_flags_and_no_others(arguments, expected):
    import_one(f"vllm serve org/m {arguments}\nvllm bench serve --random-input-len 4000")
    expected_arguments = shlex.split(f"org/m {expected or arguments}")
    assert get_planned_flags() == group_flags(" ".join(expected_arguments))


def test_gaudi_still_gets_the_limits_of_its_buckets():
    import_one("vllm serve org/m", isl=128, osl=8, concurrency=2)
    assert "max-num-seqs 32" in get_planned_flags("hpu")


@pytest.mark.parametrize(
    "command",
    [
        "env A=1 uv run --with x vllm serve org/m --dtype half",
        "A=1 python3 -m vllm.entrypoints.openai.api_server --model org/m --dtype half",
        "export A=1 && /opt/bin/vllm serve --dtype half org/m",
        "A=1 nohup bash -c 'vllm serve org/m --dtype half' &",
        "export B=2; docker run --gpus all -it -e A=1 vllm/vllm-openai:v1 org/m --dtype half",
        "export A=1; docker run --env A --entrypoint '' i vllm serve --model=org/m --dtype half",
        "cat > c.yml <<E\nmodel: org/m\ndtype: auto\nE\nA=1 vllm serve --dtype half --config c.yml",
        "source settings.sh; vllm serve $MODEL --dtype half",
    ],
)
def test_each_form_of_a_server_gives_the_same_recipe(command):
    Path("settings.sh").write_text("MODEL=org/m\nexport A=1")
    recipe = import_one(command)
    assert (recipe["engine"], recipe["env"]) == ("vllm", {"A": "1"})
    assert get_planned_flags() == ["dtype half", "org/m"]


def test_local_paths_become_absolute_paths_of_the_host():
    Path("models/m").mkdir(parents=True)
    Path("t.jinja").touch()
    recipe = import_one("docker run -v ./models:/x vllm/vllm-openai /x/m --chat-template t.jinja")
    assert recipe["scenario"]["model"] == str(Path("models/m").resolve())
    assert recipe["engine_options"]["vllm"]["chat-template"] == str(Path("t.jinja").resolve())


def test_a_script_becomes_recipes_and_a_list_without_secrets(cli):
    Path("s.sh").write_bytes(SWEEP.replace("\n", "\r\n").encode())
    result = cli("recipes", "import", "s.sh")
    cases = read_list(Path("test_lists/s-list.yml"), Settings(), ListOptions())
    assert [
        (case.id, case.recipe.num_gpus, case.recipe.benchmark.num_requests) for case in cases
    ] == [
        ("s-a-isl1024-osl128-c1", 2, 10),
        ("s-a-isl1024-osl128-c8", 2, 80),
        ("s-b-isl1024-osl128-qps2.5", 1, 1000),
    ]
    assert cases[0].recipe.env == {"VLLM_USE_V1": "1", "NCCL_DEBUG": "WARN"}
    assert cases[0].recipe.benchmark.headers == {
        "Authorization": "RECIPEBENCH_HEADER_AUTHORIZATION"
    }
    assert all(name in result.out for name in ("HF_TOKEN", "--api-key", "CUDA_VISIBLE_DEVICES"))
    assert "private" not in result.out + "".join(map(Path.read_text, Path("recipes").iterdir()))
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"target_isl": 1024, "target_osl": 128, "target_concurrency": 1000, "warmup": 0}),
        ("--request-rate inf --num-prompt 7 --seed 3", {"target_concurrency": 7, "seed": 3}),
        (
            "--random-input 100 --output-len 10 --random-prefix-len 20 --random-range-ratio 0.5",
            {"target_isl": 120, "shared_prefix": 20, "isl_range": [70, 170], "osl_range": [5, 15]},
        ),
        (
            "--request-rate 4 --burstiness 0.5 --max-concurrency 8 --num-warmups 2",
            {"rate": 4, "arrivals": "gamma", "burstiness": 0.5, "concurrency": 8, "warmup": 2},
        ),
        ("--goodput ttft:500 e2el:2e3", {"slo": {"ttft_ms": 500, "e2e_ms": 2000}}),
        (
            """--backend openai-chat --top-k 5 --extra-body '{"a": {"b.c": false}}'""",
            {
                "endpoint": "chat",
                "extra_body": {"temperature": None, "top_k": 5, "a": {"b.c": False}},
            },
        ),
        (
            "--dataset-name custom --dataset-path d.jsonl --tokenizer org/t",
            {"dataset": "d.jsonl", "target_isl": None, "target_osl": 256, "tokenizer": "org/t"},
        ),
    ],
)
def test_benchmark_flags_become_settings(arguments, expected):
    recipe = import_one(f"vllm bench serve --model org/m {arguments}")
    settings = recipe["scenario"] | recipe["benchmark"]
    assert {key: settings.get(key) for key in expected} == expected


def test_a_flag_without_an_equivalent_is_noted_or_skips_the_entry():
    recipe, skipped = convert_text(
        "python benchmarks/benchmark_serving.py --model org/m --dataset-name random"
        " --ramp-up-strategy linear --save-result\n"
        "vllm bench serve --model org/m --dataset-name random-mm"
    )
    assert "--ramp-up-strategy is not applied" in yaml.safe_load(recipe.text)["description"]
    assert "save-result" not in recipe.text
    assert skipped == ("s.sh:2", "--dataset-name random-mm has no equivalent")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("vllm serve org/m \\\n -tp $(nproc)", "s.sh:2: the argument after --tensor-parallel-size"),
        ("vllm serve org/m --port 1 $EXTRA", r"\$EXTRA is not set"),
        ("export OMP_NUM_THREADS=$(nproc)\nvllm serve org/m", "s.sh:2: OMP_NUM_THREADS cannot"),
        ("vllm serve org/m \\ \n --seed 1", "s.sh:2: this line begins with a flag"),
        ("vllm serve org/m --hf-overrides {a:1}", "--hf-overrides should be valid JSON"),
        ("vllm serve org/m --config gone.yaml", "gone.yaml: no such file"),
        ("vllm bench serve --num-prompts ten", "should be a positive integer, not 'ten'"),
        (
            "if x; then vllm serve org/a; else vllm serve org/b; fi\nvllm bench serve",
            "s.sh:2: this benchmark's server cannot be known",
        ),
        ("echo vllm serve org/m", "runs neither"),
    ],
)
def test_a_script_that_cannot_be_known_is_refused_with_its_line(script, message):
    with pytest.raises(InputError, match=message):
        convert_text(script)


@pytest.mark.parametrize("separator", ["-", "_"])
def test_a_config_file_imports_with_dashes_or_underscores(separator):
    text = "model: org/m\nport: 1\nmax-num-seqs: 8\nenable-prefix-caching: false\n"
    text += "disable-log-stats: false\nlimit-mm-per-prompt: {image: 0}"
    import_one(text.replace("-", separator), "c.yaml")
    expected = (
        'org/m --max-num-seqs 8 --no-enable-prefix-caching --limit-mm-per-prompt {"image": 0}'
    )
    assert get_planned_flags() == group_flags(expected)


@pytest.mark.parametrize(
    ("text", "flag", "engine", "has_note"),
    [
        ("tensor_parallel_size: 2", None, "trtllm", True),
        ("tensor_parallel_size: 2", "vllm", "vllm", False),
        ("tensor-parallel-size: 2", None, "vllm", False),
        ("gpu_memory_utilization: 0.5", None, "vllm", False),
        ("max_model_len: 64\nmax_batch_size: 2", None, "trtllm", False),
    ],
)
def test_the_keys_or_the_flag_decide_the_engine(text, flag, engine, has_note):
    recipe = import_one(text, "c.yaml", flag, model="org/m", isl=8, osl=8, concurrency=1)
    assert (recipe["engine"], "--engine vllm" in recipe["description"]) == (engine, has_note)


def test_both_forms_of_serving_tests_give_a_recipe_for_each_rate_and_concurrency():
    defaults = SERVING_TEST | {"server_parameters": {"model": "org/m", "tensor_parallel_size": 1}}
    test = {key: SERVING_TEST[key] for key in ("test_name", "server_parameters")}
    for document in ([SERVING_TEST], {"defaults": defaults, "tests": [test]}):
        entries = convert_text(json.dumps(document, indent="\t"), "t.json")
        assert [entry.name for entry in entries] == ["serving_a-qps4", "serving_a-qpsinf"]
        open_loop, closed_loop = (yaml.safe_load(entry.text) for entry in entries)
        assert (open_loop["benchmark"]["rate"], open_loop["scenario"]["target_isl"]) == (4, 64)
        assert closed_loop["scenario"]["target_concurrency"] == 20
        assert closed_loop["env"] == {"VLLM_CPU_KVCACHE_SPACE": "40"}
    sweep = SERVING_TEST | {"qps_list": ["inf"], "max_concurrency_list": [3]}
    assert import_one(json.dumps([sweep]), "t.json")["scenario"]["target_concurrency"] == 3
    assert get_planned_flags() == ["disable-log-stats", "org/m", "tensor-parallel-size 2"]


def test_a_missing_sharegpt_file_is_planned_without_the_hub(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    name = "ShareGPT_V3_unfiltered_cleaned_split.json"
    (tmp_path / "s.sh").write_text(
        "vllm serve org/m --max-num-seqs 7 &\nfor rate in 1 inf; do\n"
        f"vllm bench serve --dataset-name sharegpt --dataset-path ./{name} "
        "--request-rate $rate\ndone"
    )
    assert cli("recipes", "import", "s.sh", "--out", "recipes").code == 0
    assert cli("recipes", "list").err == ""
    process = cli("plan", "--test-list", "recipes/s-list.yml", "--json")
    assert process.code == 0, process.err
    for report in json.loads(process.out):
        assert "--max-num-seqs 7" in report["command"]
        assert report["notes"][0].startswith("The dataset was not read, so this plan assumes ISL")
        assert report["options"]["benchmark.dataset"]["value"].startswith("hf://datasets/")
