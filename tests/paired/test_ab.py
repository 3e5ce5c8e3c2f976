"""`recipebench ab` and paired list sessions, on the scripted engine."""

import json
import shlex
from types import SimpleNamespace

import pytest
import scripted_engine
from scripted_launch import make_machine, make_scripted_launch, make_scripted_plan

from harness.devices.leases import LeaseManager
from harness.engines.pool import ServerPool
from harness.errors import InputError
from harness.orchestration.variants import Variant, VariantPair
from harness.paired_sampling import _prepare_pair, _reserve_rounds
from harness.results.history import History, load_history
from harness.results.store import find_run
from harness.run_context import RunContext, RunOptions
from harness.spec.loading import load_case
from harness.spec.settings import Settings

pytestmark = pytest.mark.usefixtures("_ignore_client_lag")

ENGINE = shlex.join(scripted_engine.COMMAND)
# Wide, so that a busy machine does not need more pairs.
GATE = {"metrics": ["tpot_ms_p50"], "tolerances": {"tpot_ms_p50": 0.5}}


def format_build(name, **settings):
    variables = {"name": name, **settings}.items()
    return " ".join([*(f"SCRIPTED_{key.upper()}={value}" for key, value in variables), ENGINE])


def read_results(project):
    output_directory = project.directory / "reports"
    return find_run(output_directory, output_directory).read_results()


def list_started_builds(project):
    return "".join(event["env"]["SCRIPTED_NAME"] for event in project.read_events("start"))


def test_slower_candidate_regresses_in_abba_order_and_enters_no_baseline(project):
    project.write_recipe("chat", gate=GATE)
    secret_variable = "HF_TOKEN=hf_qzXw81kfPlo7 "
    sides = (
        "--baseline",
        format_build(1),
        "--candidate",
        secret_variable + format_build(2, tpot_ms=50),
    )
    process = project.run_recipebench_in_process("ab", "--recipe", "chat", *sides)

    assert process.returncode == 1, process.out
    [result], row = read_results(project), project.read_summary_rows()["chat"]
    assert (row["status"], row["verdict"]) == ("ok", "regressed")
    assert result.findings[0].change == pytest.approx(4, rel=0.3)
    assert (
        list_started_builds(project) == ("1221" * 6)[: 2 * len(result.comparison.baseline.samples)]
    )
    assert "Phase: decode" in result.reason
    assert not load_history(project.directory / "reports")["baseline"].any()
    assert not History.from_directories(
        project.directory / "reports", (), project.directory
    ).variants
    paths = [path for path in (project.directory / "reports").rglob("*") if path.is_file()]
    assert not [path for path in paths if b"qzXw81kfPlo7" in path.read_bytes()]
    assert "qzXw81kfPlo7" not in process.out


def test_list_shares_starts_between_cases(project):
    for name, isl in (("short", 8), ("long", 16)):
        options = {"max_seq_len": 64, "max_num_tokens": 64}
        project.write_recipe(name, {"target_isl": isl}, gate=GATE, llm_api_options=options)
    project.write_file("list.yml", ["short", "long"])
    sides = [
        f"--perf-{side}-set=env.SCRIPTED_NAME={n}"
        for n, side in enumerate(("baseline", "candidate"))
    ]
    process = project.run_pytest_in_process(*sides)

    assert process.returncode == 0, process.out
    results = read_results(project)
    assert [result.verdict for result in results] == ["unchanged", "unchanged"]
    pair_count = max(len(result.comparison.candidate.samples) for result in results)
    assert list_started_builds(project) == ("0110" * 6)[: 2 * pair_count]
    assert not json.loads((project.directory / "reports/latest/run.json").read_text())["gated"]


@pytest.mark.parametrize(
    ("side", "script", "expected_status"),
    [("--baseline", {"fail": 1}, "error"), ("--candidate", {"short_by": 1}, "invalid")],
)
def test_failed_side_is_named(project, side, script, expected_status):
    project.write_recipe("chat")
    process = project.run_recipebench_in_process(
        "ab", "--recipe", "chat", side, format_build(1, **script)
    )
    [result] = read_results(project)
    assert (process.returncode, result.status, result.verdict) == (
        1,
        expected_status,
        "not_compared",
    )
    assert result.reason.startswith(f"{side[2:].capitalize()} (SCRIPTED_NAME=1 ")


