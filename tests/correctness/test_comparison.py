"""The comparison of outputs with their reference."""

import pytest

from harness.correctness.comparison import TEXT_ONLY, evaluate_responses
from harness.correctness.divergence import compute_divergence
from harness.correctness.messages import describe_mismatch
from harness.correctness.prompts import Prompt
from harness.correctness.responses import Response, build_token
from harness.results.result import Output

CONFIDENT = {" a": -0.1, " b": -3.0, " c": -4.0}
TIE = {" a": -0.70, " b": -0.72, " c": -4.0}
PROMPTS = [Prompt(f"p{index}", f"Prompt {index}", "completions") for index in range(4)]


def make_output(*tops, chosen=None, text=None):
    tokens = [build_token(chosen or max(top, key=top.get), list(top.items())) for top in tops]
    return Output(
        text=text or "".join(token.text for token in tokens), tokens=tokens, source="run 1"
    )


def evaluate(expected, *actual_outputs):
    """The prompts without one of `actual_outputs` get `expected`. The first is sent twice."""
    outputs = [*[expected.replace()] * (len(PROMPTS) - len(actual_outputs)), *actual_outputs]
    responses = list(map(Response, PROMPTS, outputs))
    repeated = Response(PROMPTS[0], outputs[0].replace())
    return evaluate_responses([*responses, repeated], {p.id: expected for p in PROMPTS}, 0.25)


@pytest.mark.parametrize(
    ("actual_top", "expected_divergence"),
    [
        (CONFIDENT, 0),
        (CONFIDENT | {" b": -3.6}, 0.6 / 3),
        ({" a": -0.1, " b": -3.0, " d": -4.0}, 0),  # Each may be fourth in the other's list.
        ({" a": -0.1, " d": -2.0, " c": -4.0}, (1 + 2) / 4),
        ({"a": -0.1, "b": -3.0, "c": -4.0}, 0),
        ({" a": -0.1, " b": -3.0, " c": -4.0, "<eos>": -2, "": -1}, 0),
    ],
)
def test_divergence_is_the_mean_difference_of_the_top_lists(actual_top, expected_divergence):
    expected, actual = make_output(CONFIDENT), make_output(actual_top)
    assert compute_divergence(expected, actual) == pytest.approx(expected_divergence)
    assert compute_divergence(actual, expected) == pytest.approx(expected_divergence)


def test_nothing_is_compared_after_a_tie_is_broken_differently():
    actual = make_output(CONFIDENT, TIE | {" b": -0.66}, {" z": -0.01, " y": -9})
    check = evaluate(make_output(CONFIDENT, TIE, CONFIDENT), actual)
    assert (check.status, check.divergence) == ("match", pytest.approx(0.06 / 3 / 2))


@pytest.mark.parametrize(("logprob", "expected_status"), [(-0.01, "mismatch"), (-0.7, "match")])
def test_only_a_certain_special_token_continues_the_comparison(logprob, expected_status):
    special = {"": logprob, " c": -9}
    check = evaluate(make_output(special, CONFIDENT), make_output(special, {" z": -0.1, " y": -9}))
    assert check.status == expected_status


def test_one_wrong_response_is_a_mismatch_although_its_text_is_the_same():
    check = evaluate(make_output(CONFIDENT), make_output(CONFIDENT | {" b": -1.5}))
    assert check.status == "mismatch"
    assert describe_mismatch(check, "Fix it.").splitlines() == [
        "Wrong output: 1 of 5 responses differ from the reference: their log-probabilities by up "
        "to 0.5, where output_check.max_divergence=0.25.",
        'Prompt:   "Prompt 3"',
        'Expected: " a" (from run 1)',
        'Actual:   " a"',
        'Token 1, expected: " a" 90.5%, " b" 4.98%, " c" 1.83%',
        'Token 1, actual:   " a" 90.5%, " b" 22.3%, " c" 1.83%',
        "Fix it.",
    ]


@pytest.mark.parametrize("fault", [{"chosen": "!"}, {"text": "!!"}], ids=["sampler", "detokenizer"])
def test_correct_logprobs_do_not_hide_wrong_text(fault):
    assert evaluate(make_output(CONFIDENT), make_output(CONFIDENT, **fault)).status == "mismatch"


@pytest.mark.parametrize(
    ("texts", "expected_status"),
    [
        (["!!!!"], "match"),
        (["one two six"] * 4, "match"),
        (["one two three four"] * 4, "match"),
        (["!!!!"] * 3, "mismatch"),
        ([""] * 4, "mismatch"),
    ],
)
def test_text_must_mostly_agree_without_logprobs(texts, expected_status):
    check = evaluate(Output(text=" one two three"), *(Output(text=text) for text in texts))
    assert check.status == expected_status
    assert TEXT_ONLY in check.reason


def test_one_empty_response_among_responses_with_logprobs_is_a_mismatch():
    assert evaluate(make_output(CONFIDENT), Output(text="")).status == "mismatch"


def test_outputs_that_are_not_reproducible_never_become_a_reference():
    responses = [Response(PROMPTS[0], make_output(top)) for top in (CONFIDENT, TIE)]
    first_check = evaluate_responses(responses, {}, 0.25)
    later_check = evaluate_responses(responses, {PROMPTS[0].id: make_output(CONFIDENT)}, 0.25)
    assert (first_check.status, later_check.status) == ("not_checked", "mismatch")
    for check in (first_check, later_check):
        assert "equal prompts had different outputs" in check.reason
        assert not check.outputs


def test_a_new_prompt_that_fails_does_not_disable_the_check():
    responses = [Response(PROMPTS[0], Output(text="!")), Response(PROMPTS[1], None, "too long")]
    check = evaluate_responses(responses, {PROMPTS[0].id: Output(text="a")}, 0.25)
    assert (check.status, check.reason[-26:]) == ("mismatch", "a request failed: too long")


def test_a_failed_request_is_a_mismatch_only_if_it_once_succeeded():
    responses = [Response(PROMPTS[0], None, "HTTP 500: no")]
    first_check = evaluate_responses(responses, {}, 0.25)
    assert (first_check.status, first_check.reason) == (
        "not_checked",
        "a request failed: HTTP 500: no",
    )
    later_check = evaluate_responses(responses, {PROMPTS[0].id: make_output(CONFIDENT)}, 0.25)
    assert (later_check.status, later_check.outputs) == ("mismatch", {})
