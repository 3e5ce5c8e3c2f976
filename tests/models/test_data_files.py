from pathlib import Path

import pytest
from huggingface_hub import constants
from pydantic import ValidationError
from workload_models import generate_requests, make_workload_recipe, write_jsonl

from harness.errors import InputError
from harness.models import hub
from harness.redaction.values import redact_recipe
from harness.results.series import compute_workload_key
from harness.spec.benchmark import Benchmark
from harness.spec.case import Case
from harness.spec.layers import parse_assignments
from harness.spec.loading import load_case
from harness.spec.settings import Settings

URL = "hf://datasets/org/chats@main/data/d.jsonl"
COMMIT = "a" * 40


@pytest.fixture
def snapshot_directory(tmp_path, monkeypatch):
    """The cached files of org/chats, at the revisions `main` and `refs/pr/1`."""
    repository = tmp_path / "hub" / "datasets--org--chats"
    (repository / "refs/refs/pr").mkdir(parents=True)
    for revision in ("main", "refs/pr/1"):
        (repository / "refs" / revision).write_text(COMMIT)
    (directory := repository / "snapshots" / COMMIT / "data").mkdir(parents=True)
    write_jsonl(directory / "d.jsonl", [{"input_ids": [5, 6], "output_tokens": 3}])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub._fetch_hub_file.cache_clear()
    return directory


@pytest.mark.parametrize(
    "repository",
    ["datasets/org/chats", "org/chats", f"org/chats@{COMMIT}", "datasets/org/chats@refs/pr/1",
     "datasets/org/chats@refs%2Fpr%2F1"],
)  # fmt: skip
def test_url_selects_the_cached_file(snapshot_directory, repository):
    file = Benchmark(dataset=f"hf://{repository}/data/d.jsonl").dataset
    assert hub.fetch_data_file(file) == snapshot_directory / "d.jsonl"


@pytest.mark.parametrize("url", ["hf://datasets/org/chats", "hf://org/chats/", "hf://a/b/*.json"])
def test_url_must_name_one_file(url):
    with pytest.raises(ValidationError, match="should name one file"):
        Benchmark(trace=url)


def test_hub_dataset_and_trace_are_sent(snapshot_directory, tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 99}')
    assert generate_requests(str(tmp_path), dataset=URL)[0][:3] == ([5, 6], 2, 3)
    row = {"timestamp": 0, "input_length": 7, "output_length": 4, "hash_ids": []}
    write_jsonl(snapshot_directory / "t.jsonl", [row])
    assert generate_requests(str(tmp_path), trace="hf://org/chats/data/t.jsonl")[0][1:3] == (7, 4)


def test_uncached_file_is_reported_offline(snapshot_directory):
    with pytest.raises(InputError, match=r"Dataset 'org/chats' has no x\.json in the local cache"):
        hub.fetch_data_file(Benchmark(dataset="hf://org/chats/x.json").dataset)


def test_workload_key_equals_that_of_a_local_copy(snapshot_directory):
    hub_key, local_key = (
        compute_workload_key(Case("a", make_workload_recipe("unused", dataset=file)), "CPU", False)
        for file in (URL, snapshot_directory / "d.jsonl")
    )
    assert hub_key == local_key


def test_stored_recipe_and_reproduce_command_keep_the_url():
    overrides = parse_assignments(["model=a/b", "concurrency=1", f"dataset={URL}"], "--set")
    case = load_case(None, overrides, Settings.from_cwd(), {})
    assert redact_recipe(case.recipe.dump_resolved())["benchmark"]["dataset"] == URL
    assert URL in case.reproduce_command


def test_recipes_check_does_not_fetch_the_file(cli, snapshot_directory):
    scenario = "scenario: {model: a/b, target_concurrency: 1}"
    Path("chat.yaml").write_text(f"{scenario}\nbenchmark:\n  dataset: hf://org/uncached/d.json\n")
    assert cli("recipes", "check", "chat.yaml").code == 0
