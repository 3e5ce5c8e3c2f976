import hashlib
import json
import random
from itertools import combinations

import pytest
from workload_models import (
    count_common_prefix,
    generate_requests,
    make_workload_generator,
    make_workload_recipe,
    write_jsonl,
)

from harness.errors import InputError
from harness.workload.trace_formats import TRACE_FORMATS
from harness.workload.traces import read_trace

SCHEDULE = [(0, 600, 4), (1.5, 1100, 5), (4, 20, 6)]
BURSTGPT_HEADER = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
BURSTGPT = BURSTGPT_HEADER + (
    "5,GPT-4,600,4,604,API log\n"
    "6,ChatGPT,9,0,9,API log\n"
    "6,ChatGPT,0,3,3,API log\n"
    "6.5,ChatGPT,1100,5,1105,Conversation log\n"
    "9,ChatGPT,20,6,26,API log\n"
)
BURSTGPT_WITH_SESSIONS = (
    "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "19000000.0,ab-1,43,GPT-4,600,4,604,Conversation log\n"
    "19000001.5,,2,ChatGPT,1100,5,1105,API log\n"
    "19000004.0,ab-1,0,GPT-4,20,6,26,Conversation log\n"
)
AZURE_2024 = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00+00:00,600,4\n"
    "2024-05-10 00:00:01.500000+00:00,1100,5\n2024-05-10 00:00:04+00:00,20,6"
)
AZURE_MULTIMODAL = (
    "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
    "2024-10-15T12:00:00.269Z,0,770,491\n2024-10-15T12:00:05.819Z,2,949,126\n"
)


