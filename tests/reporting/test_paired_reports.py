"""The comment, the terminal summary and the exports of `ab` and `bisect`."""

import csv
import io
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from paired_runs import COMMITS, make_bisection, make_paired_result
from stored_runs import make_result, store_run

from harness.reporting.content import ReportContent
from harness.reporting.exports import build_junit_properties, render_summary_csv
from harness.reporting.paired.comment import render_comment
from harness.reporting.paired.headline import build_headline
from harness.reporting.terminal import render_terminal_summary
from harness.reporting.trends import build_trends
from harness.results.history import History
from harness.results.progress import RunProgress
from harness.results.store import RUN_FILE

UNTRUSTED_TEXT = "`` @octocat #12 a|b \\| </details><img src=x> [x](https://x.test) **b** ```"


@pytest.fixture
def run(tmp_path):
    return store_run(tmp_path, [])


def render_markdown(run, results):
    return render_comment(ReportContent.from_run(run, RunProgress(results), History(), False))


def parse_markdown(text):
    html = MarkdownIt("commonmark").enable("table").render(text)
    return ElementTree.fromstring(f"<page>{html.replace('<details open>', '<details>')}</page>")


def get_rows(table):
    return [["".join(cell.itertext()) for cell in row] for row in table.find("tbody")]


def render_terminal_lines(results, width=80):
    return render_terminal_summary(RunProgress(results), width=width, use_color=False).splitlines()


@pytest.mark.parametrize(
    ("kinds", "expected_text"),
    [
        ("regressed", "Slower: TPOT p50 +20.0% after 4 pairs"),
        ("improved", "Faster: TPOT p50 -20.0% after 4 pairs"),
        ("unchanged", "Unchanged: within the tolerance after 4 pairs"),
        ("inconclusive", "Undecided after 4 pairs: about 30 would decide"),
        ("error", "Failed: error"),
        ("unchanged unchanged", "Unchanged in 2 of 2 cases"),
        ("unchanged improved", "Faster in 1 of 2 cases"),
        ("unchanged improved inconclusive", "Undecided in 1 of 3 cases"),
        ("inconclusive error", "Failed in 1 of 2 cases"),
        ("error regressed", "Slower in 1 of 2 cases"),
    ],
)
def test_the_headline_is_the_most_severe_verdict(run, kinds, expected_text):
    results = [make_paired_result(kind, f"c{index}") for index, kind in enumerate(kinds.split())]
    assert parse_markdown(render_markdown(run, results))[0].text == expected_text
    assert render_terminal_lines(results)[-1] == f"{expected_text}."


def test_an_incomplete_run_and_a_strict_failure_are_undecided():
    unmeasured = make_result("late", status="skipped", reason="Not run: the run was killed.")
    headline = build_headline(RunProgress([make_paired_result("unchanged"), unmeasured], "killed"))
    assert str(headline) == "Undecided. Killed: 1 of 2 cases not measured"
    headline = build_headline(RunProgress([make_paired_result("inconclusive", failed=True)]))
    assert str(headline).startswith("Undecided after 4 pairs")


def test_a_single_case_has_a_row_for_each_gated_metric(run):
    text = render_markdown(run, [make_paired_result("regressed")])
    assert get_rows(parse_markdown(text).find("table"))[1] == [
        *("TPOT p50", "regressed", "+20.0%", "+18.7% to +21.3%", "11.4 → 13.7 ms", "5.0%", "4")
    ]
    assert "**Baseline:** `old/vllm`\n- **Candidate:** `new/vllm`" in text
    assert "Phase: decode." in text
    assert "not_compared" not in text


def test_a_list_has_a_row_for_each_case_with_undecided_ones_before_decided_ones(run):
    kinds = "unchanged", "improved", "inconclusive", "error", "regressed"
    text = render_markdown(run, [make_paired_result(kind, kind) for kind in kinds])
    rows = get_rows(parse_markdown(text).find("table"))
    assert [row[0] for row in rows] == list(reversed(kinds))
    assert [row[-1] for row in rows] == ["4", "0", "4 of about 30", "4", "4"]
    assert "not a pass" in text


def test_a_long_comment_fits_the_limit_and_keeps_the_failures(run):
    results = [make_paired_result("unchanged", f"{'é' * 90}-{index}") for index in range(400)]
    results += [
        make_paired_result("regressed", f"slow-{index}", reason=f"{index} {'log ' * 200}")
        for index in range(30)
    ]
    results.append(make_paired_result("error", reason=f"{'log ' * 30_000}MemoryError"))
    text = render_markdown(run, results)
    page = parse_markdown(text)  # Parsing fails if an element is not closed.
    assert 60_000 < len(text.encode()) <= 64_000
    assert {f"slow-{index}" for index in range(30)} <= {code.text for code in page.iter("code")}
    assert "MemoryError" in text
    assert page[-1].text.startswith("Truncated")


