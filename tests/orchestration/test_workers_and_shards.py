"""pytest-xdist workers on one node, and shards on several."""

import itertools

import pytest
from nightly import NightlyProject, make_case

from harness.results.store import Run


def test_workers_never_share_a_device_or_split_a_launch_group(project):
    project.declare_devices("4 x NVIDIA H100 80GB HBM3, 80 GiB")
    entries = []
    for number, gpu_count in enumerate([1, 2, 1, 4, 1]):
        # The embedded engine's adapter takes one GPU, and vLLM's any number.
        project.write_recipe(
            f"r{number}", scenario={"num_gpus": gpu_count}, env={"N": str(number)}, engine="vllm"
        )
        entries.append({"recipe": f"r{number}", "matrix": {"seed": [0, 1]}})
    project.write_file("list.yml", entries)

    process = project.run_pytest("-n", "3")
    assert process.returncode == 0, process.out
    assert list(project.read_statuses().values()) == ["ok"] * 10
    assert len(list((project.directory / "reports").glob("2*"))) == 1
    results = Run(project.directory / "reports/latest").read_results()
    exclusive_ids = [result.case for result in results if not result.shared_node]
    assert exclusive_ids == ["r3[seed:0]", "r3[seed:1]"]
    end_times = {end["pid"]: end["time"] for end in project.read_events("end")}
    starts = project.read_events("start")
    assert sorted(len(start["devices"]) for start in starts) == [1, 1, 1, 2, 4]
    for first, second in itertools.combinations(starts, 2):
        if set(first["devices"]) & set(second["devices"]):
            assert (
                end_times[first["pid"]] < second["time"] or end_times[second["pid"]] < first["time"]
            )


def test_benchmark_options_are_rejected_with_workers(project):
    project.write_cases(1)
    process = project.run_pytest("-n", "2", "--benchmark-compare")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "compares nothing under -n" in process.out


def test_shards_keep_launch_groups_together_and_merge_into_one_run(project):
    names = project.write_cases(2)
    project.write_file(
        "list.yml", [{"recipe": n, "overrides": {"seed": s}} for s in (0, 1) for n in names]
    )
    for number in (1, 2, 3):
        process = project.run_pytest_in_process(
            f"--perf-shard={number}/3", f"--perf-out=shard{number}"
        )
        assert process.returncode == 0
    assert list(project.read_summary_rows("shard1")) == ["case0[seed:0]", "case0[seed:1]"]
    assert len(project.read_events("start")) == 2

    assert project.run_recipebench_in_process("merge", "shard1", "shard2", "shard3").returncode == 0
    assert list(project.read_statuses().values()) == ["ok"] * 4

    assert project.run_recipebench_in_process("merge", "shard1", "--out", "partial").returncode == 1
    assert project.read_statuses("partial")["case1[seed:0]"] == "error"


def test_a_shard_without_history_fails_in_the_merged_run(cli, tmp_path):
    (nightly := NightlyProject(tmp_path)).run_case()
    nightly.output_directory = tmp_path / "shard"
    assert nightly.run_case(0.5).verdict == "not_compared"
    process = cli("merge", "shard")
    assert (process.code, "--perf-history" in process.out) == (1, True)


def test_a_stale_shard_is_rejected(cli, tmp_path):
    nightly = NightlyProject(tmp_path)
    for name in ("stale", "fresh"):
        nightly.output_directory = tmp_path / name
        nightly.run_case(case=make_case(name))
    process = cli("merge", "stale", "fresh")
    assert (process.code, "The newest run in stale is from 2026-03-01" in process.err) == (2, True)
