"""Series keys, JUnit properties and pytest-benchmark's JSON.

expected/series-keys.yaml has the values of commit e08d457. Never change an entry: a new key
detaches every user's stored history from its case.
"""

import json
import os
import shlex
import socket
from xml.etree import ElementTree

import scripted_engine
from golden_files import assert_matches_golden, group_keys_by_type
from projects import wait_until
from valid_runs import MAX_ATTEMPTS

from harness.results.history import load_history
from harness.results.index import write_index
from harness.results.store import Run

PYTEST_INI = f"""\
[pytest]
recipebench_engines =
  embedded = {shlex.join(scripted_engine.COMMAND)}
  vllm = ./missing-engine
  sglang = ./missing-engine
recipebench_devices = 2 x NVIDIA H100 80GB HBM3, 80 GiB, sm90
"""
BASE_RECIPE = """
scenario: {model: ./model, target_isl: 16, target_osl: 2, target_concurrency: 2}
benchmark: {num_requests: 2, warmup: 0}
engine: vllm
"""
# Together these set every field of `benchmark` that is part of the workload key. A result in error
# has its keys too, so their engines are not installed.
CASES = {
    "closed-loop": {},
    "latency": {"mode": "latency"},
    "repeats": {"repeats": 2, "benchmark.slo.e2e_ms": 60000, "benchmark.timeouts.stall_s": 99},
    "normal-lengths": {"isl_stdev": 2, "osl_stdev": 0.25, "seed": 3, "shared_prefix": 4},
    "uniform-lengths": {"isl_range": [8, 16], "osl_range": [2, 3], "prompts": "ids"},
    "mix": {"mix": [{"isl": 8, "osl": 2, "weight": 3}, {"isl": 16, "osl": 3}]},
    "open-loop": {"rate": 200},
    "gamma": {"rate": 200, "arrivals": "gamma", "burstiness": 0.5, "benchmark.concurrency": 2},
    "trace": {"trace": "./trace.csv", "trace_speed": 2},
    "dataset": {"dataset": "./dataset.jsonl"},
    "duration": {"duration_s": 0.01},
    "chat": {"endpoint": "chat", "tokenizer": "./model"},
    "fitted-buckets": {"buckets.max_count": 4},
    "linear-buckets": {
        "buckets": {
            "strategy": "linear",
            "prompt": {"batch": [1, 1, 4], "seq": [16, 16, 64]},
            "decode": {"batch": [1, 1, 4], "seq": [32, 32, 64]},
        }
    },
    "engine-options": {
        "env.NCCL_DEBUG": "INFO",
        "engine_options.vllm": {"block-size": 32},
        "llm_api_options.kv_cache_config": {"dtype": "fp8", "enable_block_reuse": False},
        "llm_api_options.cuda_graph_config": {"batch_sizes": [1, 2], "enable_padding": True},
    },
    "two-gpus": {"engine": "sglang", "llm_api_options.tensor_parallel_size": 2},
}


def read_keys(project):
    """Return the keys of each case of the latest run. Commit e08d457 stored no `setup`."""
    run_directory = project.directory / "reports/latest"
    setup_keys = load_history(run_directory).set_index("case")["setup"]
    keys = {}
    for path in run_directory.glob("cases/*/result.json"):
        result = json.loads(path.read_text())
        keys[result["case"]] = {
            "directory": path.parent.name,
            "series": result["series"],
            "workload": result["workload"],
            "setup": setup_keys[result["case"]],
        }
    return keys


def write_test_list(project):
    project.write_file("pytest.ini", PYTEST_INI)
    project.write_file("recipes/base.yaml", BASE_RECIPE)
    project.write_file("dataset.jsonl", '{"input_ids": [5, 6, 7], "output_tokens": 2}\n' * 2)
    trace_rows = "2023-11-16 18:15:46.680,8,2\n2023-11-16 18:15:46.690,9,2\n"
    project.write_file("trace.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n" + trace_rows)
    entries = [
        {"recipe": "base", "name": name, "overrides": overrides}
        for name, overrides in CASES.items()
    ]
    entries.append({"recipe": "base", "name": "sweep", "matrix": {"isl, concurrency": [[8, 1]]}})
    project.write_file("list.yml", ["steady", *entries])


def start_server(project):
    """Start the scripted engine, and return its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = os.environ | {"SCRIPTED_NOTES": str(project.event_log_path)}
    project.start_process(*scripted_engine.COMMAND, "--port", port, env=env)
    wait_until(lambda: project.read_events("ready"))
    return f"http://127.0.0.1:{port}"


def rewrite_as_release_1(project, series, reproduce):
    """Store the latest result as commit e08d457 did: its series key omits the server's port."""
    run = Run((project.directory / "reports/latest").resolve())
    [result] = run.read_results()
    run.save_result(result.replace(series=series, server=None, reproduce=reproduce))
    write_index(run)


def test_series_keys_junit_properties_and_benchmark_json(release_runs, project, cli):
    """These share one pytest subprocess, which takes seconds to start."""
    write_test_list(project)
    for _ in range(MAX_ATTEMPTS):  # A run that the scheduler delays is invalid.
        process = project.run_pytest("--junitxml=junit.xml", "--benchmark-json=benchmark.json")
        assert process.returncode == 1, process.out
        if project.read_statuses()["steady"] != "invalid":
            break
    assert project.read_statuses()["steady"] == "ok", process.out

    keys = read_keys(project)
    arguments = ["throughput", "--recipe", "base", "--osl", "3", "--url", start_server(project)]
    cli(*arguments)
    rewrite_as_release_1(project, "8d0919771e6d922f", shlex.join(["recipebench", *arguments]))
    cli(*arguments)
    assert_matches_golden("series-keys", keys | read_keys(project), updatable=False)

    test_case = ElementTree.parse(project.directory / "junit.xml").find(
        ".//testcase[@name='steady']"
    )
    properties = {item.get("name"): item.get("value") for item in test_case.iter("property")}
    (benchmark,) = json.loads((project.directory / "benchmark.json").read_text())["benchmarks"]
    assert_matches_golden(
        "pytest-outputs",
        {
            "junit": {
                "classname": test_case.get("classname"),
                "name": test_case.get("name"),
                "properties": sorted(properties),
                "values": {
                    name: properties[name]
                    for name in ("engine", "engine_version", "device", "series", "output_tokens")
                },
            },
            "pytest-benchmark": {
                **{key: benchmark[key] for key in ("name", "fullname", "group")},
                "extra_info": group_keys_by_type(benchmark["extra_info"]),
            },
        },
    )
