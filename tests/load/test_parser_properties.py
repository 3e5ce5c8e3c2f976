import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wire import (
    DONE_EVENT,
    LAST_CHUNK,
    STREAM_HEADERS,
    encode_chunk,
    encode_event,
    encode_stream_end,
    encode_token,
    replay_response,
)

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=100)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    "choices",
                    "text",
                    "delta",
                    "content",
                    "role",
                    "usage",
                    "completion_tokens",
                    "prompt_tokens",
                    "error",
                    "finish_reason",
                    "message",
                    "tool_calls",
                    "reasoning",
                ]
            ),
            inner,
        )
    ),
    max_leaves=8,
)


def draw_fragments(draw, data):
    offsets = draw(st.sets(st.integers(1, len(data) - 1), max_size=12))
    return [data[start:end] for start, end in pairwise([0, *sorted(offsets), len(data)])]


@st.composite
def draw_framed_event(draw, value):
    """Draw one event in any valid SSE framing."""
    newline = draw(st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"]))
    text = json.dumps(value, indent=draw(st.sampled_from([None, None, 0])), ensure_ascii=False)
    prefix = draw(st.sampled_from([b"data: ", b"data:"]))
    other_lines = draw(
        st.lists(st.sampled_from([b":", b": ping", b"id: 1", b"event: x"]), max_size=1)
    )
    return newline.join(
        [*other_lines, *(prefix + line for line in text.encode().split(b"\n")), b"", b""]
    )


@deterministic
@given(st.lists(st.text(min_size=1, max_size=5), min_size=1, max_size=8), st.data())
def test_framing_and_fragmentation_do_not_change_tokens_or_times(texts, data):
    is_chat, is_chunked = data.draw(st.booleans()), data.draw(st.booleans())
    timeline = [(0, STREAM_HEADERS if is_chunked else b"HTTP/1.1 200 OK\r\n\r\n")]
    choices = [{"delta": {"content": text}} if is_chat else {"text": text} for text in texts]
    choices[-1]["finish_reason"] = "length"
    for ms, choice in enumerate(choices, 1):
        fragments = [data.draw(draw_framed_event({"choices": [choice]}))]
        if data.draw(st.booleans()):
            fragments = draw_fragments(data.draw, fragments[0])
        if is_chunked:
            fragments = draw_fragments(data.draw, b"".join(map(encode_chunk, fragments)))
        timeline += [(ms, fragment) for fragment in fragments]
    counted_texts = []
    batch_size = data.draw(st.integers(1, 20))
    records = replay_response(
        timeline,
        len(texts),
        reads_per_parse=batch_size,
        count_tokens=lambda t: counted_texts.append(t) or 1,
    )
    assert counted_texts == ["".join(texts)]
    assert 1e3 * records.chunk_times_s == pytest.approx(range(1, len(texts) + 1))


@deterministic
@given(st.data())
def test_stream_truncated_before_its_finish_reason_fails(data):
    response = STREAM_HEADERS + encode_token() * 3
    records = replay_response([(1, response[: data.draw(st.integers(1, len(response)))])], 3)
    assert not records.rows["ok"].any()


@deterministic
@given(st.data())
def test_corrupted_bytes_produce_one_record_and_no_exception(data):
    corrupted = bytearray(STREAM_HEADERS + encode_token() * 3 + encode_stream_end(3))
    for _ in range(data.draw(st.integers(1, 4))):
        offset = data.draw(st.integers(0, len(corrupted) - 1))
        corrupted[offset : offset + 1] = data.draw(st.binary(max_size=3))
    records = replay_response(list(enumerate(draw_fragments(data.draw, bytes(corrupted)))), 3)
    assert records.rows["ok"].tolist() == [not records.errors]


@deterministic
@given(st.lists(JSON, max_size=4), st.integers(2, 9))
def test_batched_and_unbatched_parsing_agree_on_any_json(values, batch_size):
    events = [encode_chunk(b"data: %b\n\n" % json.dumps(value).encode()) for value in values]
    timeline = list(
        enumerate(
            [STREAM_HEADERS, encode_token(), *events, encode_token(), DONE_EVENT + LAST_CHUNK]
        )
    )
    unbatched, batched = (
        replay_response(timeline, 2),
        replay_response(timeline, 2, reads_per_parse=batch_size),
    )
    assert batched.errors == unbatched.errors
    assert batched.chunk_times_s.tolist() == unbatched.chunk_times_s.tolist()


@pytest.mark.parametrize(
    "event",
    [
        encode_chunk(b'data: {"choices": [{"text": "\xff"}]}\n\n'),
        encode_chunk(b'data: {"choices": [{"text": "\\ud83e"}]}\n\n'),
        encode_chunk(b'data: {"choices": [{"text": "a", "logprobs": NaN}]}\n\n'),
        encode_chunk(b'\xef\xbb\xbfdata: {"choices": [{"text": "a"}]}\n\n'),
        encode_event(choices=[{"text": "data: [DONE]\n\n"}], error=None),
        encode_event(choices=[{"delta": {"tool_calls": [{"function": {"arguments": "{"}}]}}]),
    ],
)
def test_nonstandard_event_with_content_is_a_token(event):
    records = replay_response(
        [
            (0, b"HTTP/1.1 100 Continue\r\n\r\n" + STREAM_HEADERS),
            (5, event),
            (9, encode_stream_end(1)),
        ],
        1,
    )
    assert records.chunk_times_s.tolist() == [0.005]
