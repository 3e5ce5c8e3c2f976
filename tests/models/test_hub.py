import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from workload_models import train_tokenizer, write_model_directory

from harness.errors import InputError
from harness.models.hub import (
    fetch_model_file,
    fetch_weight_files,
    read_config,
    read_context_length,
)
from harness.models.tokenizer import encode_text, load_tokenizer
from harness.sizing.headers import read_tensor_headers


def make_rope_config(length, original=None, **scaling):
    scaling |= {"original_max_position_embeddings": original} if original else {}
    return {"max_position_embeddings": length, "rope_scaling": scaling}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"max_position_embeddings": 2048, "rope_scaling": None}, 2048),
        ({"n_positions": 1024}, 1024),
        ({"max_position_embeddings": 8192, "model_max_length": 131072}, 131072),
        ({"text_config": {"n_positions": 4096}, "vision_config": {"seq_length": 9}}, 4096),
        ({"thinker_config": {"text_config": {"max_position_embeddings": 32768}}}, 32768),
        ({"text_config": {"model_type": "llama"}}, None),
        ({"n_positions": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, 64),
        (make_rope_config(131072, rope_type="llama3", factor=8, original=8192), 131072),
        (make_rope_config(32768, type="yarn", factor=4.0, original=32768), 131072),
        (make_rope_config(163840, type="yarn", factor=40, original=4096), 163840),
        (make_rope_config(4096, type="linear", factor=4), 16384),
        (make_rope_config(131072, rope_type="linear", factor=8) | {"model_type": "gemma3_text"},
         131072),
        (make_rope_config(4096, type="novel", factor=4), None),
        (make_rope_config(4096, type="yarn"), None),
        ({"max_position_embeddings": "long"}, None),
    ],
)  # fmt: skip
def test_context_length_is_none_for_an_ambiguous_config(tmp_path, config, expected):
    assert read_context_length(write_model_directory(tmp_path, **config)) == expected


def test_config_file_is_a_model_without_other_files(tmp_path):
    path = tmp_path / "llama.json"
    path.write_text('\ufeff{"vocab_size": 7}')
    assert read_config(str(path)) == {"vocab_size": 7}
    assert load_tokenizer(str(path)) is None


def test_missing_or_corrupt_model_is_reported(tmp_path):
    assert read_context_length(str(tmp_path)) is None
    with pytest.raises(InputError, match=r"has no config\.json"):
        read_config(str(tmp_path))
    with pytest.raises(InputError, match="no such model directory"):
        fetch_model_file(str(tmp_path / "missing"), "config.json")
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_text("{\n,}")
    with pytest.raises(InputError, match=r"config\.json:2: not valid JSON"):
        read_config(str(tmp_path))
    with pytest.raises(InputError, match="not a tokenizer"):
        load_tokenizer(str(tmp_path))


def test_weight_files_are_all_shards_in_the_index(tmp_path):
    with pytest.raises(InputError, match="load_format: dummy") as error:
        fetch_weight_files(str(tmp_path))
    assert error.value.field_path == "llm_api_options.load_format"
    index = {"weight_map": {"a": "2.safetensors", "b": "1.safetensors", "c": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "1.safetensors").touch()
    with pytest.raises(InputError, match=r"2\.safetensors is missing"):
        fetch_weight_files(str(tmp_path))
    (tmp_path / "2.safetensors").touch()
    assert [path.stem for path in fetch_weight_files(str(tmp_path))] == ["1", "2"]


def test_tokenizer_truncation_and_padding_are_disabled(tmp_path):
    tokenizer = train_tokenizer("byte-level")
    expected = encode_text(tokenizer, "one two three four")
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=99)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert encode_text(load_tokenizer(str(tmp_path)), "one two three four") == expected


def test_legacy_tokenizer_is_converted(tmp_path):
    tokenizer = train_tokenizer("byte-level")
    tokenizer.model.save(write_model_directory(tmp_path, model_type="gpt2"))
    expected_ids = encode_text(tokenizer, "one two")
    assert encode_text(load_tokenizer(str(tmp_path)), "one two") == expected_ids


SAFETENSORS_HEADER = b'{"w": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]}}'
HUB_FILES = {
    ("main", "config.json"): b"{}",
    ("v2", "config.json"): b'{"version": 2}',
    ("v2", "model.safetensors"): len(SAFETENSORS_HEADER).to_bytes(8, "little") + SAFETENSORS_HEADER,
}


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves HUB_FILES as org/open, and returns the real hub's error codes for other requests."""

    def do_HEAD(self):
        self.body = b""
        if "/resolve/" not in self.path:
            self.send_error(404)
            return
        self.server.request_paths.append(self.path)
        _, _, model, *_, revision, name = self.path.split("/")
        commit = {"main": "a" * 40, "v2": "b" * 40}.get(revision)
        status, code = {
            "open": (404, "EntryNotFound" if commit else "RevisionNotFound"),
            "gated": (403, "GatedRepo"),
            "mirrored": (404, ""),
        }.get(model, (401, "RepoNotFound"))
        self.body = HUB_FILES.get((revision, name), b"") if status == 404 else b""
        self.send_response(200 if self.body else status)
        self.send_header("X-Error-Code", "" if self.body else code)
        self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", f'"{hashlib.sha1(self.body).hexdigest()}"')
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


LOAD_MODELS_SCRIPT = """
import sys
from harness.errors import InputError
from harness.sizing.headers import read_tensor_headers
from harness.models.hub import read_config
from harness.models.tokenizer import load_tokenizer
for model in sys.argv[1:]:
    try:
        tensors = read_tensor_headers(model, {}) if model.endswith("@v2") else ()
        print(read_config(model), load_tokenizer(model), *tensors)
    except InputError as error:
        print(error)
assert not {"torch", "transformers"} & set(sys.modules)
"""


def test_hub_responses_are_cached_and_errors_have_a_remedy(tmp_path):
    def load_models(*models):
        hub_env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
        }
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= hub_env
        env["XDG_CACHE_HOME"] = str(tmp_path)
        command = [sys.executable, "-c", LOAD_MODELS_SCRIPT, *models]
        return subprocess.check_output(command, env=env, text=True).splitlines()

    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.request_paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            public, pinned, mirrored, gated, unknown, no_revision = load_models(
                "org/open", "org/open@v2", "org/mirrored", "org/gated@v3", "org/x", "org/open@v3"
            )
            server.request_paths.clear()
            assert load_models("org/open") == [public] == [mirrored] == ["{} None"]
        finally:
            server.shutdown()
    assert server.request_paths == []
    assert pinned == "{'version': 2} None w"
    assert "has no revision 'v3'" in no_revision
    assert "Accept its licence at https://huggingface.co/org/gated," in gated
    assert "neither a directory nor a model" in unknown


@pytest.mark.parametrize(("configured_s", "expected_s"), [(1_500_000_000, 86_400), (60, 60)])
@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_hub_timeouts_are_capped_at_one_day(monkeypatch, name, configured_s, expected_s):
    monkeypatch.setenv(name, str(configured_s))
    monkeypatch.setattr(constants, name, configured_s)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="local cache"):
        read_config("org/uncached")
    assert (getattr(constants, name), os.environ[name]) == (expected_s, str(expected_s))


def test_hub_timeouts_are_capped_if_headers_are_read_first(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_tensor_headers("org/uncached", {}) == {}
    assert constants.HF_HUB_ETAG_TIMEOUT == 86_400
