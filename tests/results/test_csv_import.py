import pytest

from harness.errors import InputError
from harness.results.csv_import import CsvLayout, read_csv_rows

HEADER = "started,case,output_tok_s\n"
ROWS = HEADER + "2026-02-01,chat,1003.5\n2026-02-02,chat,1010.2\n"


@pytest.fixture
def read_values(tmp_path):
    def read_throughputs(text, uses_decimal_comma=False, **templates):
        (path := tmp_path / "old.csv").write_bytes(text.encode())
        rows, _ = read_csv_rows(path, CsvLayout({}, templates, None, uses_decimal_comma))
        return [row.metrics.get("output_tok_s") for row in rows]

    return read_throughputs


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ROWS + "2026-02-03,chat,998", [1003.5, 1010.2, 998]),
        (ROWS + "2026-02-03,chat,85.2", [1003.5, 1010.2, 85.2]),
        (ROWS + "2026-02-03,chat,10\n", [1003.5, 1010.2, 10]),
        (ROWS + "2026-02-03,chat,NaN\n", [1003.5, 1010.2, None]),
        (ROWS + "2026-02-03,slow,1.003\n", [1003.5, 1010.2, 1.003]),
        (ROWS.replace(",", ";") + "2026-02-03;slow;1.003\n", [1003.5, 1010.2, 1.003]),
        ('"Nightly" runs\n' + ROWS.replace("\n", "\r"), [1003.5, 1010.2]),
        ('note,started,case,output_tok_s\n"a,\n\n""b""",2026-02-01,chat,7\n', [7]),
    ],
)
def test_complete_rows_are_imported(read_values, text, expected):
    assert read_values(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS + "2026-02-03,chat\n", ":4: 2 cells under 3"),
        (ROWS + "2026-02-03,chat,1,003.5\n", ":4: 4 cells under 3"),
        ("started,case,output_tok_s,ttft_ms_p50\n2026-02-03,chat,1,003.5,\n", ":2: 5 cells"),
        (ROWS + '2026-02-03,chat,"10', ":4: not valid CSV"),
        (ROWS.replace("01,chat", '01,"chat'), ":2: not valid CSV"),
        (ROWS + '2026-02-03,chat,"10"03\n', ":4: not valid CSV"),
        (ROWS + "2026-02-03,chat,100", ":4: output_tok_s: '100' may be truncated"),
        (ROWS + "2026-02-03,chat,", ":4: output_tok_s: '' may be truncated"),
        ("started,output_tok_s,case\n2026-02-01,5,chat\n2026-02-02,5,ch", ":3: case: 'ch' may"),
        (ROWS + "2026-02-03,chat,1.003\n", ":4: output_tok_s: '1.003' may contain a thousands"),
        ("started;case;output_tok_s\n2026-02-01;chat;1.003\n", ":2: .*Write 1003, or 1.0030"),
        (ROWS + "2026-02-03,chat,inf\n", ":4: output_tok_s: 'inf'"),
        (ROWS + "2026-02-03,chat,1e999\n", ":4: output_tok_s: '1e999'"),
        ("started,case,output_tok_s,Output tok s\n", ":1: .*both map to output_tok_s"),
    ],
)
def test_damaged_or_ambiguous_row_is_rejected_with_its_line(read_values, text, message):
    with pytest.raises(InputError, match=message):
        read_values(text)


def test_decimal_comma_does_not_hide_a_thousands_separator(read_values):
    text = "started;case;output_tok_s\n2026-02-01;chat;1,003\n"
    assert read_values(text, uses_decimal_comma=True) == [1.003]
    with pytest.raises(InputError, match=r":2: .*thousands"):
        read_values(text + "2026-02-02;chat;998\n", uses_decimal_comma=True)


def test_column_of_a_template_must_be_unique(read_values):
    with pytest.raises(InputError, match=":1: two columns are named 'model'"):
        read_values("started,model,model,output_tok_s\n2026-02-01,a,b,5\n", case="{model}")
