"""`recipebench profile`: its window, its input checks, and a run on the embedded engine."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from embedded_engines import create_engine
from tiny_models import write_tiny_model

from harness.embedded.profiler import StartRequest, StepProfiler
from harness.embedded.scheduler import SequenceState
from harness.engines.adapter import ProfileWindow
from harness.preparation import prepare_case_offline
from harness.profiling.window import plan_profiled_rounds
from harness.results.store import read_result
from harness.spec.case import Case
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings

CANDIDATE_SCRIPT = """
import torch
from harness.embedded import __main__, runner

run_model, values = runner.ModelRunner._run_model, torch.ones(1024, 4096)


def run_slower_model(*arguments, **options):
    torch.cumsum(values, 0)
    return run_model(*arguments, **options)


runner.ModelRunner._run_model = run_slower_model
__main__.main()
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lengths = {"target_isl": 64, "target_osl": 128, "target_concurrency": 4}
    data = {
        "scenario": {"model": str(write_tiny_model(tmp_path / "model"))} | lengths,
        "benchmark": {"warmup": 0},
        "llm_api_options": {"load_format": "dummy"},
        "engine_options": {"embedded": {"threads": 1}},
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(data))
    return data


@pytest.mark.parametrize(
    ("lengths", "window", "output_lengths"),
    [
        ({}, ProfileWindow(0, 12), [12] * 4),
        ({"target_concurrency": 64}, ProfileWindow(29, 25), [54] * 64),
        ({"target_osl": 2}, ProfileWindow(0, 12), [2] * 16),
    ],
    ids=["small", "long-prefill", "short-outputs"],
)
def test_the_window_covers_the_end_of_prefill_and_decode(recipe, lengths, window, output_lengths):
    recipe["scenario"] |= lengths
    recipe["llm_api_options"] |= {"max_num_tokens": 128, "max_batch_size": 64}
    case = prepare_case_offline(Case("tiny", Recipe.model_validate(recipe)), Settings(), None)
    [profiled_round] = plan_profiled_rounds([(case.workload, case.plan)], decode_step_count=8)
    requests = list(profiled_round.requests.generate_requests())
    assert profiled_round.window == window
    assert [(r.input_tokens, r.output_tokens) for r in requests] == [
        (64, n) for n in output_lengths
    ]


def test_the_embedded_engine_records_only_the_window(recipe, tmp_path):
    engine = create_engine(recipe["scenario"]["model"], load_format="dummy", max_num_tokens=8)
    profiler = StepProfiler(engine, tmp_path / "traces", lambda: None)
    profiler.submit_command(StartRequest(start_step=2, num_steps=3))
    engine.add_sequence(SequenceState([5] * 20, 10))
    while profiler.run_step() is not None:
        pass
    [path] = (tmp_path / "traces").iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    names = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert names == ["step[EXTEND bs=1 toks=4]", "step[DECODE bs=1]", "step[DECODE bs=1]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "llamacpp"], "llamacpp has no torch profiler. Pass --engine with one of"),
        (["--candidate", "http://127.0.0.1:1"], "A server at a URL cannot be profiled"),
        (["--pairs", "2"], "--pairs needs a comparison"),
    ],
)
def test_invalid_input_is_refused_before_a_run(recipe, cli, arguments, message):
    outcome = cli("profile", "--recipe", "tiny.yaml", *arguments)
    assert outcome.code == 2
    assert message in outcome.err
    assert not Path("reports").exists()


def test_a_profile_keeps_its_trace_and_stores_no_metrics(recipe, cli):
    outcome = cli("profile", "--recipe", "tiny.yaml", "--steps", "4", "--json")
    assert outcome.code == 0, outcome.err
    data, run_directory = json.loads(outcome.out), Path("reports/latest")
    assert data == json.loads((run_directory / "profile.json").read_text())
    assert 4 <= data["decode_steps"] < data["steps"] <= 6
    assert next(o["calls"] for o in data["operators"] if o["name"] == "aten::max") == 1
    assert [Path(path).read_bytes()[:2] for path in data["traces"]] == [b"\x1f\x8b"]
    result = read_result(next(run_directory.glob("cases/*")))
    assert (result.status, result.metrics, result.experiment) == ("ok", {}, True)
    assert json.loads((run_directory / "run.json").read_text())["gated"] is False


def test_a_comparison_reports_the_operator_that_the_candidate_adds(recipe, cli, tmp_path):
    (tmp_path / "candidate.py").write_text(CANDIDATE_SCRIPT)
    candidate = shlex.join([sys.executable, "candidate.py"])
    options = "--candidate", candidate, "--pairs", "1", "--steps", "4", "--json"
    process = cli("profile", "--recipe", "tiny.yaml", *options)
    assert process.code == 0, process.err
    first = json.loads(process.out)["operators"][0]
    assert (first["name"], first["status"], first["candidate_calls"]) == ("aten::cumsum", "new", 1)
