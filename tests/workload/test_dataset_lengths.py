import json
from pathlib import Path

import pytest
from workload_models import make_workload_recipe, write_jsonl

from harness.errors import InputError
from harness.workload import datasets
from harness.workload.context_limit import ContextLimit
from harness.workload.lengths import compute_length_distributions

SERVER_LIMIT = ContextLimit(64, "the server")


def write_id_rows(path, *lengths):
    return write_jsonl(path, [{"input_ids": [5] * n, "output_tokens": 4} for n in lengths])


def test_osl_flag_applies_to_rows_without_an_output_length(cli, dummy_model, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [5]}, {"input_ids": [6], "osl": 9}])
    result = cli("dataset", "--model", dummy_model, "--set", f"dataset={path}", "--osl", 4)
    lines = Path(result.out.strip()).read_text().splitlines()
    assert [json.loads(line)["output_tokens"] for line in lines] == [4, 9]


@pytest.mark.parametrize("command", ["dataset", "plan"])
@pytest.mark.parametrize("name", ["isl", "osl"])
def test_length_flag_without_effect_is_rejected(cli, dummy_model, tmp_path, command, name):
    flags = ["--set", f"dataset={write_id_rows(tmp_path / 'd.jsonl', 1)}", "--concurrency", 1]
    result = cli(command, "--model", dummy_model, *flags, f"--{name}", 4)
    assert result.code != 0
    assert f"target_{name} has no effect" in result.out + result.err


def test_row_beyond_the_context_is_named_with_and_without_the_cache(tmp_path):
    recipe = make_workload_recipe("unused", dataset=write_id_rows(tmp_path / "d.jsonl", 60, 61, 1))
    for _ in range(2):
        with pytest.raises(InputError, match=r"d\.jsonl:2: .* 65 tokens .* the server is 64"):
            compute_length_distributions(recipe, SERVER_LIMIT)
        assert compute_length_distributions(recipe).max_sequence_length == 65


def test_trace_row_beyond_the_context_is_named(tmp_path):
    row = {"timestamp": 0, "input_length": 8, "output_length": 4, "hash_ids": []}
    path = write_jsonl(tmp_path / "t.jsonl", [row, row | {"input_length": 61}])
    with pytest.raises(InputError, match=r"t\.jsonl:2: .* 65 tokens"):
        compute_length_distributions(make_workload_recipe("unused", trace=path), SERVER_LIMIT)


@pytest.mark.parametrize(("length", "max_seq_len"), [(600, 1024), (100, 64)])
def test_plan_names_the_row_beyond_a_limit(cli, dummy_model, tmp_path, length, max_seq_len):
    path = write_id_rows(tmp_path / "d.jsonl", 1, length, 1)
    flags = ["--set", f"dataset={path}", "--set", f"llm_api_options.max_seq_len={max_seq_len}"]
    result = cli("plan", "--model", dummy_model, "--concurrency", 1, "--json", *flags)
    assert "d.jsonl:2" in result.out + result.err


@pytest.mark.parametrize(
    ("repeat_count", "context_limit", "message"),
    [
        (600_000, None, "the limit of 1 MiB"),
        (1000, SERVER_LIMIT, "the context length of the server, 64 tokens"),
        (1000, None, "the limit for text, 500 tokens"),
    ],
)
@pytest.mark.parametrize("name", ["prompt", "answer"])
def test_long_text_is_rejected_before_it_is_tokenized_whole(
    text_model, tmp_path, monkeypatch, name, repeat_count, context_limit, message
):
    for constant, value in {"MAX_TEXT_MIB": 1, "MAX_TEXT_TOKENS": 500, "_BATCH_BYTES": 99}.items():
        monkeypatch.setattr(datasets, constant, value)
    texts = {"prompt": "a", "answer": "a", name: "a " * repeat_count}
    row = {"conversations": [{"value": text} for text in texts.values()]}
    recipe = make_workload_recipe(text_model, dataset=write_jsonl(tmp_path / "d.jsonl", [row]))
    with pytest.raises(InputError, match=f"d.jsonl:1: the {name} exceeds {message}"):
        compute_length_distributions(recipe, context_limit)


def test_reading_ends_at_the_first_batch_beyond_the_context(text_model, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "_BATCH_BYTES", 300)
    path = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a " * 100}] * 2 + ["not a row"])
    with pytest.raises(InputError, match=r"d\.jsonl:1: this request takes"):
        compute_length_distributions(make_workload_recipe(text_model, dataset=path), SERVER_LIMIT)
