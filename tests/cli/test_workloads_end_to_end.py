"""Each kind of workload, from the command to the server and to the stored results."""

import json
import shlex
from types import SimpleNamespace

import pandas as pd
import pytest
import recording_engine
from valid_runs import measure_valid_case


@pytest.fixture
def measure_workload(cli, project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "")
    engine = shlex.join(recording_engine.COMMAND)
    project.write_file("pytest.ini", f"[pytest]\nrecipebench_engines = embedded = {engine}\n")

    def measure_workload(command, request_count, ttft_ms=40, **benchmark):
        project.write_recipe(
            "case",
            benchmark={"num_requests": None, "warmup": 0, **benchmark},
            env={"SCRIPTED_TTFT_MS": str(ttft_ms)},
        )
        directory, result = measure_valid_case(cli, project, command, "--recipe", "case")
        records = pd.read_parquet(directory / "requests.parquet").sort_values(["round", "request"])
        assert len(records) == result["figures"]["requests_ok"] == request_count
        assert records["ok"].all()
        events = project.read_events("body")
        # One to three probe requests precede the measured requests.
        assert 1 <= len(events) - request_count <= 3
        events = events[-request_count:]
        bodies = [event["body"] for event in events]
        return SimpleNamespace(
            result=result,
            records=records,
            bodies=bodies,
            lengths=[(len(body["prompt"]), body["max_tokens"]) for body in bodies],
            max_in_flight=1 + max(event["in_flight"] for event in events),
        )

    return measure_workload


def get_token_totals(run):
    return run.result["figures"]["input_tokens"], run.result["figures"]["output_tokens"]


def test_open_loop_sends_on_schedule_and_ignores_target_concurrency(measure_workload):
    run = measure_workload(
        "throughput", 6, ttft_ms=200, num_requests=6, rate=50, arrivals="constant"
    )
    assert list(run.records["due_s"]) == pytest.approx([0, 0.02, 0.04, 0.06, 0.08, 0.1], abs=1e-6)
    assert (run.records["sent_s"] >= run.records["due_s"] - 0.002).all()
    assert run.max_in_flight > 2  # The recipe has target_concurrency=2.
    assert run.lengths == [(16, 4)] * 6
    assert get_token_totals(run) == (96, 24)
    assert run.result["figures"]["scheduled_ttft_ms_p50"] >= 199


def test_trace_replays_arrival_times_lengths_and_shared_prefixes(measure_workload, project):
    rows = [
        {"timestamp": 5000, "input_length": 520, "output_length": 2, "hash_ids": [1, 2]},
        {"timestamp": 5200, "input_length": 530, "output_length": 3, "hash_ids": [1, 3]},
        {"timestamp": 5600, "input_length": 40, "output_length": 5, "hash_ids": [4]},
    ]
    project.write_file("trace.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    run = measure_workload("throughput", 3, trace="./trace.jsonl", trace_speed=2)

    assert list(run.records["due_s"]) == pytest.approx([0, 0.1, 0.3], abs=1e-6)
    assert (run.records["sent_s"] >= run.records["due_s"] - 0.002).all()
    assert list(run.records["input_tokens"]) == [520, 530, 40]
    assert list(run.records["output_tokens"]) == [2, 3, 5]
    assert get_token_totals(run) == (1090, 10)
    assert sorted(run.lengths) == [(40, 5), (520, 2), (530, 3)]
    unrelated, first, second = sorted((body["prompt"] for body in run.bodies), key=len)
    assert first[:512] == second[:512]
    assert first[512:] != second[512:520]
    assert unrelated[0] != first[0]


def test_dataset_is_sent_verbatim_then_with_a_new_first_token(measure_workload, project):
    prompts = [list(range(start, start + length)) for start, length in [(10, 9), (50, 5), (90, 7)]]
    rows = [
        {"input_ids": prompts[0], "output_tokens": 3},
        {"input_ids": prompts[1], "output_tokens": 2},
        {"input_ids": prompts[2]},  # The default is target_osl=4.
    ]
    project.write_file("dataset.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    run = measure_workload("throughput", 6, dataset="./dataset.jsonl", repeats=2, concurrency=1)

    assert run.lengths == [(9, 3), (5, 2), (7, 4)] * 2
    assert [body["prompt"] for body in run.bodies[:3]] == prompts
    for prompt, body in zip(prompts, run.bodies[3:], strict=True):
        assert body["prompt"][0] != prompt[0]
        assert body["prompt"][1:] == prompt[1:]
    assert list(run.records["round"]) == [0, 0, 0, 1, 1, 1]
    assert list(run.records["input_tokens"]) == [9, 5, 7] * 2
    assert get_token_totals(run) == (42, 18)


def test_latency_command_sends_one_request_at_a_time(measure_workload):
    run = measure_workload("latency", 3, num_requests=3)

    assert run.result["case"] == "case[latency]"
    assert run.result["recipe"]["benchmark"]["mode"] == "latency"
    assert run.max_in_flight == 1  # The recipe has target_concurrency=2.
    assert (run.records["sent_s"][1:].to_numpy() >= run.records["ended_s"][:-1].to_numpy()).all()
    assert run.lengths == [(16, 4)] * 3
    assert get_token_totals(run) == (48, 12)
    assert run.result["figures"]["ttft_ms_p50"] >= 39
