"""The engine as a subprocess, launched from a recipe and queried over HTTP."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from tiny_models import write_tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.embedded.codec import TextCodec
from harness.engines.adapters.embedded import EmbeddedAdapter
from harness.engines.launch import build_launch_config
from harness.engines.mismatches import find_config_mismatches
from harness.engines.registry import get_adapter
from harness.errors import InputError
from harness.planning.planner import build_plan
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings
from harness.workload.lengths import compute_length_distributions

MAX_SEQ_LEN = 100_000
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
)


def make_plan(model="some/model", accelerator=None, scenario=(), **sections):
    lengths = {"target_isl": 64, "target_osl": 16, "target_concurrency": 2}
    scenario = {"model": str(model)} | lengths | dict(scenario)
    recipe = Recipe.model_validate({"scenario": scenario} | sections)
    return build_plan(
        recipe,
        compute_length_distributions(recipe),
        get_adapter(recipe.engine, Settings()).capabilities,
        accelerator,
    )


def make_launch_config(accelerator=None, **sections):
    plan = make_plan(accelerator=accelerator, **sections)
    return build_launch_config(plan, Settings(), accelerator, probe=False)


def write_byte_model(model_directory):
    """Write a model with one token per byte, in which every token is an EOS token."""
    write_tiny_model(model_directory, vocab_size=256, eos_token_id=list(range(256)))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(model_directory / "tokenizer.json"))
    settings = {"chat_template": CHAT_TEMPLATE, "eos_token": {"content": "|"}}
    (model_directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return model_directory


class Client:
    def __init__(self, port, plan):
        self.port, self.plan = port, plan

    def open_connection(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send_request(self, path, body=None):
        with self.open_connection() as connection:
            encoded = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, encoded)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def request_completion(self, path="/v1/completions", **body):
        status, text = self.send_request(
            path, {"ignore_eos": True, "return_token_ids": True} | body
        )
        assert status == 200, text
        if not body.get("stream"):
            return json.loads(text)
        *events, last_event = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
        assert last_event == "[DONE]"
        return list(map(json.loads, events))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model_directory = write_byte_model(tmp_path_factory.mktemp("model"))
    options = {"load_format": "dummy", "dtype": "float32", "stream_interval": 2}
    options |= {"max_batch_size": 2, "max_num_tokens": 64, "max_seq_len": MAX_SEQ_LEN}
    plan = make_plan(
        model_directory, llm_api_options=options, engine_options={"embedded": {"threads": 1}}
    )
    launch_config = build_launch_config(plan, Settings(), None)
    (model_directory / "engine.json").write_text(launch_config.files["engine.json"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [
        argument.replace("<port>", str(port)).replace("<folder>", str(model_directory))
        for argument in launch_config.command
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert process.stdout.readline().startswith(b"Listening")
            yield Client(port, plan)
        finally:
            process.terminate()
        assert b"Traceback" not in process.stdout.read()


def test_the_reported_config_matches_the_plan(client):
    reported_config = EmbeddedAdapter().read_reported_config(
        lambda path: client.send_request(path)[1], log=""
    )
    assert find_config_mismatches(client.plan, reported_config) == []
    properties = reported_config.properties
    assert (properties["device"], properties["dtype"], properties["threads"]) == (
        "cpu",
        "float32",
        1,
    )
    assert properties["cuda_graph_batch_sizes"] == [1, 2]
    assert properties["kv_cache_tokens"] >= 2 * MAX_SEQ_LEN
    assert reported_config.version
    assert reported_config.metrics["shape_warmup_s"] > 0
    (card,) = json.loads(client.send_request("/v1/models")[1])["data"]
    assert (card["owned_by"], card["max_model_len"]) == (EmbeddedAdapter.model_owner, MAX_SEQ_LEN)


def test_a_stream_has_the_first_token_at_once_then_intervals_then_usage(client):
    request = {"prompt": [5, 6, 7], "max_tokens": 6}
    *events, usage_event = client.request_completion(
        **request, stream=True, stream_options={"include_usage": True}
    )
    choices = [event["choices"][0] for event in events]
    assert [len(choice["token_ids"]) for choice in choices] == [1, 2, 2, 1]
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "length"]
    assert usage_event["usage"] == {"prompt_tokens": 3, "completion_tokens": 6, "total_tokens": 9}
    response = client.request_completion(**request)
    assert response["usage"] == usage_event["usage"]
    assert response["choices"][0]["token_ids"] == [t for c in choices for t in c["token_ids"]]
    assert response["choices"][0]["text"] == "".join(choice["text"] for choice in choices)


def test_logprobs_are_the_same_in_every_format(client):
    request = {"prompt": "user:hi|", "max_tokens": 4}
    (plain,) = client.request_completion(**request)["choices"]
    (choice,) = client.request_completion(**request, logprobs=3)["choices"]
    logprobs = choice.pop("logprobs")
    assert choice == plain
    assert logprobs["token_logprobs"] == [max(top.values()) for top in logprobs["top_logprobs"]]

    events = client.request_completion(**request, logprobs=3, stream=True)
    streamed = [event["choices"][0]["logprobs"]["token_logprobs"] for event in events]
    assert [value for values in streamed for value in values] == logprobs["token_logprobs"]

    messages = [{"role": "user", "content": "hi"}]
    (chat,) = client.request_completion(
        "/v1/chat/completions", messages=messages, max_tokens=4, logprobs=True, top_logprobs=2
    )["choices"]
    assert [
        (e["token"], e["logprob"], len(e["top_logprobs"])) for e in chat["logprobs"]["content"]
    ] == [(*pair, 2) for pair in zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)]


def test_an_end_of_text_token_stops_the_output_unless_ignored(client):
    response = client.request_completion(prompt="héllo", max_tokens=9, ignore_eos=False)
    assert response["usage"] == {"prompt_tokens": 6, "completion_tokens": 1, "total_tokens": 7}
    assert response["choices"][0]["finish_reason"] == "stop"


def test_chat_is_the_completion_of_the_rendered_template(client):
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    chat = client.request_completion(
        "/v1/chat/completions", messages=messages, max_completion_tokens=8
    )
    plain = client.request_completion(prompt="user:hi|", max_tokens=8)
    assert chat["choices"][0]["message"]["content"] == plain["choices"][0]["text"]
    assert chat["usage"] == plain["usage"]


def test_requests_beyond_the_batch_limit_are_queued_and_get_the_same_output(client):
    def get_choices(length):
        return client.request_completion(prompt=[9] * length, max_tokens=12)["choices"]

    lengths = [3, 150, 64, 65, 1, 20]
    with ThreadPoolExecutor(len(lengths)) as threads:
        assert list(threads.map(get_choices, lengths)) == list(map(get_choices, lengths))


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_aborts_the_request(client, stream):
    long_request = {
        "prompt": [1],
        "max_tokens": MAX_SEQ_LEN - 1,
        "ignore_eos": True,
        "stream": stream,
    }
    with client.open_connection() as first, client.open_connection() as second:
        for connection in (first, second):
            connection.request("POST", "/v1/completions", json.dumps(long_request))
        deadline = time.monotonic() + 30
        while "requests_running 2" not in client.send_request("/metrics")[1]:
            assert time.monotonic() < deadline
        if stream:
            assert first.getresponse().readline().startswith(b"data: ")
    assert client.request_completion(prompt=[1], max_tokens=2)["usage"]["completion_tokens"] == 2
    assert "requests_running 0" in client.send_request("/metrics")[1]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "not a valid request"),
        ("[]", 400, "Expected `object`"),
        ('{"prompt": "a", "logprobs": 21}', 400, "<= 20 - at `$.logprobs`"),
        (b'{"prompt": "\xff"}', 400, "not a valid request"),
        pytest.param('{"a":' + "[" * 10**5, 400, "not a valid request", id="nested"),
        ({}, 400, "prompt is missing"),
        ({"prompt": ""}, 400, "prompt is missing or empty"),
        ({"prompt": ["a", "b"]}, 400, "$.prompt[0]"),
        ({"prompt": [1, 256]}, 400, "256 is outside the vocabulary, 0 to 255"),
        ({"prompt": [-1]}, 400, "-1 is outside the vocabulary"),
        ({"prompt": [1], "max_tokens": 0}, 400, "$.max_tokens"),
        ({"prompt": [1], "max_tokens": MAX_SEQ_LEN}, 400, f"exceed the context of {MAX_SEQ_LEN}"),
        ({"prompt": [1], "temperature": 0.7}, 400, "temperature is not supported"),
        ({"prompt": [1], "stop": "."}, 400, "stop is not supported"),
        ({"prompt": [1], "model": "other"}, 404, "not other"),
        ({"messages": [{"role": "tool", "content": ""}]}, 400, "no tools"),
    ],
)
def test_an_invalid_request_gets_a_descriptive_error(client, body, status, message):
    is_chat = isinstance(body, dict) and "messages" in body
    response_status, text = client.send_request(
        "/v1/chat/completions" if is_chat else "/v1/completions", body
    )
    assert response_status == status
    assert message in json.loads(text)["error"]["message"]


def test_a_multibyte_character_is_decoded_only_when_complete(tmp_path):
    codec = TextCodec(str(write_byte_model(tmp_path)))
    assert list(map(codec.create_decoder(), codec.encode_text("a€b"))) == ["a", "", "", "€", "b"]


def test_without_a_tokenizer_text_is_rejected_and_tokens_decode_to_ids(tmp_path):
    codec = TextCodec(str(write_tiny_model(tmp_path)))
    assert codec.create_decoder()(42) == " 42"
    with pytest.raises(InputError, match="Send the prompt as token ids"):
        codec.encode_text("hello")


def test_a_startup_failure_prints_an_error_without_a_traceback(tmp_path):
    plan = make_plan(write_tiny_model(tmp_path, "gpt2"))
    (tmp_path / "engine.json").write_text(
        build_launch_config(plan, Settings(), None).files["engine.json"]
    )
    command = [sys.executable, "-m", "harness.embedded", "--port", "0", "--config", "engine.json"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("Error: ")
    assert "model_type 'gpt2'" in process.stderr


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"scenario": {"num_gpus": 2}}, "tensor_parallel_size is 2"),
        ({"llm_api_options": {"pipeline_parallel_size": 2}}, "pipeline_parallel_size"),
        ({"llm_api_options": {"quantization": "fp8"}}, "quantization"),
        ({"llm_api_options": {"dtype": "int8"}}, "it takes bfloat16"),
        ({"llm_api_options": {"speculative_config": {"max_draft_len": 2}}}, "speculative_config"),
        ({"llm_api_options": {"kv_cache_config": {"dtype": "fp8"}}}, "kv_cache_config.dtype"),
        ({"llm_api_options": {"kv_cache_config": {"enable_block_reuse": True}}}, "block_reuse"),
        ({"engine_options": {"embedded": {"thread": 2}}}, "Did you mean 'threads'"),
        ({"engine_options": {"embedded": {"threads": True}}}, "should be an integer"),
        ({"accelerator": "hpu"}, "does not run on Gaudi"),
    ],
)
def test_unsupported_options_are_rejected_before_launch(sections, message):
    with pytest.raises(InputError, match=message):
        make_launch_config(**sections)


def test_inapplicable_options_are_noted_and_do_not_change_the_launch_config():
    options = {"attn_backend": "TRTLLM", "kv_cache_config": {"free_gpu_memory_fraction": 0.8}}
    launch_config = make_launch_config(llm_api_options=options)
    assert launch_config == make_launch_config()
    assert [note.split()[0] for note in launch_config.notes] == [
        "attn_backend",
        "kv_cache_config.free_gpu_memory_fraction",
    ]


def test_the_cases_of_a_sweep_share_a_launch_config():
    larger_scenario = {"target_isl": 256, "target_osl": 64, "target_concurrency": 8}
    assert make_launch_config(scenario=larger_scenario) == make_launch_config(
        benchmark={"mode": "latency", "seed": 3}
    )
