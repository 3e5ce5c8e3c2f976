"""The files and fields of a newly written run."""

import json
import time

import msgspec
import numpy as np
import pyarrow.parquet
import yaml
from fake_devices import FakeDrivers, FakeGpu
from golden_files import assert_matches_golden, describe_types, group_keys_by_type, mask_values
from valid_runs import MAX_ATTEMPTS, measure_valid_case


def read_column_types(path):
    schema = pyarrow.parquet.read_schema(path)
    return {field.name: str(field.type).removeprefix("large_") for field in schema}


def test_stored_files_and_fields(cli, project, monkeypatch):
    monkeypatch.setenv("SCRIPTED_NOTES", str(project.event_log_path))

    def get_used_bytes(_gpu):  # A run refuses an engine that holds no GPU memory.
        return 2**31 * (len(project.read_events("start")) - len(project.read_events("end")))

    gpu = FakeGpu("GPU-0", energy_mj=lambda: int(1e5 * time.monotonic()))
    monkeypatch.setattr(FakeGpu, "used", property(get_used_bytes))
    FakeDrivers(monkeypatch, project.directory / "sysroot", [gpu])
    recipe = {
        "scenario": {"model": "./model", "target_isl": 16, "target_osl": 4},
        "benchmark": {"num_requests": 2, "concurrency": 2, "warmup": 0, "repeats": 3},
        # Utilization and energy are reported only for rounds of more than one second.
        "env": {"SCRIPTED_TTFT_MS": "200", "SCRIPTED_TPOT_MS": "400"},
    }
    recipe["benchmark"]["slo"] = {"e2e_ms": 60000}
    project.write_file("recipes/chat.yaml", recipe)
    case_directory, result = measure_valid_case(cli, project, "throughput", "--recipe", "chat")
    run_directory = case_directory.parents[1]

    # An index entry is an array, so the order of its values is the format.
    index = msgspec.msgpack.decode((run_directory / "index-1.msgpack").read_bytes())
    result_size, entry = index.pop(case_directory.name)
    assert (result_size, index) == ((case_directory / "result.json").stat().st_size, {})
    assert entry == [
        "chat",
        msgspec.convert(result["started"], type(entry[1])),
        *(result[key] for key in ("series", "workload", "setup", "engine")),
        "scripted",
        result["device"],
        result["machine"]["hostname"],
        *(result[key] for key in ("status", "verdict", "experiment", "acceptance")),
        " ".join(result["figures"]),
        np.array(list(result["figures"].values()), "<f8").tobytes(),
        *(result["output_check"][key] for key in ("status", "reference_key")),
    ]

    assert len(result["rounds"]) == 3
    result["figures"] = group_keys_by_type(result["figures"])
    result["rounds"] = [group_keys_by_type(result["rounds"][0])]
    result["output_check"] = mask_values(result["output_check"], "reference", "duration_s")
    machine_keys = ("hostname", "cpu", "cpu_count", "memory_bytes")
    result = mask_values(result, "started", "value", "model", "command", "reproduce", *machine_keys)
    run_info = json.loads((run_directory / "run.json").read_text())
    events = map(json.loads, (run_directory / "engines.jsonl").read_text().splitlines())
    files = filter(lambda path: path.is_file(), run_directory.rglob("*"))
    assert_matches_golden(
        "new-run",
        {
            "files": sorted(str(path.relative_to(run_directory)) for path in files),
            "run.json": mask_values(run_info, "id", "started", "command", "version"),
            "result.json": result,
            "engines.jsonl": {event["event"]: describe_types(event) for event in events},
            "requests.parquet": read_column_types(case_directory / "requests.parquet"),
            "telemetry.parquet": read_column_types(case_directory / "telemetry.parquet"),
        },
    )


def test_evidence_of_a_tuned_recipe(cli, project):
    project.declare_devices("NVIDIA H100")
    project.write_recipe(
        "chat", scenario={"target_concurrency": 1}, benchmark={"slo": {"e2e_ms": 60000}}
    )
    arguments = ("tune", "--recipe", "chat", "--max", 1, "--write", "tuned.yaml")
    # A measurement that the scheduler delays is invalid, and then no load meets the SLO.
    assert any(cli(*arguments).code == 0 for _ in range(MAX_ATTEMPTS))
    run_directory = project.directory / "reports/latest"
    recipe = yaml.safe_load((project.directory / "tuned.yaml").read_text())
    assert_matches_golden(
        "tune",
        {
            "files": sorted(path.name for path in run_directory.glob("tuned/*")),
            "cases": sorted(path.name for path in run_directory.glob("cases/*")),
            "evidence": describe_types(recipe["evidence"]),
        },
    )
