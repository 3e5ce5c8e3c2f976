"""summary.csv, report.md and the exports."""

import csv
import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from stored_runs import DEFAULT_METRICS, make_recipe, make_result, store_run

from harness.reporting import markdown
from harness.reporting.exports import build_github_export, build_junit_properties, build_vllm_export
from harness.reporting.scenario import summarize_workload
from harness.reporting.write import write_reports
from harness.results.history import History
from harness.results.result import EngineInfo, Finding

REGRESSION_FINDING = Finding(
    metric="output_tok_s", verdict="regressed", value=80, baseline=100, change=-0.2
)


@pytest.fixture
def report_results(tmp_path):
    """Return a function that stores a run, writes its reports and returns its directory."""

    def store_and_report(*results, day=9):
        history = History.from_directories(tmp_path, [], tmp_path)
        run = store_run(tmp_path, results, day)
        write_reports(run, history)
        return run.directory

    return store_and_report


def read_summary_rows(run_directory):
    with (run_directory / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def parse_markdown_report(run_directory):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    html = parser.render((run_directory / "report.md").read_text())
    return ElementTree.fromstring(f"<page>{html}</page>")


def get_texts(page, tag):
    return ["".join(element.itertext()).strip() for element in page.iter(tag)]


def test_the_fixed_columns_come_first_even_when_nothing_ran(report_results):
    run_directory = report_results()
    header = (run_directory / "summary.csv").read_text().split(",")
    assert header[:12] == [
        *("case", "engine", "status", "reason", "verdict", "requests_ok", "requests_failed"),
        *("input_tokens", "output_tokens", "request_s", "output_tok_s", "total_tok_s"),
    ]
    assert header[12:28] == [
        f"{name}_ms_{statistic}"
        for name in ("ttft", "tpot", "chunk_gap", "e2e")
        for statistic in ("mean", "p50", "p90", "p99")
    ]
    assert get_texts(parse_markdown_report(run_directory), "h1") == [
        "recipebench: Nothing was measured"
    ]


def test_counts_stay_integers_and_missing_metrics_stay_empty(report_results):
    metrics = {"requests_ok": 128, "requests_failed": 0, "isl_mean": 10.5, "ttft_ms_p50": 0.25}
    metrics |= {"tpot_ms_p50": float("nan"), "from_a_later_version": 7.5}
    ok_row, error_row = read_summary_rows(
        report_results(make_result(metrics=metrics), make_result("dead", status="error"))
    )
    assert [ok_row[name] for name in metrics] == ["128", "0", "10.5", "0.25", "", "7.5"]
    assert {error_row[name] for name in (*metrics, *DEFAULT_METRICS)} == {""}
    assert (ok_row["device"], ok_row["concurrency"], error_row["failed"]) == (
        "NVIDIA H100",
        "32",
        "True",
    )


@pytest.mark.parametrize("prefix", ["=", "+", "-", "@", "\t=", "\r\n =", "\x00="])
def test_text_in_the_csv_is_never_a_formula(report_results, prefix):
    text = f'{prefix}HYPERLINK("x","y")'
    result = make_result(text, status="invalid", reason=text, device=text, notes=(text,))
    (row,) = read_summary_rows(report_results(result))
    cells = {row[column] for column in ("case", "reason", "device", "notes")}
    assert cells == {f'\'{prefix[-1]}HYPERLINK("x","y")'}


def test_a_negative_change_is_a_number_not_text(report_results):
    (row,) = read_summary_rows(report_results(make_result(findings=(REGRESSION_FINDING,))))
    assert row["output_tok_s_change"] == "-0.2"


def test_the_markdown_starts_with_the_failures(report_results):
    run_directory = report_results(
        make_result("fine", notes=("Option not applied.",)),
        make_result("slow-slo", failed=True, reason="Missed its SLO."),
        make_result("short", status="invalid", reason="Too few tokens."),
        make_result(
            "slower",
            verdict="regressed",
            failed=True,
            findings=(REGRESSION_FINDING,),
            reason="-20%",
        ),
        make_result("absent", status="skipped", reason="Needs a B200."),
    )
    page = parse_markdown_report(run_directory)
    assert get_texts(page, "h1") == ["recipebench: 3 of 5 cases failed"]
    assert get_texts(page, "h2") == ["Failures", "Results", "Notes", "Skipped", "Command"]
    assert get_texts(page, "h3") == [
        *("regressed: slower", "invalid: short", "failed: slow-slo", "vllm on NVIDIA H100")
    ]
    assert get_texts(page, "blockquote") == ["-20%", "Too few tokens.", "Missed its SLO."]
    assert get_texts(page, "li") == ["fine: Option not applied.", "absent: Needs a B200."]
    assert "-20.0% Output throughput" in get_texts(page, "td")


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)> &amp; <!-- a|b \\| `c` ``` \\",
        "[link](http://127.0.0.1) ![image](x) *a* __b__ ~~c~~ snake_case $x$ :tada: #",
        *(
            "# heading",
            "- item",
            "1. item",
            "---",
            "===",
            "> quote",
            "```",
            "[x]: /definition",
            "m[isl:8][x]",
        ),
    ],
)
def test_text_in_the_markdown_is_escaped(report_results, text):
    fields = {"reason": f"{text}\n\n    {text}", "notes": (text,), "reproduce": text}
    page = parse_markdown_report(report_results(make_result(text, status="invalid", **fields)))
    assert get_texts(page, "td")[:2] == [text, "invalid"]
    assert get_texts(page, "h3")[0] == f"invalid: {text}"
    assert get_texts(page, "blockquote") == [f"{text}\n{text}"]
    assert get_texts(page, "li") == [f"{text}: {text}"]
    assert get_texts(page, "code") == [text, "pytest -m perf"]
    assert not {element.tag for element in page.iter()} & {"a", "img", "em", "strong", "s", "hr"}


