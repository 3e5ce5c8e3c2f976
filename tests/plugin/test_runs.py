"""Real pytest runs of a list."""

import json
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from projects import PYTEST_COMMAND, wait_for_exit

from harness import run_context


@pytest.mark.timing
def test_metrics_match_the_scripted_timing_in_every_output(project):
    timing = {"SCRIPTED_TTFT_MS": "200", "SCRIPTED_TPOT_MS": "40"}
    project.write_recipe("known", scenario={"target_osl": 11}, env=timing)
    project.write_file("list.yml", "known")
    process = project.run_pytest("--junitxml=junit.xml", "--benchmark-json=bench.json")
    assert process.returncode == 0, process.out

    row = project.read_summary_rows()["known"]
    assert (row["requests_ok"], row["input_tokens"], row["output_tokens"]) == ("4", "64", "44")
    assert float(row["ttft_ms_p50"]) == pytest.approx(200, rel=0.15)
    assert float(row["tpot_ms_p50"]) == pytest.approx(40, rel=0.1)
    assert float(row["output_tok_s"]) == pytest.approx(44 / 1.2, rel=0.15)
    assert f"embedded scripted on {row['device']}" in process.out

    (benchmark,) = json.loads((project.directory / "bench.json").read_text())["benchmarks"]
    assert benchmark["fullname"] == "list.yml::known"
    assert benchmark["stats"]["rounds"] == 4
    assert benchmark["stats"]["mean"] == pytest.approx(float(row["e2e_ms_mean"]) / 1000, rel=1e-3)
    properties = ElementTree.parse(project.directory / "junit.xml").iter("property")
    assert {p.get("name"): p.get("value") for p in properties}["engine"] == "embedded"


def test_each_failure_affects_only_its_case_and_last_failed_reruns_it(project):
    project.write_recipe("good")
    project.write_recipe("short", env={"SCRIPTED_SHORT_BY": "1"}, scenario={"target_osl": 8})
    project.write_recipe("dies", env={"SCRIPTED_EXIT_AFTER": "6"})
    project.write_recipe(
        "hangs", env={"SCRIPTED_HANG_AFTER": "6"}, benchmark={"timeouts": {"case_s": 0.5}}
    )
    project.write_recipe("long", scenario={"target_isl": 5000})
    project.write_recipe("slow", benchmark={"slo": {"tpot_ms": 1}})
    project.write_recipe("elsewhere", scenario={"gpu": "no-such-gpu"})
    project.write_recipe("known-bug", env={"SCRIPTED_FAIL": "boom"})
    failing_cases = ["short", "dies", "hangs", "long", "slow"]
    project.write_file("list.yml", [*failing_cases, "elsewhere", "known-bug XFAIL (bug 7)", "good"])

    process = project.run_pytest_in_process()
    assert process.returncode == 1
    assert "5 failed, 1 passed, 1 skipped, 1 xfailed" in process.out
    assert "5 of 8 cases failed" in process.out
    rows = project.read_summary_rows()
    for case, status, reason in [
        ("good", "ok", ""),
        ("short", "invalid", "7 for 8"),
        ("dies", "error", "status 3"),
        ("hangs", "error", "Timed out after 0.5 s"),
        ("long", "error", "is 2048"),
        ("slow", "ok", "met the SLO"),
        ("elsewhere", "skipped", "no-such-gpu"),
        ("known-bug", "error", "bug 7"),
    ]:
        assert (rows[case]["status"], reason in rows[case]["reason"]) == (status, True), rows[case]
    assert rows["short"]["output_tokens"] == "28"
    assert rows["long"]["ttft_ms_p50"] == ""

    project.run_pytest_in_process("--lf", "-x")
    statuses = project.read_statuses()
    assert statuses == {"short": "invalid"} | dict.fromkeys(failing_cases[1:], "skipped")


def test_pytest_benchmark_is_used_only_with_its_options(project):
    project.write_cases(1)
    plain_run = project.run_pytest_in_process("--benchmark-skip")
    assert (plain_run.returncode, "Legend:" in plain_run.out) == (0, False)
    assert project.run_pytest_in_process("--benchmark-autosave").returncode == 0
    slower_run = project.run_pytest_in_process(
        "--perf-set=env.SCRIPTED_TTFT_MS=500",
        "--benchmark-compare",
        "--benchmark-compare-fail=min:50%",
    )
    assert (slower_run.returncode, "Performance has regressed" in slower_run.out) == (1, True)
    assert "Reports: " in slower_run.out


