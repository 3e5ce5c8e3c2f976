import json
from pathlib import Path

import pytest
from workload_models import (
    count_common_prefix,
    generate_requests,
    make_workload_generator,
    make_workload_recipe,
    write_jsonl,
)

from harness.errors import InputError
from harness.models.tokenizer import encode_text, load_tokenizer
from harness.workload import rows
from harness.workload.lengths import compute_length_distributions

ID_ROWS = [
    {"task_id": 0, "input_ids": [1, 10, 11, 12], "prompt": "ids win", "output_tokens": 5},
    {"task_id": 1, "logits": [1, 10, 11, 13, 14], "output_tokens": 6},
    {"task_id": 2, "input_ids": [20, 21], "output_tokens": 7},
]
TEXTS = ["Summarize this report, please.", "Summarize this poem.", "¿Qué tal?\u2028Bien.", "Hi"]


@pytest.fixture
def ids_file(tmp_path):
    return write_jsonl(tmp_path / "ids.jsonl", ID_ROWS)


@pytest.fixture
def text_file(tmp_path):
    return write_jsonl(
        tmp_path / "text.jsonl", [{"prompt": text, "output_tokens": 2} for text in TEXTS]
    )


def test_token_ids_are_sent_unchanged_with_their_shared_prefix_lengths(dummy_model, ids_file):
    assert generate_requests(dummy_model, dataset=ids_file) == [
        ([1, 10, 11, 12], 4, 5, None, 3),
        ([1, 10, 11, 13, 14], 5, 6, None, 3),
        ([20, 21], 2, 7, None, 0),
    ]
    assert (
        compute_length_distributions(
            make_workload_recipe("unused", dataset=ids_file)
        ).max_sequence_length
        == 11
    )


def test_text_is_sent_unchanged_unless_ids_are_requested(text_model, text_file):
    ids = [encode_text(load_tokenizer(text_model), text) for text in TEXTS]
    requests = generate_requests(text_model, dataset=text_file)
    assert [request.prompt for request in requests] == TEXTS
    assert [request.input_tokens for request in requests] == list(map(len, ids))
    assert [
        request.prompt
        for request in generate_requests(text_model, dataset=text_file, prompts="ids")
    ] == ids


def test_warmup_and_repeats_do_not_cache_measured_prefixes(dummy_model, ids_file):
    generator = make_workload_generator(dummy_model, dataset=ids_file, repeats=3)
    rounds = [
        [request.prompt for request in generator.build_round(n).generate_requests()]
        for n in range(3)
    ]
    for first, second, third in rounds:
        assert (first[0], first[2:], third[1:]) == (1, [11, 12], [21])
        assert count_common_prefix(first, second) == 3
    assert (
        len({prompts[0][1] for prompts in rounds})
        == len({prompts[2][0] for prompts in rounds})
        == 3
    )
    warmup = [request.prompt for request in generator.build_warmup().generate_requests()]
    assert list(map(len, warmup)) == [4, 5, 2]
    assert {prompt[0] for prompt in warmup}.isdisjoint({1, 20})
    assert "prefix cache" in generator.notes[0]


def test_repeated_text_has_a_different_first_token_and_the_same_length(any_text_model, text_file):
    tokenizer = load_tokenizer(any_text_model)
    first, second = (generate_requests(any_text_model, n, dataset=text_file) for n in (0, 1))
    assert second[0].prompt.endswith("this report, please.")
    for before, after in zip(first, second, strict=True):
        old, new = encode_text(tokenizer, before.prompt), encode_text(tokenizer, after.prompt)
        assert old[0] != new[0]
        assert len(new) == after.input_tokens == before.input_tokens


@pytest.mark.parametrize("as_array", [True, False])
def test_sharegpt_uses_the_first_question_and_its_answer_length(text_model, tmp_path, as_array):
    chats = [
        [("gpt", "Left over."), ("human", "Why?"), ("gpt", "Just because."), ("human", "Oh")],
        [("human", "Never answered")],
        [("system", "Be brief."), ("user", "How?"), ("assistant", "So.")],
    ]
    data = [
        {"conversations": [{"from": role, "value": value} for role, value in chat]}
        for chat in chats
    ]
    path = write_jsonl(tmp_path / "chats.json", data)
    if as_array:
        path.write_text("\ufeff" + json.dumps(data, indent=2))
    generator = make_workload_generator(text_model, dataset=path)
    assert [
        (request.prompt, request.output_tokens)
        for request in generator.build_round(0).generate_requests()
    ] == [
        ("Why?", generator.count_tokens("Just because.")),
        ("How?", generator.count_tokens("So.")),
    ]
    assert generator.notes == (
        "chats.json: conversations whose system prompt or earlier turns are not sent: 2.",
        "chats.json: conversations whose later turns are not sent: 1.",
        "chats.json: skipped conversations without an answered question: 1.",
    )