def format_rows(
    names=("timestamp", "input_length", "output_length"), unit=1000, block_tokens=None, **fields
):
    rows = []
    for due_s, isl, osl in SCHEDULE:
        row = dict(zip(names, (due_s * unit, isl, osl), strict=False)) | fields
        if block_tokens:
            row["hash_ids"] = list(range(-(-isl // block_tokens)))
        rows.append(json.dumps(row) + "\n")
    return "".join(rows)


@pytest.fixture
def read_text(tmp_path):
    def read_trace_text(text, **settings):
        path = tmp_path / "trace"
        path.write_text(text)
        return read_trace(path, make_workload_recipe("unused", trace=path, **settings))

    return read_trace_text


@pytest.mark.parametrize(
    "text",
    [
        BURSTGPT,
        "Week 1\n" + BURSTGPT.replace(",", ";"),
        BURSTGPT_WITH_SESSIONS,
        AZURE_2024,
        format_rows(unit=1, block_tokens=16, chat_id=1, parent_chat_id=-1, type="search", turn=1),
        format_rows(unit=1, chat_id=1),
        format_rows(),
        format_rows(hash_ids=None, session_id="a", delay=0, extra={}, n=1, images=[]),
        format_rows(("created_time", "input_tokens", "output_tokens"), block_tokens=512),
        "[" + ",".join(format_rows(block_tokens=512).splitlines()) + "]",
        "".join(reversed(format_rows(block_tokens=512).splitlines(keepends=True))),
    ],
)
def test_published_forms_give_the_same_schedule(read_text, text):
    assert list(read_text(text)) == SCHEDULE


def test_row_without_an_output_length_takes_target_osl(read_text):
    trace = read_text(format_rows(("timestamp", "input_length")), osl=9)
    assert [request.output_tokens for request in trace] == [9, 9, 9]


@pytest.mark.parametrize(
    ("text", "settings", "notes"),
    [
        (BURSTGPT, {}, ["failed requests (input or output length 0) left out: 2"]),
        (BURSTGPT, {"num_requests": 1}, []),
        (BURSTGPT_WITH_SESSIONS, {}, []),
        (format_rows(group_id=4), {}, ["unknown fields not used: 'group_id'"]),
        (
            format_rows(chat_id=1, type="image"),
            {},
            ["requests of type image replayed as text of equal length: 3"],
        ),
    ],
)
def test_notes_report_what_is_not_replayed(dummy_model, tmp_path, text, settings, notes):
    (path := tmp_path / "trace").write_text(text)
    generator = make_workload_generator(dummy_model, trace=path, **settings)
    assert list(generator.notes) == [f"trace: {note}." for note in notes]


@pytest.mark.parametrize("settings", [{"num_requests": 3}, {"duration_s": 3}])
def test_selection_takes_the_earliest_requests_of_unsorted_rows(read_text, settings):
    rows = "".join(f"{time},a,{time},1,0,b\n" for time in (11, 10, 14, 13, 12, 15))
    trace = read_text(BURSTGPT_HEADER + rows, **settings)
    assert list(trace) == [(0, 10, 1), (1, 11, 1), (2, 12, 1)]
    assert [trace.get_source_location(index)[-7:] for index in range(3)] == [
        "trace:3", "trace:2", "trace:6"
    ]  # fmt: skip


def test_duration_may_end_in_a_long_run_of_failed_requests(read_text):
    rows = "0,a,5,1,6,b\n" + "9,a,0,0,0,b\n" * 1500 + "10,a,5,1,6,b\n"
    assert list(read_text(BURSTGPT_HEADER + rows, duration_s=5)) == [(0, 5, 1)]


@pytest.mark.parametrize(
    ("text", "shared_tokens"),
    [
        (format_rows(block_tokens=64), 640),
        (format_rows(block_tokens=100, block_size=100), 600),
        (format_rows(hash_ids=[2**64 - 1]).replace("1100", "5000"), 512),
        (format_rows(hash_ids=["9f2c"]).replace("1100", "5000"), 512),
    ],
)
def test_block_size_is_declared_or_follows_from_the_id_counts(read_text, text, shared_tokens):
    prefixes = read_text(text).prefixes
    assert prefixes.list_shared_segments(1, 1100)[-1][2] == shared_tokens


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE_MULTIMODAL, ":3: NumImages is 2: multimodal"),
        (format_rows(delay=20), ":1: delay is 20: a request cannot wait"),
        (format_rows(extra={"temperature": 1}), ":1: extra: request options"),
        (format_rows(ignore_eos=False), ":1: ignore_eos is False"),
        ('{"timestamp": 0, "text_input": "Hi"}', ":1: text_input: .*benchmark.dataset"),
        ('{"session_id": "a", "input_length": 5, "output_length": 1}', ":1: .*field timestamp"),
        (format_rows(input_tokens=7), ":1: input_length and input_tokens .* differ"),
        (format_rows() + format_rows(chat_id=1), ":4: has the fields of a Bailian row"),
        (format_rows(block_tokens=512, chat_id=1), ":1: hash_ids: 2 ids .* one per 16 tokens"),
        (format_rows(hash_ids=[1]), ':2: hash_ids: 1 ids .* "block_size"'),
        (format_rows(unit=1), "appears to be in seconds"),
        (BURSTGPT + "10,ChatGPT,20,6", ":7: 4 cells under 6"),
        (BURSTGPT.replace("6,ChatGPT,9", '6,"ChatGPT,9'), ":3: not valid CSV"),
        (BURSTGPT.replace("Total", "Request"), ":1: 2 columns are named Request tokens"),
        (BURSTGPT.replace("6.5", "nan"), ":5: Timestamp.*'nan'"),
        (BURSTGPT.replace("6.5", "inf"), ":5: Timestamp.*'inf'"),
        (BURSTGPT.replace("6.5", "1.94E+07"), ":5: Timestamp.*rounded"),
        (BURSTGPT.replace("6.5", "1.065"), ":5: Timestamp.*thousands"),
        (BURSTGPT.replace("1100,5", "1100,"), ":5: Response tokens"),
        (BURSTGPT_HEADER + "1,a,0,0,0,b\n", "Every row has .* length of 0"),
    ],
)
def test_row_that_cannot_be_replayed_is_rejected(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


def test_reading_stops_once_the_schedule_exceeds_the_case_timeout(read_text, monkeypatch):
    monkeypatch.setattr("harness.workload.traces._TIMEOUT_CHECK_INTERVAL", 2)
    with pytest.raises(InputError, match=r":5: .*case_s=1 would end"):
        read_text(BURSTGPT + "not read\n", timeouts={"case_s": 1})


def test_git_lfs_pointer_is_identified(tmp_path):
    (path := tmp_path / "t.jsonl").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        read_trace(path, make_workload_recipe("unused", trace=path))


def test_timestamps_in_seconds_are_converted_by_trace_speed(read_text):
    assert list(read_text(format_rows(unit=1), trace_speed=0.001)) == SCHEDULE


@pytest.mark.parametrize("text", ["time,isl,osl\n0,1,2\n", '{"prompt": "Hi"}\n'])
def test_unknown_file_is_rejected_with_the_list_of_formats(read_text, text):
    with pytest.raises(InputError, match=".*".join(item.name for item in TRACE_FORMATS)):
        read_text(text)


def generate_branching_rows(block_tokens, max_new_blocks, **fields):
    """Return rows that each continue a random prefix of an earlier row."""
    rng, rows = random.Random(0), []
    for index in range(40):
        ids = rng.choice(rows)["hash_ids"] if rows else []
        ids = ids[: rng.randint(0, len(ids))]
        ids += rng.choices(range(3), k=rng.randint(0 if ids else 1, max_new_blocks))
        isl = len(ids) * block_tokens - rng.choice([0, 5])
        row = {"timestamp": index, "input_length": isl, "output_length": 1, "hash_ids": ids}
        rows.append(row | fields)
    return rows


def test_bailian_prompts_share_exactly_their_common_blocks(dummy_model, tmp_path):
    rows = generate_branching_rows(16, 50, chat_id=0)
    requests = generate_requests(dummy_model, trace=write_jsonl(tmp_path / "t.jsonl", rows))
    assert [len(request.prompt) for request in requests] == [row["input_length"] for row in rows]
    for (a, first), (b, second) in combinations(zip(rows, requests, strict=True), 2):
        block_count = count_common_prefix(a["hash_ids"], b["hash_ids"])
        expected = min(16 * block_count, a["input_length"], b["input_length"])
        assert count_common_prefix(first.prompt, second.prompt) == expected
        assert min(first.shared_tokens, second.shared_tokens) >= expected


def test_mooncake_prompts_equal_those_of_earlier_releases(dummy_model, tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", generate_branching_rows(512, 3))
    requests = [request[:5] for request in generate_requests(dummy_model, trace=path)]
    assert hashlib.sha256(json.dumps(requests).encode()).hexdigest()[:16] == "3d4b8256354affb3"
