"""Parsing of the response formats of the output check."""

import json

import pytest

from harness.correctness.prompts import Prompt
from harness.correctness.responses import parse_response
from harness.load.sse import ServerError

PROMPT = Prompt("test", "Hello", "completions")
TOP = {" world": -0.25, " there": -2.0}
ENTRY = {
    "token": " world",
    "logprob": -0.25,
    "top_logprobs": [{"token": token, "logprob": value} for token, value in TOP.items()],
}


def format_columns(logprob=-0.25, top=TOP):
    logprobs = {"tokens": [" world"], "token_logprobs": [logprob], "top_logprobs": [top]}
    return {"text": " world", "logprobs": logprobs}


def parse_choice(choice):
    return parse_response(PROMPT, json.dumps({"choices": [choice]}).encode())


@pytest.mark.parametrize(
    "choice",
    [
        format_columns(),
        {"text": " world", "logprobs": {"content": [ENTRY]}},
        {"message": {"content": " world"}, "logprobs": {"content": [ENTRY]}},
        {"message": {"reasoning": " wor", "content": "ld"}, "logprobs": {"content": [ENTRY]}},
    ],
    ids=["completions", "llama.cpp", "chat", "reasoning"],
)
def test_every_format_gives_the_same_output(choice):
    output = parse_choice(choice).output
    assert output.model_dump(exclude={"source"}) == {
        "text": " world",
        "tokens": ({"text": " world", "top": TOP},),
    }


def test_a_server_that_always_streams_is_understood():
    event = f"data: {json.dumps({'choices': [format_columns()]})}\n\n"
    output = parse_response(PROMPT, f"{event}{event}data: [DONE]\n\n".encode()).output
    assert (output.text, len(output.tokens)) == (" world world", 2)


@pytest.mark.parametrize(
    "choice",
    [
        {"text": " world"},
        {"text": " world", "logprobs": None},
        format_columns(None, None),
        {"text": " world", "logprobs": {"content": [ENTRY | {"top_logprobs": []}]}},
    ],
)
def test_missing_logprobs_leave_the_text(choice):
    response = parse_choice(choice)
    assert (response.output.text, response.output.tokens) == (" world", ())
    assert response.is_finite


@pytest.mark.parametrize(
    "choice",
    [
        *(format_columns(value) for value in (float("nan"), float("-inf"), None, -9999, -3.4e38)),
        *(format_columns(top={"!": value}) for value in (float("nan"), float("inf"), None)),
        {"text": "!", "logprobs": {"content": [{"token": "!", "logprob": None}]}},
    ],
)
def test_logprobs_that_are_not_finite_are_detected(choice):
    assert not parse_choice(choice).is_finite


def test_a_clamped_alternative_is_finite():
    assert parse_choice(format_columns(top=TOP | {"<eos>": -3.4e38})).is_finite


@pytest.mark.parametrize(
    "body", [b"", b"<html>", b"[]", b'{"choices": []}', b'{"choices": [1]}', b"[" * 10**5, b"\xff"]
)
def test_any_other_body_is_an_error(body):
    with pytest.raises(ServerError, match="not a completion"):
        parse_response(PROMPT, body)


@pytest.mark.parametrize("engine", ["llama.cpp", "transformers", "vllm"])
def test_recorded_responses_have_text(reference_data, engine):
    message = (reference_data / "wire" / engine / "completions_nonstream.http").read_bytes()
    body = message[message.index(b"{") : message.rindex(b"}") + 1]
    assert parse_response(PROMPT, body).output.text == json.loads(body)["choices"][0]["text"]
