import pytest

from harness.errors import InputError
from harness.spec.document import format_override_value, parse_yaml, read_yaml


def parse_data(text):
    return parse_yaml(text, "f.yaml").data


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e4", 10_000),
        ("10_000", 10_000),
        ("0.90", 0.9),
        ("no", False),
        ("True", True),
        ("'no'", "no"),
        ("1:30", "1:30"),
        ("2027-01-04", "2027-01-04"),
        ("8k", "8k"),
        ("~", None),
        ("3.375", 3.375),
        ("0.500", 0.5),
        ("[64,128,256,512]", [64, 128, 256, 512]),
        ("[1,2,4,128, 256]", [1, 2, 4, 128, 256]),
        ("[[128,128], [1536,128]]", [[128, 128], [1536, 128]]),
        ('{"b":1,"c":""}', {"b": 1, "c": ""}),
        ("{b: 1,c: 2}", {"b": 1, "c": 2}),
    ],
)
def test_scalar_types_are_inferred(text, value):
    assert parse_data(f"a: {text}") == {"a": value}


def test_keys_and_environment_values_stay_strings():
    assert parse_data("on: 1\nenv: {A: 1.10, B: on, C: 0755}") == {
        "on": 1,
        "env": {"A": "1.10", "B": "on", "C": "0755"},
    }


def test_explicit_keys_and_earlier_merges_take_precedence():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}"
    assert parse_data(text)["c"] == {"x": 3, "y": 1, "z": 2}


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "f.yaml:3: a is set twice; first at f.yaml:1"),
        ("a:\n\tb: 1", "f.yaml:2: .*not tabs"),
        ("a: [1,024, 2,048]", "f.yaml:1: 024 begins with a zero"),
        ("a: 1\nb: [512, 8,192, 16,384]", "f.yaml:2: 8,192 may be one number or several"),
        ("a: [512,8,192]", "8,192 may be one number"),
        ("a: [1,500, 2,500]", "1,500 may be one number"),
        ("a: [1, 1,5, 2]", "1,5 may be one number"),
        ("a: {max-model-len: 8,192}", "a comma splits a value"),
        ("env: {NCCL_IB_HCA: mlx5_0,mlx5_1}", "a comma splits a value"),
        ("a: 10.000", "f.yaml:1: 10.000 may have a thousands separator. Write 10000 or 10."),
        ("a: 3.600", "Write 3600 or 3.6."),
        ("a: 1\n---\nb: 2", "f.yaml:3: a second document"),
        ("a: &a [*a]", "names no anchor"),
        ("a: {dtype:fp8}", "Put a space after the colon"),
        ("```yaml\na: 1\n```", "Remove the Markdown fence"),
        ("a: \x00", "control characters"),
        ("[" * 60 + "]" * 60, "nested more than 50 deep"),
        (ALIAS_BOMB, "more than 250,000 values"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_yaml_is_rejected_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        parse_data(text)


def test_a_byte_order_mark_and_crlf_are_accepted(tmp_path):
    (tmp_path / "f.yaml").write_bytes(b"\xef\xbb\xbfa:\r\n  b: 1\r\n")
    assert read_yaml(tmp_path / "f.yaml").data == {"a": {"b": 1}}


def test_non_breaking_spaces_are_accepted():
    assert parse_data("a:\n\xa0\xa0b:\xa01") == {"a": {"b": 1}}


def test_a_file_above_the_size_limit_is_rejected(tmp_path):
    (tmp_path / "f.yaml").write_text("#" * 5 * 2**20)
    with pytest.raises(InputError, match="limit of 4 MiB"):
        read_yaml(tmp_path / "f.yaml")


@pytest.mark.parametrize("value", ["a/b", "no", "12", "a: b", "", 1e-7, None, [1, "x"], {}, "é"])
def test_an_override_value_round_trips(value):
    assert parse_data(format_override_value("key", value)) == value
