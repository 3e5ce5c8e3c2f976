"""The allow-list, for values, commands and free text."""

import json
import re
import shlex
import time
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

from harness.redaction.commands import format_command, redact_command
from harness.redaction.text import Redactor
from harness.redaction.values import AllowList, redact_recipe

ROOT = Path(__file__).parents[1]


def remove_digests(value):
    return re.sub(r"\*\*\*[0-9a-f]{4}", "***", value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.ANYTHING", "0.5"),
        ("env.ANYTHING", "True"),
        ("env.NCCL_DEBUG", "INFO"),
        ("env.NCCL_IB_HCA", "=mlx5_0:1,mlx5_1:1"),
        ("env.CUDA_VISIBLE_DEVICES", "0,1"),
        ("env.PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
        ("env.VLLM_ATTENTION_BACKEND", "FLASH_ATTN"),
        ("env.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "256"),
        ("llm_api_options.env_overrides", {"UCX_TLS": "rc,cuda_copy"}),
        ("llm_api_options.speculative_config", {"decoding_type": "MTP", "max_draft_len": 3}),
        ("engine_options.vllm.hf_overrides", {"eos_token": "</s>", "num_key_value_heads": 8}),
        ("engine_options.vllm.hf_overrides", '{"architectures":["LlamaForCausalLM"]}'),
        ("engine_options.vllm.compilation-config", {"pass_config": {"fuse_norm_quant": True}}),
        ("engine_options.vllm.max-num-batched-tokens", "32k"),
        ("llm_api_options.max_num_tokens", "lots"),
        ("llm_api_options.gpu_memory_utilization", "high"),
        ("engine_options.sglang.schedule-policy", "lpm"),
        ("engine_options.llamacpp.cache-type-k", "q8_0"),
        ("engine_options.llamacpp.override-tensor", r"blk\..*_exps=CPU"),
        ("benchmark.api_key_env", "MY_KEY"),
    ],
)
def test_numbers_and_known_settings_are_public(key, value):
    assert AllowList().redact((key,), value) == value


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.MY_MODE", "hush"),
        ("env.REDIS_PASS", "12345678"),
        ("env.VLLM_API_KEY_2", "12345678"),
        ("env.VLLM_ANYTHING", "hush"),
        ("env.VLLM_EXTRA_CONFIG", "hush"),
        ("env.VLLM_DEBUG", "Authorization=Bearer hush"),
        ("env.VLLM_MODEL", "s3://me:hush@bucket/model"),
        ("env.SETTINGS", '{"dtype": "hush"}'),
        ("llm_api_options.env_overrides", {"MY_MODE": "hush"}),
        ("engine_options.vllm.anything", ["hush", {"other": "hush"}]),
        ("engine_options.vllm.dbPin", 12345678),
        ("engine_options.vllm.tokens", ["hush"]),
        ("engine_options.vllm.api-keys", {"hush": "alice"}),
        ("engine_options.vllm.extra-config", '{"inner": "{\\"login\\": \\"hush\\"}"}'),
        ("engine_options.vllm.extra-config", "{not JSON: hush"),
        ("engine_options.vllm.model", "https://host/model?sig=hush"),
        ("scenario.model", "https://hush@host/model?sig=hush&hush"),
    ],
)
def test_any_other_value_is_hidden_idempotently(key, value):
    redacted = AllowList().redact((key,), value)
    assert not re.search("hush|12345678", str(redacted))
    assert AllowList().redact((key,), redacted) == redacted


def test_a_digest_depends_on_name_and_value_but_a_credential_suffix_gets_none():
    env = {"A": "first", "B": "first", "HF_TOKEN": "first"}
    first, changed = (
        redact_recipe({"env": env | {"A": value}})["env"] for value in ("first", "second")
    )
    assert re.fullmatch(r"\*\*\*[0-9a-f]{4}", first["A"])
    assert len({first["A"], first["B"], changed["A"]}) == 3
    assert (changed["B"], changed["HF_TOKEN"]) == (first["B"], "***")


