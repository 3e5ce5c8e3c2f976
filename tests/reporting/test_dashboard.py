"""report.html in headless Chromium. Any console error or network request also fails a test."""

import numpy as np
import pytest
from paired_runs import make_bisection, make_paired_result
from playwright.sync_api import expect, sync_playwright
from stored_runs import (
    DEFAULT_METRICS,
    make_recipe,
    make_result,
    store_run,
    write_requests,
    write_telemetry,
)

from harness.reporting.write import write_reports
from harness.results.history import History
from harness.results.result import EngineInfo

HTML_INJECTION = (
    '</script></template><img src=x onerror="hit=1"><a href="#x">y</a><b>&lt;%{x}{{7*7}}'
)
PLAN = {
    "max_batch_size": 32,
    "cuda_graph_batch_sizes": [1, 8, 32],
    "cuda_graph_padding": True,
    "prompt_buckets": [[1, 1024]],
    "decode_buckets": [[32, 1280]],
    "expected_padding": {"prompt": 0.125, "decode": None, "graphs": 0.0},
}
TIMEOUT_MS = 120_000  # No test here checks speed, and other workers compete for the CPUs.
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def shared_page(find_program):
    """One page for all tests, because each new renderer process compiles plotly.js again."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_program("chromium-headless-shell"),
            args=["--disable-gpu", "--disable-quic"],
        )
        page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
        page.set_default_timeout(TIMEOUT_MS)
        yield page


@pytest.fixture
def open_report(shared_page):
    errors, request_urls = [], []
    listeners = {
        "console": lambda entry: entry.type == "error" and errors.append(entry.text),
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: request_urls.append(request.url),
    }
    for event, listener in listeners.items():
        shared_page.on(event, listener)

    def open_page(run):
        shared_page.goto((run.directory / "report.html").as_uri())
        return shared_page

    yield open_page
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert errors == []
    assert len(request_urls) == 1


def store_and_report(output_directory, results, day, device="GPU-0"):
    history = History.from_directories(output_directory, [], output_directory)
    run = store_run(output_directory, results, day)
    for result in results:
        if result.metrics:
            case_directory = run.get_case_directory(result.case)
            write_requests(case_directory, np.arange(50) / 10, np.linspace(0.1, 3, 50), 3.0)
            write_telemetry(case_directory, [device])
    write_reports(run, history)
    return run


@pytest.fixture(scope="module")
def nightly_run(tmp_path_factory):
    """Throughput rises by 20% on day 10 and halves in the last run. Day 15 is invalid."""
    output_directory, rng = tmp_path_factory.mktemp("history"), np.random.default_rng(0)
    for day in range(20):
        throughput = 9000 if day == 15 else (1000 if day < 10 else 1200) * rng.normal(1, 0.01)
        status = "invalid" if day == 15 else "ok"
        metrics = DEFAULT_METRICS | {"output_tok_s": throughput}
        store_run(output_directory, [make_result("slower", status=status, metrics=metrics)], day)
    store_run(output_directory, [make_result("yesterday", make_recipe(engine="sglang"))], 20)
    history = History.from_directories(output_directory, [], output_directory)
    halved_metrics = DEFAULT_METRICS | {"output_tok_s": 600.0}
    results = [
        make_result(
            "alone", make_recipe(concurrency=1), metrics=DEFAULT_METRICS | {"output_tok_s": 75.0}
        ),
        make_result(
            "dead", make_recipe("acme/large", engine="trtllm"), status="error", device="B200"
        ),
        make_result(
            "short", make_recipe(concurrency=64), status="invalid", reason="Too few tokens."
        ),
        make_result("slower", history=history, metrics=halved_metrics, plan=PLAN),
    ]
    return store_and_report(output_directory, results, 21)


def get_drawn_chart(page, selector):
    """Scroll to a chart, and return its traces and layout once plotly has drawn them."""
    chart = page.locator(selector).first
    chart.scroll_into_view_if_needed()
    chart.locator(".main-svg").first.wait_for()
    return chart.evaluate("(chart) => JSON.parse(JSON.stringify([chart.data, chart.layout]))")


def get_visible_cases(page):
    return page.locator("#cases tbody tr:visible .link").all_inner_texts()


def test_failures_come_first_and_trends_show_noise_and_change_points(open_report, nightly_run):
    page = open_report(nightly_run)
    assert page.locator("main > section").first.locator(".link").all_inner_texts() == [
        "slower",
        "short",
        "dead",
    ]
    assert page.locator(".js-plotly-plot").count() < page.locator(".chart").count() / 2

    traces, layout = get_drawn_chart(page, "#trends .chart")
    traces_by_name = {trace.get("name"): trace for trace in traces}
    assert traces_by_name["level"]["y"] == pytest.approx([1000, 1000, 1200, 1200], rel=0.01)
    assert 1010 < traces_by_name["noise"]["y"][0] < 1050
    assert [shape["x0"] for shape in layout["shapes"]] == [9.5]
    assert (traces_by_name["excluded"]["y"], traces_by_name["this run"]["y"]) == ([9000], [600])

    page.select_option("#metric", "ttft_ms_p50")
    expect(page.locator("#trends .ytitle").first).to_have_text("TTFT p50, ms")


def test_the_throughput_chart_spans_concurrencies_engines_and_runs(open_report, nightly_run):
    page = open_report(nightly_run)
    traces, _ = get_drawn_chart(page, "#frontiers .chart")
    assert {
        t["name"]: (t["text"], t["y"], t["marker"]["symbol"]) for t in traces if "name" in t
    } == {
        "vllm on NVIDIA H100": (["1", "32"], [75, 600], ["circle", "circle"]),
        "sglang on NVIDIA H100": (["32"], [2048], ["circle-open"]),
    }
    page.select_option("[name=engine]", "vllm")
    expect(page.locator("#frontiers .legendtext")).to_have_text(["vllm on NVIDIA H100"])


def test_case_detail_shows_timelines_plan_and_provenance(open_report, nightly_run):
    page = open_report(nightly_run)
    assert sum(get_drawn_chart(page, "[data-chart=histogram]")[0][0]["y"]) == 2 * 50
    assert len(get_drawn_chart(page, "[data-chart=requests]")[0][0]["x"]) == 3 * 50
    assert max(get_drawn_chart(page, "[data-chart=inFlight]")[0][0]["y"]) > 10
    assert set(get_drawn_chart(page, "[data-metric=memory_gib]")[0][0]["y"]) == {71.5}
    assert get_drawn_chart(page, "[data-chart=graphs]")[0][0]["y"] == [0, 0, 6, 0, 23, 0]
    assert [trace["x"] for trace in get_drawn_chart(page, "[data-chart=buckets]")[0]] == [
        [1024],
        [1280],
    ]
    assert page.locator(".fraction b").all_inner_texts() == ["12.5%", "0.0%"]
    for text in ("recipebench throughput --recipe tiny", "bench-1: EPYC", '"target_isl": 1024'):
        expect(page.locator("#case-detail")).to_contain_text(text)

    page.click("#cases .link:text('dead')")
    expect(page.locator("#case-detail h3").first).to_have_text("error dead")
    assert page.locator("#case-detail .chart").count() == 0


def test_filters_sorting_and_the_theme_work(open_report, nightly_run):
    page = open_report(nightly_run)
    for facet, value in {"engine": "trtllm", "device": "B200", "model": "acme/large"}.items():
        page.select_option(f"[name={facet}]", value)
        assert (
            get_visible_cases(page)
            == page.locator(".failure:visible .link").all_inner_texts()
            == ["dead"]
        )
        assert page.locator("#trends .card:visible").count() == 0
        page.select_option(f"[name={facet}]", "")
    page.click(".tile.invalid")
    assert get_visible_cases(page) == ["short"]
    expect(page.locator("#case-detail h3").first).to_have_text("invalid short")
    page.click(".tile.invalid")
    for query, expected_cases in {"H100 ALO": ["alone"], "nothing (": []}.items():
        page.fill("[name=text]", query)
        assert get_visible_cases(page) == expected_cases
    page.fill("[name=text]", "")

    page.click("#cases th :text('Output tok/s')")
    assert get_visible_cases(page) == ["alone", "slower", "short", "dead"]
    page.click("#cases th :text('Output tok/s')")
    assert get_visible_cases(page) == ["short", "slower", "alone", "dead"]

    page.click("#theme")
    expect(page.locator("#attention .main-svg").first).to_have_css(
        "background-color", "rgb(22, 27, 36)"
    )


def test_a_long_list_is_paginated_and_filters_apply_to_all_pages(open_report, tmp_path):
    results = [make_result(f"case-{index}", status="skipped") for index in range(25)]
    page = open_report(store_and_report(tmp_path, results, 0))
    assert len(get_visible_cases(page)) == 20
    page.fill("[name=text]", "case-24")
    assert get_visible_cases(page) == ["case-24"]
    page.fill("[name=text]", "")
    page.click("#cases .show-more")
    assert len(get_visible_cases(page)) == 25


def test_failure_cards_link_to_their_case_after_a_waived_failure(open_report, tmp_path):
    waived = make_result("waived", status="invalid", failed=False, waived=True)
    crashed = make_result("crashed", make_recipe(engine="sglang"), status="error")
    page = open_report(store_and_report(tmp_path, [waived, crashed], 0))
    page.click(".failure .link")
    assert page.locator("#case-detail h3").first.inner_text() == "error crashed"
    page.select_option("[name=engine]", "sglang")
    assert page.locator(".failure:visible .link").all_inner_texts() == ["crashed"]


def test_a_run_without_cases_opens(open_report, tmp_path):
    expect(open_report(store_and_report(tmp_path, [], 0)).locator("h1")).to_have_text(
        "Nothing was measured"
    )


def test_text_from_recipes_and_servers_is_escaped(open_report, tmp_path):
    fields = dict.fromkeys(("device", "reason", "reproduce"), HTML_INJECTION)
    engine_info = EngineInfo(
        version=HTML_INJECTION, command=HTML_INJECTION, facts={HTML_INJECTION: HTML_INJECTION}
    )
    result = make_result(
        HTML_INJECTION,
        make_recipe(HTML_INJECTION),
        failed=True,
        notes=(HTML_INJECTION,),
        engine_info=engine_info,
        **fields,
    )
    page = open_report(store_and_report(tmp_path, [result], 0, device=HTML_INJECTION))
    assert get_visible_cases(page) == [HTML_INJECTION]
    expect(page.locator("#attention .reason")).to_have_text(HTML_INJECTION)
    for selector, curve_index in {
        "#trends .chart": 1,
        "#frontiers .chart": 1,
        "[data-chart=gpu]": 0,
    }.items():
        get_drawn_chart(page, selector)
        chart = page.locator(selector).first
        hover_script = (
            "(chart, curveNumber) => Plotly.Fx.hover(chart, [{curveNumber, pointNumber: 0}])"
        )
        chart.evaluate(hover_script, curve_index)
        expect(chart.locator(".hoverlayer")).to_contain_text(HTML_INJECTION)
    expect(page.locator("#frontiers .legendtext")).to_have_text(f"vllm on {HTML_INJECTION}")
    assert page.locator("main img, main a").count() == 0
    assert page.evaluate("window.hit") is None


def test_a_bisection_plots_its_pairs_and_revisions_without_trends(open_report, tmp_path):
    bisection = make_bisection(subject=HTML_INJECTION)
    run = store_run(
        tmp_path, [make_paired_result("regressed", label=HTML_INJECTION, bisection=bisection)]
    )
    write_reports(run, History())
    page = open_report(run)
    assert page.locator("h1").inner_text() == "Slower: the first slow commit is 666666666666"
    assert page.locator("#trends, #frontiers, .sparkline, main img").count() == 0

    (_, medians, skipped), layout = get_drawn_chart(page, "[data-chart=bisection]")
    assert (medians["x"], skipped["x"]) == ([0, 5, 6, 9], [3])
    assert medians["y"] == pytest.approx([0, 0, 0.2, 0.2])
    assert [(shape["x0"], shape["x1"]) for shape in layout["shapes"]] == [(5.5, 6.5)]

    selector = "#case-detail [data-metric=tpot_ms_p50][data-chart={}]"
    (pairs, estimate), layout = get_drawn_chart(page, selector.format("pairChanges"))
    assert pairs["y"] == pytest.approx([0.19, 0.21, 0.2, 0.2])
    assert estimate["y"] + estimate["error_y"]["array"] == pytest.approx([0.2, 0.013], abs=1e-3)
    assert [layout["shapes"][0][key] for key in ("y0", "y1")] == pytest.approx([1 / 1.05 - 1, 0.05])
    (baseline, candidate), _ = get_drawn_chart(page, selector.format("pairValues"))
    assert (baseline["x"], candidate["x"]) == ([1, 4, 5, 8], [2, 3, 6, 7])
    assert baseline["y"] == [10, 11, 12, 13]