def test_markdown_too_long_for_a_step_summary_keeps_its_failures(report_results, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_REPORT_BYTES", 600)
    run_directory = report_results(
        *(make_result(f"case-{n}") for n in range(8)), make_result("x", status="error")
    )
    text = (run_directory / "report.md").read_text()
    assert len(text) < 700
    assert "### error: x" in text
    assert text.endswith("See report.html or summary.csv.\n")


def test_engines_are_compared_only_for_the_same_workload_and_device(report_results):
    halved_metrics = DEFAULT_METRICS | {"output_tok_s": 1024.0}
    report_results(
        make_result("earlier", make_recipe(engine="sglang"), metrics=halved_metrics), day=0
    )
    run_directory = report_results(
        make_result("now"),
        make_result("other-load", make_recipe(engine="trtllm", concurrency=8)),
        make_result("other-gpu", make_recipe(engine="trtllm"), device="NVIDIA B200"),
        make_result("invalid", make_recipe(engine="trtllm"), status="invalid"),
    )
    page = parse_markdown_report(run_directory)
    assert (
        get_texts(page, "h3")[-1] == "acme/tiny, ISL 1024, OSL 256, concurrency 32, on NVIDIA H100"
    )
    rows = list(page.iter("tbody"))[-1]
    assert [get_texts(row, "td")[:4] for row in rows] == [
        ["vllm", "now", "this run", "100%"],
        ["sglang", "earlier", "2026-03-01", "50%"],
    ]


def test_memory_and_pool_events_are_reported_despite_a_truncated_line(tmp_path):
    metrics = DEFAULT_METRICS | {"memory_predicted_gib": 66.0, "memory_measured_gib": 60.0}
    run = store_run(tmp_path, [make_result(metrics=metrics)])
    event = {"time": "2026-03-01T02:30:07.120+00:00", "event": "load", "engine": "vllm"}
    event |= {"model": "m", "devices": ["0", "1"], "reason": None, "measured_gib": None}
    event |= {"predicted_gib": 66, "predicted_source": "weights"}
    (run.directory / "engines.jsonl").write_text(json.dumps(event) + '\n{"time": "20')
    write_reports(run, History())
    *_, memory_table, event_table = parse_markdown_report(run.directory).iter("tbody")
    assert get_texts(memory_table, "td")[2:5] == ["66.0", "60.0", "+10.0%"]
    assert get_texts(event_table[0], "td") == [
        "02:30:07",
        "load",
        "vllm",
        "m",
        "0, 1",
        "",
        "66.0 (weights)",
        "",
        "",
    ]
    assert get_texts(event_table[1], "td")[1] == "unreadable"


@pytest.mark.parametrize(
    ("settings", "request_label", "load_label"),
    [
        ({"isl_stdev": 64, "mode": "latency"}, "ISL 1024±64, OSL 256", "concurrency 1"),
        ({"osl_range": [8, 16], "rate": 2.5}, "ISL 1024, OSL 8 to 16", "2.5 req/s"),
        (
            {"mix": [{"isl": 8, "osl": 4}], "endpoint": "chat"},
            "mix 1 x 8/4, endpoint chat",
            "concurrency 32",
        ),
        ({"trace": "/data/azure.csv"}, "azure.csv", ""),
    ],
    ids=["stdev", "rate", "mix", "trace"],
)
def test_different_workloads_have_different_labels(settings, request_label, load_label):
    workload = summarize_workload(make_result(recipe=make_recipe(**settings)))
    assert (workload.request_label, workload.load_label) == (request_label, load_label)


def test_the_vllm_export_uses_vllms_names():
    exported = build_vllm_export(make_result())
    expected = {
        "date": "20260301-023000",
        "model_id": "acme/tiny",
        "num_prompts": 128,
        "request_rate": "inf",
        "max_concurrency": 32,
        "request_goodput": None,
        "duration": 16,
        "completed": 128,
        "failed": 0,
        "total_output_tokens": 32768,
        "output_throughput": 2048,
        "total_token_throughput": 10240,
        "request_throughput": 8,
        "median_ttft_ms": 200,
        "mean_tpot_ms": 15,
        "p99_itl_ms": 22,
        "p90_e2el_ms": 4950,
    }
    assert {key: exported[key] for key in expected} == expected
    assert "median_tpot_ms" not in build_vllm_export(make_result(metrics={"ttft_ms_p50": 1}))


def test_exports_omit_invalid_cases_and_missing_metrics(report_results):
    metrics = {"output_tok_s": 4210.5, "output_tok_s_ci95": 31, "ttft_ms_p50": 80}
    ok_result = make_result("good", metrics=metrics, engine_info=EngineInfo(version="0.9"))
    exports = report_results(ok_result, make_result("bad", status="invalid")) / "exports"
    assert json.loads((exports / "bigger-is-better.json").read_text()) == [
        {
            "name": "good (vllm on NVIDIA H100) output_tok_s",
            "unit": "tok/s",
            "value": 4210.5,
            "range": "± 31.0",
            "extra": "vllm 0.9",
        }
    ]
    entries = json.loads((exports / "smaller-is-better.json").read_text())
    assert [(entry["unit"], entry["value"]) for entry in entries] == [("ms", 80)]
    assert [json.loads(path.read_text())["label"] for path in exports.glob("vllm/*")] == ["good"]


def test_a_case_that_became_invalid_when_resumed_loses_its_export(tmp_path):
    run = store_run(tmp_path, [make_result()])
    write_reports(run, History())
    run.save_result(make_result(status="invalid"))
    write_reports(run, History())
    assert list(run.directory.glob("exports/vllm/*")) == []


def test_an_experiment_has_a_distinct_github_export_name():
    entries = build_github_export([make_result(), make_result(experiment=True)], "higher")
    assert len({entry["name"] for entry in entries}) == 2


def test_junit_properties_include_the_engine_and_are_valid_in_xml():
    metrics = {"requests_failed": 0, "output_tok_s": 80.5}
    result = make_result(
        metrics=metrics, findings=(REGRESSION_FINDING,), device="GPU\x00 \x1b[31m1"
    )
    properties = dict(build_junit_properties(result))
    assert (properties["engine"], properties["device"]) == ("vllm", "GPU  1")
    assert (properties["requests_failed"], properties["output_tok_s_change"]) == ("0", "-0.2")
    assert not properties.keys() & {"ttft_ms_p50", "engine_version"}