def test_rows_without_output_tokens_use_the_target_osl_with_a_note(dummy_model, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [5]}])
    assert generate_requests(dummy_model, dataset=path, osl=9)[0].output_tokens == 9
    assert "target OSL of 9" in make_workload_generator(dummy_model, dataset=path, osl=9).notes[0]


def test_ids_are_sent_as_text_only_if_the_token_count_is_preserved(text_model, tmp_path):
    tokenizer = load_tokenizer(text_model)
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": encode_text(tokenizer, "Hello there")}])
    assert generate_requests(text_model, dataset=path, endpoint="chat")[0].prompt == "Hello there"
    word = generate_requests(text_model, isl=50, prompts="text")[0].prompt.replace(" ", "")
    path = write_jsonl(
        tmp_path / "b.jsonl", [{"input_ids": list(map(tokenizer.token_to_id, word))}]
    )
    with pytest.raises(InputError, match=r"b\.jsonl:1: this run sends text"):
        generate_requests(text_model, dataset=path, endpoint="chat")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_requests": 4}, "num_requests: 4 requests are needed"),
        ({"rate": 2, "duration_s": 2}, "duration_s: 4 requests are needed"),
        ({"duration_s": 2}, "could exhaust the dataset"),
    ],
)
def test_dataset_is_never_cycled(ids_file, settings, message):
    with pytest.raises(InputError, match=message) as error:
        compute_length_distributions(make_workload_recipe("unused", dataset=ids_file, **settings))
    assert error.value.field_path == f"benchmark.{list(settings)[-1]}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "contains no requests"),
        (b'{"input_ids": [5]}', ":1: has no output_tokens"),
        (b'\n{"title": "a", "output_tokens": 1}', ":2: has no prompt"),
        (b'{"input_ids": [5], "output_tokens": 0}', r":1: output_tokens.*found 0"),
        (b'{"input_ids": [5, -1], "output_tokens": 1}', r":1: input_ids\[1\]"),
        (b'{"input_ids": [5000], "output_tokens": 1}', ":1: token id 5000 exceeds"),
        (b'{"input_ids": [5], "lora_request": {"a": 1}}', ":1: lora_request is not supported"),
        (b'{"input_ids": [5],}', ":1: .*malformed"),
        (b'[{"input_ids": [5], "output_tokens": 1}, 7]', "item 2: Expected object"),
        (b'[{"prompt": "\\ud800", "output_tokens": 1}]', "d.jsonl:1: item 1: "),
        (b"[" * 100_000, "not a JSON array"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_dataset_is_rejected_with_its_line_number(dummy_model, tmp_path, content, message):
    path = tmp_path / "d.jsonl"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        generate_requests(dummy_model, dataset=path, osl=None)


def test_missing_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    path = tmp_path / "d.jsonl"
    recipe = make_workload_recipe("unused", dataset=path)
    with pytest.raises(InputError, match="No such file"):
        compute_length_distributions(recipe)
    monkeypatch.setattr(rows, "MAX_LINE_MIB", 1)
    for size_mib, message in ((2, ":1: longer than"), (rows.MAX_FILE_MIB + 1, "larger than")):
        with path.open("wb") as file:
            file.truncate(size_mib * 2**20)
        with pytest.raises(InputError, match=message):
            compute_length_distributions(recipe)


@pytest.mark.parametrize("prompt_format", ["auto", "text"])
def test_command_output_round_trips_as_a_recipe_dataset(cli, text_model, prompt_format):
    flags = ["--model", text_model, "--isl", 20, "--osl", 4, "--set", f"prompts={prompt_format}"]
    result = cli("dataset", *flags, "--num-requests", 5)
    path = Path(result.out.strip())
    assert (result.code, path.parent) == (0, Path("datasets"))
    key = "prompt" if prompt_format == "text" else "input_ids"
    requests = generate_requests(text_model, dataset=path.resolve())
    assert [json.loads(line) for line in path.read_text().splitlines()] == [
        {"task_id": n, key: request.prompt, "output_tokens": 4}
        for n, request in enumerate(requests)
    ]
    assert [request.input_tokens for request in requests] == [20] * 5
    assert cli("dataset", *flags, "--num-requests", 5, "--seed", 1).out != result.out


def test_command_writes_nothing_on_invalid_input(cli, dummy_model, ids_file):
    before = ids_file.read_text()
    for flags, message in (
        (["--isl", 510, "--osl", 3], "is 512"),
        (["--isl", 5, "--osl", 3, "--set", "duration_s=5"], "--num-requests"),
        (["--isl", 5, "--osl", 3, "--out", ids_file / "below"], "--out"),
        (["--set", f"dataset={ids_file}", "--out", ids_file], "the input file"),
    ):
        result = cli("dataset", "--model", dummy_model, *flags)
        assert result.code == 2
        assert message in result.err
    assert ids_file.read_text() == before
    assert not Path("datasets").exists()
