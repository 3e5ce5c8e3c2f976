"""Metrics of responses replayed on a fake clock, for bugs reported in other tools."""

import json

import pytest
from pytest import approx  # noqa: PT013
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from wire import (
    DONE_EVENT,
    LAST_CHUNK,
    STREAM_HEADERS,
    encode_chunk,
    encode_delta,
    encode_event,
    encode_stream_end,
    encode_token,
    evaluate_records,
    make_recipe,
    replay_response,
)

from harness.measurement.validation import build_measurement_notes, count_added_tokens
from harness.workload.generator import WorkloadGenerator


@pytest.fixture
def count_tokens(tmp_path):
    """`WorkloadGenerator.count_tokens` with a tokenizer that prepends BOS."""
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0} | {f"w{n}": n for n in range(1, 999)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"vocab_size": 999}')
    return WorkloadGenerator(make_recipe(str(tmp_path)), accepts_token_ids=True).count_tokens


@pytest.mark.parametrize("with_usage", [True, False])
def test_bos_is_not_counted_as_output(count_tokens, with_usage):
    end = (
        encode_stream_end(100)
        if with_usage
        else encode_token("", "length") + DONE_EVENT + LAST_CHUNK
    )
    timeline = [
        (0, STREAM_HEADERS),
        *((10 * n, encode_token(" w7")) for n in range(1, 101)),
        (1000, end),
    ]
    records = replay_response(timeline, 100, count_tokens=count_tokens)
    metrics, errors = evaluate_records(records)
    assert (metrics["output_tokens"], metrics["tpot_ms_mean"], errors) == (100, approx(10), [])
    assert metrics["requests_estimated"] == (not with_usage)
    assert any("estimate" in note for note in build_measurement_notes([records], 0)) == (
        not with_usage
    )


def test_output_count_above_max_tokens_is_invalid():
    _, (error,) = evaluate_records(
        replay_response([(5, STREAM_HEADERS + encode_token() * 5 + encode_stream_end(5))], 4)
    )
    assert "5 for 4" in error


def test_chunks_are_not_counted_as_tokens_without_usage_or_tokenizer():
    metrics, (error,) = evaluate_records(
        replay_response([(5, STREAM_HEADERS + encode_token() * 4 + DONE_EVENT + LAST_CHUNK)], 4)
    )
    assert "--tokenizer" in error
    assert not {"output_tokens", "output_tok_s", "tpot_ms_mean"} & set(metrics)


def test_template_tokens_count_as_input():
    records = replay_response(
        [(0, STREAM_HEADERS), (1000, encode_delta(content="a") + encode_stream_end(1, prompt=140))],
        1,
        isl=128,
    )
    added_tokens = count_added_tokens(records)
    metrics, errors = evaluate_records(records, added_tokens, endpoint="chat")
    assert (metrics["isl_asked_mean"], metrics["isl_mean"], added_tokens) == (128, 140, 12)
    assert (metrics["total_tok_s"], errors) == (141, [])
    assert "adds 12 tokens" in build_measurement_notes([records], added_tokens)[0]


@pytest.mark.parametrize(("finish", "remedy"), [("stop", "ignore_eos"), ("length", "context")])
@pytest.mark.parametrize("with_usage", [True, False])
def test_early_stop_is_counted_and_invalid(count_tokens, finish, remedy, with_usage):
    end = (
        encode_stream_end(20, finish=finish)
        if with_usage
        else encode_token("", finish) + LAST_CHUNK
    )
    records = replay_response(
        [(5, STREAM_HEADERS + encode_token(" w7") * 20 + end)], 256, count_tokens=count_tokens
    )
    metrics, (error,) = evaluate_records(records)
    assert metrics["output_tokens"] == 20
    assert "20 for 256" in error
    assert remedy in error


@pytest.mark.parametrize(
    "first_event",
    [
        encode_delta(role="assistant"),
        encode_delta(role="assistant", content=None),
        encode_delta(role="assistant", content=""),
        encode_delta(content=""),
        encode_delta(),
        encode_token(""),
        encode_event(choices=[]),
    ],
)
def test_chunk_without_a_token_does_not_set_ttft(first_event):
    tokens = [(ms, encode_delta(content="a")) for ms in (200, 220, 240)]
    records = replay_response(
        [(5, STREAM_HEADERS + first_event), *tokens, (300, encode_stream_end(3))], 3
    )
    metrics, _ = evaluate_records(records)
    assert (metrics["ttft_ms_mean"], metrics["tpot_ms_mean"]) == approx((200, 20))
    assert records.compute_chunk_gaps_ms() == approx([20, 20])


def test_token_without_text_sets_ttft():
    timeline = [
        (0, STREAM_HEADERS),
        (100, encode_token("")),
        (110, encode_token("é")),
        (120, encode_stream_end(3)),
    ]
    assert replay_response(timeline, 3).chunk_times_s == approx([0.1, 0.11, 0.12])


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("answer_tokens", [5, 0])
def test_reasoning_tokens_count_as_output(field, answer_tokens):
    timeline = [
        (0, STREAM_HEADERS),
        *((ms, encode_delta(**{field: "hm"})) for ms in range(100, 200, 10)),
    ]
    timeline += [(200 + 10 * n, encode_delta(content="a")) for n in range(answer_tokens)]
    count = 10 + answer_tokens
    metrics, errors = evaluate_records(
        replay_response([*timeline, (250, encode_stream_end(count))], count)
    )
    assert (metrics["ttft_ms_mean"], metrics["tpot_ms_mean"]) == approx((100, 10))
    assert (metrics["output_tokens"], errors) == (count, [])
    assert metrics.get("first_answer_ms_mean") == (approx(200) if answer_tokens else None)