@pytest.mark.parametrize("case_count", [1, 2])
def test_untrusted_text_appears_only_as_code(run, case_count):
    fields = {
        "label": UNTRUSTED_TEXT,
        "reason": f"```\n{UNTRUSTED_TEXT}",
        "notes": (UNTRUSTED_TEXT,),
        "device": UNTRUSTED_TEXT,
        "bisection": make_bisection(UNTRUSTED_TEXT, first_bad=UNTRUSTED_TEXT),
    }
    results = [make_paired_result("regressed", UNTRUSTED_TEXT, **fields)] * case_count
    page = parse_markdown(render_markdown(run, results))
    assert UNTRUSTED_TEXT in [cell.findtext("code") for cell in page.iter("td")]
    for code in page.iter("code"):
        code.text = ""
    assert not set("@#`|") & set("".join(page.itertext()))
    assert not {"a", "img"} & {element.tag for element in page.iter()}


def test_a_bisection_names_the_commit_and_lists_measured_and_skipped_revisions(run):
    results = [make_paired_result("regressed", bisection=make_bisection())]
    text = render_markdown(run, results)
    assert text.startswith(
        "## Slower: the first slow commit is `666666666666`\n\n- `666666666666 Add a copy`\n\n"
        "TPOT p50 +20.0% against its parent (95% interval +18.0% to +22.0%); "
        "first slow with probability 98.0%. Searched 10 commits in 18 starts."
    )
    assert [row[2:] for row in get_rows(parse_markdown(text).find("details/table"))] == [
        ["good end", "0", "", "", ""],
        ["skipped", "3", "", "", "<0.1%"],
        ["", "5", "+0.0%", "3", "<0.1%"],
        ["first slow", "6", "+20.0%", "2", "98.0%"],
        ["bad end", "9", "+20.0%", "4", "<0.1%"],
    ]
    assert "`333333333333`\n\n```text\nThe build failed." in text
    assert render_terminal_lines(results)[-5:] == [
        *("skipped 333333333333", "  The build failed."),
        *("First slow commit:", "  666666666666 Add a copy"),
        "Slower: the first slow commit is 666666666666.",
    ]


def test_a_bisection_without_an_answer_gives_the_cause(run):
    def render_bisection(bisection):
        return render_markdown(run, [make_paired_result("regressed", bisection=bisection)])

    bisection = make_bisection(first_bad=None, remaining_range=tuple(COMMITS[5:7]))
    text = render_bisection(bisection)
    assert "is one of 2\n\n- `555555555555`\n- `666666666666 Add a copy`\n\nSkipped commits" in text
    text = render_bisection(bisection.replace(parent_finding=None))
    assert "commit is undecided" in text
    assert "The search stopped before it confirmed a commit." in text
    equal_ends = make_paired_result("unchanged", failed=True, reproduce="recipebench bisect --good")
    assert render_markdown(run, [equal_ends]).startswith("## Nothing to bisect")


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_terminal_table_fits_and_keeps_case_ids_whole(width):
    case_id = "llama[isl:1024-osl:256-c:64]"
    results = [make_paired_result("regressed", case_id), make_paired_result("inconclusive")]
    lines = render_terminal_lines(results, width)
    assert max(map(len, lines)) <= width
    assert any(line.startswith(case_id) for line in lines)
    assert any("regressed     TPOT p50  +20.0%" in line for line in lines)


def test_only_paired_results_have_pair_columns_and_properties(run):
    def read_rows(*results):
        return list(csv.DictReader(io.StringIO(render_summary_csv(run.info, results))))

    bisected = make_paired_result("regressed", label="=1+1", bisection=make_bisection())
    first, second = read_rows(bisected, make_paired_result("inconclusive"))
    assert [first[name] for name in ("candidate", "pair_count", "first_bad")] == [
        *("'=1+1", "4", COMMITS[6])
    ]
    assert (first["required_pair_count"], second["required_pair_count"]) == ("", "30")
    values = [first[f"tpot_ms_p50_{name}"] for name in ("baseline", "change_low", "change_high")]
    assert list(map(float, values)) == pytest.approx([11.445, 0.187, 0.213], abs=1e-3)
    properties = dict(build_junit_properties(bisected))
    assert (properties["pair_count"], properties["first_bad"]) == ("4", COMMITS[6])
    assert not {"baseline", "pair_count", "first_bad"} & read_rows(make_result())[0].keys()


def test_an_ungated_run_is_not_in_the_trends_of_a_nightly_run(tmp_path):
    store_run(tmp_path, [make_result("chat")], day=0)
    paired_result = make_paired_result("regressed", series=make_result("chat").series)
    paired_run = store_run(tmp_path, [paired_result], day=1)
    info = paired_run.info.replace(gated=False)
    (paired_run.directory / RUN_FILE).write_text(info.model_dump_json())
    history = History.from_directories(tmp_path, [], tmp_path)
    nightly_run = store_run(tmp_path, [make_result("chat")], day=2)
    trends = build_trends(nightly_run, nightly_run.read_results(), history)
    assert [item["started"][:10] for item in trends["runs"]] == ["2026-03-03", "2026-03-01"]