@pytest.mark.parametrize(("lagged_count", "expected_status"), [(1, "ok"), (2, "invalid")])
def test_client_lag_is_retried_once(project, monkeypatch, lagged_count, expected_status):
    def describe_timing_error(rounds, metrics):
        return "The client lagged." if len(project.read_events("start")) <= lagged_count else None

    for module in ("validation", "measurement"):
        monkeypatch.setattr(
            f"harness.measurement.{module}.describe_timing_error", describe_timing_error
        )
    project.write_recipe("chat", benchmark={"num_requests": 2, "warmup": 0})
    project.run_recipebench_in_process(
        "ab", "--recipe", "chat", "--candidate", ENGINE, "--max-pairs", "3"
    )
    assert read_results(project)[0].status == expected_status
    assert len(project.read_events("start")) == (7 if expected_status == "ok" else 2)


@pytest.mark.parametrize(("flags", "expected_status"), [((), 0), (("--strict",), 1)])
def test_budget_leaves_an_inconclusive_verdict(project, monkeypatch, flags, expected_status):
    def read_clock():
        return 1e12 if len(project.read_events("end")) >= 3 else 0

    monkeypatch.setattr("harness.run_context.time", SimpleNamespace(time=read_clock))
    project.write_recipe("chat")
    arguments = "ab", "--recipe", "chat", "--candidate", ENGINE, "--budget", "1", *flags
    process = project.run_recipebench_in_process(*arguments)
    [result] = read_results(project)
    assert (process.returncode, result.verdict) == (expected_status, "inconclusive")
    assert (len(result.comparison.baseline.samples), result.comparison.required_pair_count) == (
        1,
        3,
    )


def test_url_side_gets_the_same_prompts_as_the_build_and_new_ones_in_each_pair(
    project, monkeypatch
):
    project.write_recipe("chat")
    monkeypatch.chdir(project.directory)
    settings, machine = Settings.from_cwd(), make_machine()
    with RunContext(RunOptions("test", is_gated=False), settings, machine) as context:
        case = load_case("chat", {}, settings)
        with context.acquire_server(context.prepare_case(case), project.directory) as server:
            url_side = Variant.from_options("--baseline", server.endpoint.url, ())
            variants = VariantPair(url_side, Variant("--candidate"))
            sides = _prepare_pair(context, variants.pair_case(case, settings, 12)).sides

    def list_prompts():
        rounds = (
            s.workload.build_round(i)
            for s, i in zip(sides, _reserve_rounds(context, sides), strict=True)
        )
        return [[tuple(request.prompt) for request in item.generate_requests()] for item in rounds]

    first_pair, second_pair = list_prompts(), list_prompts()
    assert first_pair[0] == first_pair[1]
    assert second_pair[0] == second_pair[1]
    assert set(first_pair[0]).isdisjoint(second_pair[0])


def test_held_devices_stay_leased_between_starts(tmp_path):
    machine, events = make_machine(gpus=2), tmp_path / "events"
    with ServerPool(machine, Settings(), event_log_path=tmp_path / "log") as pool:
        with pool.hold_devices(2, lambda: None):
            for name, gpu_count in (("a", 2), ("b", 1)):
                pool.acquire_server(
                    make_scripted_launch(events, name, gpus=gpu_count), make_scripted_plan()
                )
                pool.release_server()
                assert LeaseManager(machine.devices).try_acquire_lease(1) is None
        LeaseManager(machine.devices).try_acquire_lease(2).release()
    starts = scripted_engine.read_events(events, "start")
    assert [event["devices"] for event in starts] == [["test0", "test1"], ["test0"]]


def test_relative_search_path_is_made_absolute(tmp_path, monkeypatch):
    """A server runs in another directory, where it would import the installed package instead."""
    monkeypatch.chdir(tmp_path)
    variant = Variant.from_options("--candidate", "PYTHONPATH=new:/lib X=new python -m engine", ())
    assert variant.build.command_prefix[:3] == ("env", f"PYTHONPATH={tmp_path}/new:/lib", "X=new")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [("", "is empty"), ("sh 'x", "cannot parse"), ("env A=***1a2b x", "redaction placeholder")],
)
def test_invalid_command_is_refused(command, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Variant.from_options("--baseline", command, ())


def test_engine_option_for_a_url_is_refused():
    with pytest.raises(InputError, match="cannot change the server at a URL"):
        Variant.from_options("--baseline", "localhost:8000", ["llm_api_options.max_batch_size=2"])


def test_one_command_for_several_engines_is_refused(project):
    project.write_recipe("a")
    project.write_recipe("b", engine="vllm")
    project.write_file("list.yml", ["a", "b"])
    process = project.run_pytest_in_process("--perf-candidate", ENGINE)
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--perf-candidate is the command of one engine" in process.out
    assert not project.read_events("start")
