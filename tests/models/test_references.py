import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import constants
from planned import make_engine_plan, make_launch_config, make_recipe, parse_flags
from scripted_launch import make_machine
from sized_models import write_headers
from tiny_models import write_tiny_model
from workload_models import train_tokenizer, write_jsonl

from harness.engines.adapters.llamacpp import LlamaCppAdapter
from harness.errors import InputError
from harness.models import gguf, hub
from harness.models.references import get_model_reference, get_tokenizer_reference
from harness.models.tokenizer import encode_text, load_tokenizer
from harness.preparation import prepare_managed_case
from harness.sizing.prediction import predict_memory_size
from harness.spec.settings import Settings
from harness.workload.lengths import compute_length_distributions
from harness.workload.vocabulary import find_tokenizer, get_vocab_size

REVISION = {"revision": "v2"}


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """An offline hub cache in which org/model differs between the revisions `main` and `v2`."""
    repository = tmp_path / "hub/models--org--model"
    (repository / "refs").mkdir(parents=True)
    directories = {}
    for revision, commit, family, size in (
        ("main", "a" * 40, "wordpiece", 2048),
        ("v2", "b" * 40, "byte-level", 4096),
    ):
        (repository / "refs" / revision).write_text(commit)
        directory = directories[revision] = repository / "snapshots" / commit
        write_tiny_model(directory, vocab_size=size, max_position_embeddings=size // 8)
        train_tokenizer(family).save(str(directory / "tokenizer.json"))
        write_headers(directory / "model.safetensors", {"lm_head.weight": ("BF16", size, 64)})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield directories
    hub._fetch_hub_file.cache_clear()
    load_tokenizer.cache_clear()


@pytest.mark.parametrize(
    ("options", "engine_options", "tokenizer", "expected_model", "expected_tokenizer"),
    [
        ({}, {}, None, "org/model", "org/model"),
        ({}, {"sglang": REVISION}, None, "org/model", "org/model"),
        (REVISION, {}, None, "org/model@v2", "org/model@v2"),
        (REVISION, {"vllm": {"--revision": 7}}, None, "org/model@7", "org/model@7"),
        (REVISION, {"vllm": {"revision": None}}, None, "org/model", "org/model"),
        (REVISION, {"vllm": {"tokenizer-revision": "t"}}, None, "org/model@v2", "org/model@t"),
        (REVISION, {}, "org/model", "org/model@v2", "org/model@v2"),
        (REVISION, {"vllm": {"tokenizer_revision": "t"}}, "a/b", "org/model@v2", "a/b"),
        (
            {},
            {"vllm": {"tokenizer": "a/b", "tokenizer-revision": "t"}},
            "a/b",
            "org/model",
            "a/b@t",
        ),
        ({}, {"vllm": {"tokenizer": "a/b", "tokenizer-revision": "t"}}, None, *["org/model"] * 2),
    ],
)
def test_references_include_the_revisions_that_the_engine_loads(
    options, engine_options, tokenizer, expected_model, expected_tokenizer
):
    recipe = make_recipe(
        options=options,
        engine="vllm",
        engine_options=engine_options,
        benchmark={"tokenizer": tokenizer},
    )
    assert get_model_reference(recipe) == expected_model
    assert get_tokenizer_reference(recipe) == expected_tokenizer


def test_trtllm_accepts_hf_revision_as_an_alias():
    recipe = make_recipe(engine="trtllm", engine_options={"trtllm": {"--hf_revision": "v2"}})
    assert get_model_reference(recipe) == "org/model@v2"


def test_a_local_directory_has_no_revision(tmp_path):
    directory = str(write_tiny_model(tmp_path / "model@1"))
    reference = get_model_reference(make_recipe(model=directory, options=REVISION))
    assert (reference, hub.read_context_length(reference)) == (directory, 2048)


def test_prompts_use_the_vocabulary_and_tokenizer_of_the_revision(snapshots, tmp_path):
    text = "one,   two;\n\n\n three"
    dataset = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text, "output_tokens": 1}])
    lengths = []
    for revision, expected_limit in (("main", 2048), ("v2", 4096)):
        recipe = make_recipe(options={"revision": revision}, benchmark={"dataset": dataset})
        expected_ids = encode_text(load_tokenizer(str(snapshots[revision])), text)
        assert get_vocab_size(recipe) == expected_limit
        assert encode_text(find_tokenizer(recipe), text) == expected_ids
        assert compute_length_distributions(recipe).isl.max_length == len(expected_ids)
        lengths.append(len(expected_ids))
    assert lengths[0] != lengths[1]


def test_legacy_tokenizer_is_converted_at_the_revision(snapshots):
    tokenizer = train_tokenizer("byte-level")
    (snapshots["v2"] / "tokenizer.json").unlink()
    (snapshots["v2"] / "config.json").write_text('{"model_type": "gpt2"}')
    tokenizer.model.save(str(snapshots["v2"]))
    expected_ids = encode_text(tokenizer, "one two")
    assert encode_text(load_tokenizer("org/model@v2"), "one two") == expected_ids


def test_the_context_limit_is_that_of_the_revision(snapshots, cli):
    recipe = make_recipe(isl=600, options=REVISION, engine="vllm")
    with pytest.raises(InputError, match="is 512"):
        prepare_managed_case(SimpleNamespace(recipe=recipe), Settings(), make_machine(0))
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe.dump_resolved()))
    assert "is 512" in cli("dataset", "--recipe", "recipe.yaml").err


def test_sizing_reads_the_checkpoint_of_the_revision(snapshots):
    for directory in snapshots.values():  # Too large for the estimate that ignores the headers.
        write_tiny_model(directory, intermediate_size=2**20)
    plan = make_engine_plan("embedded", REVISION, accelerator=None)
    local_plan = make_engine_plan("embedded", model=str(snapshots["v2"]), accelerator=None)
    machine = replace(make_machine(0), memory_bytes=2**40)
    size = predict_memory_size(plan, machine, Settings())
    assert size is not None
    assert size == predict_memory_size(local_plan, machine, Settings())


def test_fit_sizes_the_revision_of_a_recipe(snapshots, cli, monkeypatch):
    monkeypatch.setattr("harness.sizing.checkpoint.load_structures", lambda configs: ["not built"])
    recipe = make_recipe(options=REVISION, engine="vllm")
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe.dump_resolved()))
    report = json.loads(cli("fit", "--recipe", "recipe.yaml", "--gpu", "H100", "--json").out)
    assert report["weights_bytes"] == 4096 * 64 * 2


def test_llamacpp_converts_each_revision_to_a_separate_file(snapshots, monkeypatch):
    def write_source_path(model, precision, path):
        path.write_text(str(hub.fetch_weight_files(model)[0].parent))

    monkeypatch.setattr(gguf, "convert_to_gguf", write_source_path)
    for options in ({}, REVISION):
        LlamaCppAdapter().prepare_launch(make_engine_plan("llamacpp", options))
    for options, revision in (({}, "main"), (REVISION, "v2")):
        path = Path(parse_flags(make_launch_config("llamacpp", options))["--model"])
        assert path.read_text() == str(snapshots[revision])
    with pytest.raises(InputError, match="only to a model that is converted"):
        make_launch_config("llamacpp", REVISION, {"model": "model.gguf"})
