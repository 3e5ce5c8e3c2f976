import io
import logging
import re
from types import SimpleNamespace

import pytest
from rich.cells import cell_len
from stored_runs import make_recipe, make_result

from harness.console import log_to_stderr
from harness.reporting.formatting import format_number
from harness.reporting.progress import show_progress
from harness.reporting.terminal import render_terminal_summary
from harness.results.progress import RunProgress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr("harness.reporting.progress.time", clock)
    return clock


@pytest.mark.parametrize("width", [80, 100, 120])
@pytest.mark.parametrize("case", ["tiny", "模型-c32", "x" * 45, "deepseek-r1-" * 6])
def test_the_table_fits_without_truncating_ids_or_primary_metrics(case, width):
    lines = render_terminal_summary(
        RunProgress([make_result(case)]), width=width, use_color=False
    ).splitlines()
    assert max(map(cell_len, lines)) <= width
    assert lines[0] == "vllm on NVIDIA H100"
    assert lines[3].startswith(case)
    (row,) = (line for line in lines[3:5] if "not_compared" in line)
    assert {"2,048", "200", "12.0"} <= set(row.split())
    assert cell_len(row) == len(lines[2])


def test_reasons_history_errors_and_counts_follow_the_table():
    command = "Reproduce: recipebench throughput " + "--set a=b " * 12 + "--end"
    results = [
        make_result("a", verdict="regressed", failed=True, reason=f"Down 20%.\n{command}"),
        make_result("b", make_recipe(engine="sglang"), status="error", reason="It died."),
        make_result("c"),
        *(make_result(f"s{n}", status="skipped", reason="Needs a B200.") for n in range(3)),
    ]
    text = render_terminal_summary(
        RunProgress(results), width=100, use_color=False, history_errors=["old/run.json: damaged."]
    )
    assert "sglang on NVIDIA H100" in text
    assert re.search(r"^b +error$", text, re.MULTILINE)
    assert text.endswith(
        f"regressed a\n  Down 20%.\n  {command}\nerror b\n  It died.\n"
        "skipped s0 and 2 more\n  Needs a B200.\n"
        "Excluded from the history:\n  old/run.json: damaged.\n\n"
        "2 of 6 cases failed.\n"
        "Status: 2 ok, 1 error, 3 skipped. Verdicts: 1 regressed, 1 not_compared."
    )


def test_a_run_with_only_skipped_cases_does_not_pass():
    text = render_terminal_summary(
        RunProgress([make_result(status="skipped")]), width=80, use_color=False
    )
    assert "Nothing was measured." in text


def test_control_sequences_in_server_text_are_removed():
    results = [make_result("[red]a[/b]", status="error", reason="x\x1b[2J\x1b]0;title\x07\x9by")]
    plain, colored = (
        render_terminal_summary(RunProgress(results), width=80, use_color=color)
        for color in (False, True)
    )
    assert plain.replace("\n", "").isprintable()
    assert "[red]a[/b]" in plain
    assert colored != plain
    assert re.sub(r"\x1b\[[\d;]+m", "", colored).split() == plain.split()


def test_numbers_keep_three_significant_digits():
    values = (0, 0.00123, 1.5, 99.94, 123456.7, None)
    assert list(map(format_number, values)) == ["0", "0.00123", "1.50", "99.9", "123,457", ""]


def test_an_hour_of_progress_is_a_few_plain_lines_in_a_log(clock, caplog):
    caplog.set_level(logging.INFO, "harness")
    with show_progress("case", 3600) as update_count:
        for clock.now_s in range(1, 3601):
            update_count(clock.now_s)
    lines = caplog.messages
    assert 10 < len(lines) < 35
    assert all(line.isprintable() for line in lines)
    assert lines[-1] == "case: 3600/3600 requests, 3600 s"


@pytest.mark.parametrize(("total", "expected"), [(10, "#-"), (None, " 5 requests")])
def test_a_terminal_gets_one_line_that_fits_and_is_erased(clock, monkeypatch, total, expected):
    monkeypatch.setenv("COLUMNS", "80")
    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    with log_to_stderr(), show_progress("long-" * 40, total) as update_count:
        clock.now_s = 1
        update_count(5)
    *_, status_line, last = terminal.getvalue().split("\r\x1b[K")
    assert expected in status_line
    assert len(status_line) < 80
    assert (last, "\n" in terminal.getvalue()) == ("", False)