def test_a_run_that_measured_nothing_fails(project):
    project.write_recipe("elsewhere", scenario={"gpu": "no-such-gpu"})
    project.write_file("list.yml", "elsewhere")
    assert project.run_pytest_in_process().returncode == 1


def test_ids_are_the_same_from_any_directory(project, tmp_path_factory):
    project.write_recipe("a")
    project.write_file("list.yml", [{"recipe": "recipes/a.yaml", "matrix": {"isl": [8, 16]}}])
    arguments = ("--collect-only", "-q", "-k", "isl:16")
    local_run = project.run_pytest_in_process(*arguments)
    other_run = project.run_pytest_in_process(
        *arguments, test_list=project.directory / "list.yml", cwd=tmp_path_factory.mktemp("other")
    )
    assert local_run.out.splitlines()[0] == other_run.out.splitlines()[0] == "list.yml::a[isl:16]"
    assert not (project.directory / "reports").exists()


def test_bad_input_stops_the_run_before_any_engine_starts(project):
    project.write_recipe("good")
    project.write_file("list.yml", ["good", "goood"])
    process = project.run_pytest_in_process()
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "list.yml:2: Unknown recipe 'goood'. Did you mean 'good'?" in process.out

    project.write_file("list.yml", ["good"])
    process = project.run_pytest_in_process("--perf-history=nowhere")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "nowhere" in process.out
    assert not project.read_events("start")


def test_the_projects_settings_apply_when_the_output_directory_is_elsewhere(
    project, tmp_path_factory
):
    project.write_cases(1)
    assert (
        project.run_pytest_in_process("--perf-out", tmp_path_factory.mktemp("out")).returncode == 0
    )
    assert len(project.read_events("start")) == 1


def test_an_isolated_case_shares_no_server(project):
    for name in "abc":
        project.write_recipe(name)
    project.write_file("list.yml", ["a", "b ISOLATION", "c"])
    assert project.run_pytest_in_process().returncode == 0
    assert len(project.read_events("start")) == 2


def test_each_case_is_planned_once_for_the_machine(project, monkeypatch):
    planned_ids, prepare_managed_case = [], run_context.prepare_managed_case

    def record_call(case, *arguments):
        planned_ids.append(case.id)
        return prepare_managed_case(case, *arguments)

    monkeypatch.setattr(run_context, "prepare_managed_case", record_call)
    project.write_cases(3)
    matrix = {"recipe": "case0", "matrix": {"seed": [0, 1]}}
    project.write_file("list.yml", [matrix, "case1 ISOLATION", "case2"])
    assert project.run_pytest_in_process().returncode == 0
    assert sorted(planned_ids) == ["case0[seed:0]", "case0[seed:1]", "case1", "case2"]


def test_an_unreachable_server_fails_the_command(project):
    project.write_recipe("a")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        process = project.run_recipebench_in_process("throughput", "--recipe", "a", "--url", url)
    assert process.returncode == 1
    assert project.read_statuses() == {"a": "error"}


@pytest.mark.parametrize("url", ["http://[::1", "127.0.0.1:1?api_key=hush", "me:hush@127.0.0.1:1"])
def test_an_invalid_url_is_an_error_without_its_secret(cli, tmp_path, url):
    process = cli("throughput", "--recipe=smollm2-cpu", "--url", url)
    assert (process.code, "Write it like" in process.out) == (1, True)
    (result,) = tmp_path.glob("reports/2*/cases/*/result.json")
    assert "hush" not in process.out + result.read_text()


def test_an_unrelated_run_imports_no_heavy_module_and_can_define_an_engine_option(project):
    project.write_file("conftest.py", "def pytest_addoption(parser): parser.addoption('--engine')")
    project.write_file(
        "test_it.py",
        "import sys\ndef test_it(): assert not {'pydantic', 'harness.spec'} & set(sys.modules)",
    )
    assert wait_for_exit(project.start_process(*PYTEST_COMMAND, "--engine=sqlite")).returncode == 0


def test_the_marker_without_a_list_prints_a_hint(pytester):
    pytester.runpytest("-m", "perf").stdout.fnmatch_lines(["*add --test-list*"])


def test_help_loads_no_heavy_library():
    code = (
        "import sys; from harness.cli.main import _build_app; _build_app('');"
        "print(*{'torch', 'pandas', 'scipy', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
