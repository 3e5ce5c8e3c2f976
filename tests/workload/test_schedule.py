"""A schedule that `timeouts.case_s` would cut off is refused before a server starts."""

import re

import pytest

TRACE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-06 00:00:00.000,32,8
2023-11-06 03:00:00.000,32,8
"""


@pytest.fixture
def run_plan(project):
    project.write_file("trace.csv", TRACE)
    project.write_file("rows.jsonl", '{"input_ids": [1, 2], "output_tokens": 2}\n' * 3)
    project.write_recipe("chat", benchmark={"num_requests": None})

    def run_plan(*assignments):
        flags = [f"--set={assignment}" for assignment in assignments]
        return project.run_recipebench_in_process("plan", "--recipe", "chat", *flags)

    return run_plan


@pytest.mark.parametrize(
    ("assignments", "schedule_s"),
    [
        ("duration_s=14400", 14400),
        ("duration_s=5000 rate=1 repeats=3", 15000),
        ("rate=0.1 num_requests=5001", 50000),
        ("rate=0.005", 25400),
        ("rate=0.0001 dataset=rows.jsonl", 20000),
        ("trace=trace.csv trace_speed=0.5", 21600),
        ("trace=trace.csv repeats=2", 21600),
    ],
)
def test_long_schedule_is_refused_with_a_sufficient_timeout(run_plan, assignments, schedule_s):
    refused = run_plan(*assignments.split())
    assert refused.returncode == 2
    assert f"The schedule takes {schedule_s} s" in refused.out
    (suggestion,) = re.findall(r"set (benchmark\.timeouts\.case_s=\d+)", refused.out)
    assert run_plan(*assignments.split(), suggestion).returncode == 0


def test_faster_trace_fits(run_plan):
    assert run_plan("trace=trace.csv", "repeats=2", "trace_speed=2").returncode == 0


def test_check_and_run_refuse_a_long_schedule(project):
    project.write_file("trace.csv", TRACE)
    benchmark = {"num_requests": None, "duration_s": 20000}
    project.write_recipe("closed", benchmark=benchmark)
    project.write_recipe("trace", benchmark=benchmark | {"trace": "../trace.csv"})
    message = "set benchmark.timeouts.case_s=22600"

    assert project.run_recipebench_in_process("recipes", "check").out.count(message) == 2
    project.run_recipebench_in_process("throughput", "--recipe", "closed")
    assert message in project.read_summary_rows()["closed"]["reason"]
    assert project.read_events("start") == []
