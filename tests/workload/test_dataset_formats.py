import json

import pyarrow.parquet
import pytest
from workload_models import make_workload_recipe, write_jsonl

from harness.errors import InputError
from harness.models.tokenizer import encode_text, load_tokenizer
from harness.workload import json_array, rows
from harness.workload.dataset_formats import parse_row
from harness.workload.datasets import read_dataset

QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
TEXT_PARTS = [{"type": "text", "text": "Wh"}, {"type": "text", "text": "y?"}]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "a.png"}}


def read_rows(path):
    return list(rows.read_json_rows(path, dict, ""))


@pytest.mark.parametrize(
    ("row", "expected_output"),
    [
        ({"prompt": "Why?", "id": 3, "category": "qa", "reference": ["So."], "images": []}, None),
        ({"text": "Why?", "output_length": 4, "input_length": 2}, 4),
        ({"question": "Why?", "output_tokens_count": "4", "answer": "So."}, 4),
        ({"Prompt": "Why?", "maxTokens": 4.0, "output_tokens": 4, "input_ids": None}, 4),
        ({"prompt": "Why?", "messages": [QUESTION, ANSWER]}, None),
        ({"instruction": "Why?", "input": ""}, None),
        ({"question_id": 1, "turns": ["Why?", "And?"]}, None),
        ({"prompt_id": 1, "prompt": ["Why?", "And?"]}, None),
        ({"content": TEXT_PARTS}, None),
        ({"messages": [QUESTION], "max_completion_tokens": 4}, 4),
        ({"messages": [QUESTION, ANSWER]}, "So."),
        ({"conversation": [QUESTION, ANSWER], "model": "vicuna", "turn": 1}, "So."),
        ({"conversations": [{"value": "Why?"}, {"value": "So."}]}, "So."),
        ({"conversations": [{"from": "Human", "content": TEXT_PARTS}, ANSWER]}, "So."),
        ({"conversations": [QUESTION, ANSWER], "output_tokens": 4}, 4),
    ],
)
def test_row_gives_its_prompt_and_output(row, expected_output):
    assert parse_row("d:1", row, {})[:2] == ("Why?", expected_output)


def test_later_turns_and_empty_conversations_are_counted():
    assert parse_row("d:1", {"turns": ["a"]}, {}).omissions == ()
    assert "later turns" in parse_row("d:1", {"turns": ["a", "b"]}, {}).omissions[0]
    assert parse_row("d:1", {"id": "a", "conversations": []}, {}).prompt is None


def test_field_that_changes_the_request_is_rejected():
    fields = """
        image image_files imageUrl img_0 images audio input_audio mp3 video_path multi_modal_data
        media_paths prompt_embeds lora_request lora_name adapter model tools tool_choice functions
        system system_prompt prefix context input prompt_1 texts timestamp arrival_time delay
        session_id hash_ids temperature top_p top_k repetition_penalty seed n stop stop_token_ids
        response_format guided_json sampling_params extra_body ignore_eos min_tokens logit_bias
        turns message
    """
    for field in fields.split():
        with pytest.raises(InputError, match=rf"^d:7: {field} is not supported \(found 0\)"):
            parse_row("d:7", {"prompt": "Why?", field: 0}, {})


def test_row_may_repeat_a_value_that_every_request_has(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [5], "n": 1, "temperature": 0.7}])
    recipe = make_workload_recipe("unused", extra_body={"temperature": 0.7})
    assert len(read_dataset(path, recipe).records) == 1
    with pytest.raises(InputError, match=r"d\.jsonl:1: temperature"):
        read_dataset(path, make_workload_recipe("unused"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "a"}, r"fields title\).*ShareGPT \(conversations.*Spec-Bench \(turns"),
        ({"prompt": "a", "max_tokens": 4, "output_len": 5}, "output lengths .* differ"),
        ({"prompt": "a", "max_tokens": True}, "max_tokens: Expected int"),
        ({"prompt": "a", "max_tokens": "1.000"}, "max_tokens: .*found '1.000'"),
        ({"conversations": [{"from": "me", "value": "a"}, ANSWER]}, "unknown role 'me'"),
        ({"prompt": True}, "prompt: Expected"),
        ({"turns": []}, "turns is empty"),
        ({"turns": [{"text": "a"}]}, r"turns\[0\]: Expected str"),
        ({"content": [*TEXT_PARTS, IMAGE_PART]}, "content: image_url is not supported"),
        ({"messages": [{"content": [{"type": "image"}]}]}, r"messages\[0\]: .* type 'image'"),
        ({"messages": [{"role": "system", "content": "a"}, QUESTION]}, "roles system, user"),
        ({"messages": [QUESTION, ANSWER, QUESTION]}, "chat history"),
        ({"conversations": [QUESTION | {"images": ["a"]}, ANSWER]}, r"\[0\]: images is not"),
        ({"conversations": [QUESTION, ANSWER | {"tool_calls": [1]}]}, r"\[1\]: tool_calls"),
        ({"conversation": [{"human": "a"}]}, "has no value or content"),
    ],
)
def test_unsupported_row_is_rejected(row, message):
    with pytest.raises(InputError, match=f"^d:7: .*{message}"):
        parse_row("d:7", row, {})


def test_parquet_rows_are_read(text_model, tmp_path):
    path = tmp_path / "d.parquet"
    table = {"turns": [["Why?", "And?"], ["How?"]], "max_tokens": [None, 3], "image": [None, None]}
    pyarrow.parquet.write_table(pyarrow.table(table), path)
    records = read_dataset(path, make_workload_recipe(text_model, osl=9)).records
    assert [(record.text, record.output_tokens) for record in records] == [("Why?", 9), ("How?", 3)]
    assert records[1].source_location == f"{path}: row 2"
    assert records[1].token_ids.tolist() == encode_text(load_tokenizer(text_model), "How?")
    path.write_text("{}")
    with pytest.raises(InputError, match=r"d\.parquet: cannot be read as Parquet"):
        read_rows(path)


@pytest.mark.parametrize("read_size", [1, 2, 7, 4096])
def test_json_array_items_do_not_depend_on_the_read_size(tmp_path, monkeypatch, read_size):
    items = [{"a": '"],{\\ é😀', "b": [-1.5e10, None, False]}, {}, {"c": {"d": 12345}}]
    path = tmp_path / "d.json"
    path.write_text(json.dumps(items, indent=1))
    monkeypatch.setattr(json_array, "MIB", read_size)
    monkeypatch.setattr(rows, "MAX_LINE_MIB", 1000)
    locations = [f"{path}:2: item 1", f"{path}:10: item 2", f"{path}:11: item 3"]
    assert read_rows(path) == list(zip(locations, items, strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[{},\n{}", ":2: not a JSON array: expected ',', found the end of the file"),
        ('[{},\n{"a": "b', ":2: not a JSON array: Unterminated string"),
        ('[{},\n{\n"a" 1}]', ":3: not a JSON array: Expecting ':'"),
        ("[{}]\n[{}]", ":2: not a JSON array: more text follows"),
        ('[{"a": "' + "b" * 2**20 + '"}]', ":1: item 1: longer than the limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_invalid_json_array_is_rejected_with_its_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(rows, "MAX_LINE_MIB", 1)
    (path := tmp_path / "d.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_rows(path)


def test_row_limit_holds_for_a_json_array_on_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_REQUESTS", 3)
    (path := tmp_path / "d.json").write_text(json.dumps([{"input_ids": [5]}] * 5))
    for read_file in (rows.check_line_count, read_rows):
        with pytest.raises(InputError, match="limit of 3 lines or rows"):
            read_file(path)