def test_tpot_uses_token_count_not_chunk_count():
    timeline = [
        (100, STREAM_HEADERS + encode_token()),
        *((ms, encode_token(" the" * 4)) for ms in (140, 180, 220)),
    ]
    metrics, _ = evaluate_records(replay_response([*timeline, (221, encode_stream_end(13))], 13))
    assert (metrics["output_tokens"], metrics["tpot_ms_mean"]) == (13, approx(10))
    assert (metrics["chunk_gap_ms_mean"], metrics["chunk_gap_ms_p99"]) == approx((40, 40))


def test_trailing_tokens_without_text_count_towards_tpot():
    timeline = [
        (100, STREAM_HEADERS + encode_token()),
        (110, encode_token()),
        (120, encode_token()),
        (290, encode_stream_end(20)),
    ]
    assert evaluate_records(replay_response(timeline, 20))[0]["tpot_ms_mean"] == approx(10)


def test_inter_token_metrics_exclude_prefill():
    timeline = [
        (0, STREAM_HEADERS),
        *((1000 + 10 * n, encode_token()) for n in range(11)),
        (1100, encode_stream_end(11)),
    ]
    metrics, _ = evaluate_records(replay_response(timeline, 11))
    assert (metrics["tpot_ms_mean"], metrics["chunk_gap_ms_mean"]) == approx((10, 10))


@pytest.mark.parametrize("token_count", [1, 4])
def test_single_chunk_has_no_inter_token_metrics(token_count):
    metrics, _ = evaluate_records(
        replay_response(
            [(1000, STREAM_HEADERS + encode_token() + encode_stream_end(token_count))], token_count
        )
    )
    assert not [name for name in metrics if name.startswith(("tpot", "chunk_gap", "user"))]


def test_keep_alive_comments_are_ignored():
    pings = [
        (10, encode_chunk(b":\n\n")),
        (20, encode_chunk(b": keep-alive\n\n")),
        (30, encode_chunk(b"data:\n\n")),
    ]
    records = replay_response(
        [
            (0, STREAM_HEADERS),
            *pings,
            (300, encode_token()),
            (310, encode_token()),
            (310, encode_stream_end(2)),
        ],
        2,
    )
    assert records.chunk_times_s == approx([0.3, 0.31])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("prefix", ["data: ", "data:"])
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("step", [1, 10**6])
def test_every_valid_framing_gives_the_same_counts(newline, prefix, indent, step):
    usage = {"usage": {"prompt_tokens": 8, "completion_tokens": 5}}
    values = [{"choices": [{"text": "a"}]}] * 5 + [usage]
    events = [json.dumps(value, indent=indent).split("\n") for value in values] + [["[DONE]"]]
    body = "".join("".join(prefix + line + newline for line in lines) + newline for lines in events)
    fragments = [
        (5, encode_chunk(body[offset : offset + step].encode()))
        for offset in range(0, len(body), step)
    ]
    (row,) = replay_response([(0, STREAM_HEADERS), *fragments, (5, LAST_CHUNK)], 5).rows
    assert (row["chunks"], row["output_tokens"], row["output_estimated"]) == (5, 5, False)


@pytest.mark.parametrize("tokens_before_error", [0, 3])
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (encode_event(error={"message": "engine died"}) + DONE_EVENT + LAST_CHUNK, "engine died"),
        (encode_event(error="engine died") + DONE_EVENT + LAST_CHUNK, "engine died"),
        (
            encode_event(object="error", message="engine died") + DONE_EVENT + LAST_CHUNK,
            "engine died",
        ),
        (
            encode_chunk(b'event: error\ndata: {"detail": "engine died"}\n\n') + LAST_CHUNK,
            "engine died",
        ),
        (
            encode_chunk(b'error: {"message": "engine died"}\n\n') + DONE_EVENT + LAST_CHUNK,
            "engine died",
        ),
        (encode_chunk(b'data: {"error": "engine died"}') + LAST_CHUNK, "engine died"),
        (encode_stream_end(3, finish="abort"), "abort"),
        (encode_token() + LAST_CHUNK, "neither a finish reason nor [DONE]"),
        (encode_token(), "neither a finish reason nor [DONE]"),
    ],
)
def test_error_in_a_200_response_is_a_failure(tokens_before_error, failure, message):
    metrics, (error,) = evaluate_records(
        replay_response(
            [(5, STREAM_HEADERS + encode_token() * tokens_before_error), (9, failure)], 3
        )
    )
    assert (metrics["requests_ok"], metrics["requests_failed"]) == (0, 1)
    assert message in error
    assert not {"ttft_ms_mean", "output_tok_s", "output_tokens", "request_s"} & set(metrics)


@pytest.mark.parametrize(
    "body",
    [
        LAST_CHUNK,
        DONE_EVENT + LAST_CHUNK,
        encode_stream_end(0),
        encode_stream_end(4),
        encode_token() + encode_stream_end(0),
    ],
)
def test_response_without_tokens_is_a_failure(body):
    metrics, (error,) = evaluate_records(replay_response([(5, STREAM_HEADERS + body)], 4))
    assert metrics["requests_ok"] == 0
    assert "no tokens" in error
    assert not [name for name in metrics if name.startswith(("ttft", "tpot", "e2e"))]