def test_public_names_cover_variables_options_and_nested_keys_but_no_nested_credential():
    options = {"my_plugin": {"flavour": "wide", "api_key": "hush"}}
    recipe = {"env": {"SORT_KEY": "name"}, "engine_options": {"vllm": options}}
    redacted = redact_recipe(recipe | {"public_names": ["SORT_KEY", "my-plugin"]})
    assert redacted["env"] == {"SORT_KEY": "name"}
    assert redacted["engine_options"]["vllm"]["my_plugin"] == {"flavour": "wide", "api_key": "***"}


def test_bundled_recipes_and_launches_are_entirely_public():
    recipes = [yaml.safe_load(path.read_text()) for path in ROOT.glob("recipes/**/*.yaml")]
    launches = yaml.safe_load((ROOT / "tests/engines/launches.yaml").read_text())["launches"]
    assert recipes
    for recipe in [*recipes, *({"env": launch.get("env")} for launch in launches)]:
        assert redact_recipe(recipe) == recipe
    for launch in launches:
        assert shlex.split(format_command(launch["command"].split())) == launch["command"].split()


@pytest.mark.parametrize(
    "command",
    [
        "pytest -q -m perf --test-list n.yml --perf-set=env.OPENAI_KEY=hush --upload-to hush",
        "recipebench throughput --set env.MY_MODE=hush --set max_num_tokens=8192",
        "recipebench throughput --url http://hush@localhost/v1?a=hush",
        "recipebench throughput --url=hush@localhost",
        "docker run --rm --gpus all -e A=hush --env=B=hush -eC=hush -e D img:1@sha256:ab serve a/b",
        "env -i A=hush NCCL_DEBUG=INFO python -m sglang.launch_server --dtype half",
        "srun --export=hush sh -c hush",
        "vllm serve a/b --api-key -hush --lora-modules a=/x b=/y --seed -1",
    ],
)
def test_a_command_keeps_all_but_its_secrets(command):
    expected = re.sub("-?hush", "***", command).split()
    redacted = format_command(command.split())
    assert shlex.split(remove_digests(redacted)) == expected
    assert redact_command(redacted, AllowList()) == redacted


def test_a_hidden_variable_alters_no_argument_that_equals_it():
    allow_list = AllowList()
    allow_list.redact(("env",), {"A": "acme/model", "B": "--enforce-eager"})
    command = "wrapper --retries 3 serve acme/model --seed 1 --enforce-eager"
    assert redact_command(command, allow_list) == command


@pytest.mark.parametrize(
    "escape", [str, repr, json.dumps, shlex.quote, lambda text: repr(json.dumps(text)), quote]
)
@pytest.mark.parametrize("other_count", [0, 1000])
def test_an_escaped_secret_is_removed_from_text(escape, other_count):
    secret = "hush's \"\\é\n-hush"
    redactor = Redactor([secret, *(f"other-{number}" for number in range(other_count))])
    assert re.fullmatch(r"got \W+ back", redactor.redact(f"got {escape(secret)} back"))


def test_the_secret_part_of_a_header_list_or_url_is_removed_from_text():
    redactor = Redactor(["a=1,Authorization=Bearer hush-one", "redis://me:hush%2Btwo@host/0"])
    assert redactor.redact("hush-one and hush+two for host") == "*** and *** for host"


@pytest.mark.parametrize(
    "unit", ["a", "a:", "a=", "://", "://a?", "1,", "1", "'", "[", "a@", ": ", "key_", "a.", "\\"]
)
def test_redaction_of_a_long_value_is_not_quadratic(unit):
    value, start_s = unit * (200_000 // len(unit)) + "!", time.process_time()
    allow_list = AllowList()
    allow_list.redact(("engine_options", "vllm"), {"dtype": value, "other": value})
    redact_command(format_command(["recipebench", "--set", f"env.A={value}"]), AllowList())
    assert Redactor(allow_list.hidden_values).redact(value) == "***"
    assert time.process_time() - start_s < 5
