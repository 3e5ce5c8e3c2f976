"""The stated limits hold on every route, and parsing is linear in the length of a value."""

import time
from contextlib import suppress
from functools import reduce

import pytest

from harness.api import measure_recipe
from harness.devices.inventory import detect_machine
from harness.errors import InputError
from harness.redaction.commands import redact_command, redact_reproduce_command
from harness.redaction.text import Redactor
from harness.redaction.values import AllowList
from harness.spec.document import Node, parse_yaml, split_key
from harness.spec.lines import parse_line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"a: &a {'[' * 30}{']' * 30}\nb: {'[' * 30}*a{']' * 30}", "nested more than 50 deep"),
        (f"a: &a {'x' * 2**16}\nb: [{'*a,' * 256}]", "more than 16 MiB of text"),
    ],
    ids=["depth", "text"],
)
def test_aliases_count_as_expanded(text, message):
    with pytest.raises(InputError, match=f"a.yaml: {message}"):
        parse_yaml(text, "a.yaml")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        (f"engine_options.vllm{'.a' * 49}=1", "nested more than 50 deep"),
        ("llm_api_options.cuda_graph_config.max_batch_size=65537", "or equal to 65536"),
    ],
    ids=["depth", "graph-size"],
)
def test_override_is_limited(cli, assignment, message):
    assert message in cli("plan", "--recipe", "smollm2-cpu", "--set", assignment).err


def test_api_values_are_limited():
    cyclic = {}
    cyclic["a"] = cyclic
    with pytest.raises(InputError, match="nested more than 50 deep"):
        measure_recipe("smollm2-cpu", engine_options=cyclic)
    shared = reduce(lambda value, _: [value] * 1000, range(4), 1)
    with pytest.raises(InputError, match="more than 250,000 values"):
        measure_recipe("smollm2-cpu", engine_options={"vllm": {"a": shared}})


@pytest.mark.parametrize("unit", ["a", " ", "'a", "://a:"])
def test_long_value_takes_linear_time(unit):
    text, start_s = unit * (50_000 // len(unit)), time.process_time()
    split_key(f"{text}\\")
    Redactor([text]).redact(text[1:])
    for redact in (redact_command, redact_reproduce_command):
        redact(f"recipebench throughput --set env.A={text}", AllowList())
    with suppress(InputError):
        parse_line(Node(f"chat SKIP{text}x", "list.txt:1"))
    with suppress(InputError):
        detect_machine([f"a{text}a,"])
    assert time.process_time() - start_s < 3
