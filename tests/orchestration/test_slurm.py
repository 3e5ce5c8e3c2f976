import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from projects import RECIPEBENCH_PATH, wait_for_exit, wait_until
from scripted_engine import is_alive
from slurm_cluster import run_slurm_cluster

from harness.orchestration import slurm

SUBMIT = ("submit", "--test-list", "list.yml")


@pytest.fixture(scope="module")
def cluster(find_program):
    with run_slurm_cluster(find_program) as config_path, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", config_path)
        yield


def get_running_job_id():
    return subprocess.getoutput("squeue -h -t running -o %i")


def wait_for_server_start(project, name):
    return wait_until(
        lambda: [s for s in project.read_events("start") if s["env"]["SCRIPTED_NAME"] == name]
    )[0]


def test_each_launch_group_is_one_job_and_a_lost_jobs_cases_are_errors(cluster, project):
    project.write_cases(2)
    project.write_recipe("case1", env={"SCRIPTED_NAME": "case1", "SCRIPTED_HANG_AFTER": "0"})
    matrix = {"recipe": "case0", "matrix": {"seed": [0, 1]}}
    project.write_file("list.yml", [matrix, "case1", "other SKIP (later)"])
    process = project.start_process(RECIPEBENCH_PATH, *SUBMIT)
    wait_for_server_start(project, "case1")
    job_id = get_running_job_id()
    subprocess.run(["scancel", "--batch", "--signal=KILL", job_id], check=True)

    assert wait_for_exit(process).returncode == 1
    assert "3 of 4 cases done" in process.out
    assert project.read_statuses() == {
        "case0[seed:0]": "ok",
        "case0[seed:1]": "ok",
        "case1": "error",
        "other": "skipped",
    }
    assert f"Slurm job {job_id} ended" in project.read_summary_rows()["case1"]["reason"]
    assert len(project.read_events("start")) == 2


def test_a_preempted_job_resumes_after_its_completed_cases(cluster, project):
    project.write_cases(1)
    project.write_file("list.yml", [{"recipe": "case0", "matrix": {"num_requests": [4, 60]}}])
    process = project.start_process(RECIPEBENCH_PATH, *SUBMIT)
    (result_path,) = wait_until(
        lambda: list(project.directory.glob("reports/2*/cases/*/result.json"))
    )
    stored_content, job_id = result_path.read_bytes(), get_running_job_id()
    subprocess.run(["scontrol", "requeue", job_id], check=True)
    wait_until(lambda: subprocess.getoutput(f"squeue -h -j {job_id} -o %T") == "PENDING")
    time.sleep(1)  # slurmd refuses to launch a job in the second in which it killed it.
    subprocess.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now"], check=True)

    assert wait_for_exit(process).returncode == 0, process.out
    assert list(project.read_statuses().values()) == ["ok", "ok"]
    assert result_path.read_bytes() == stored_content


def test_ctrl_c_cancels_the_jobs_and_writes_the_report(cluster, project):
    project.write_cases(2, env={"SCRIPTED_HANG_AFTER": "0"})
    process = project.start_process(RECIPEBENCH_PATH, *SUBMIT)
    start_event = wait_for_server_start(project, "case0")
    process.send_signal(signal.SIGINT)
    assert wait_for_exit(process).returncode == 130
    assert subprocess.getoutput("squeue -h") == ""
    wait_until(lambda: not is_alive(start_event["pid"]))
    assert project.read_statuses()["case1"] == "skipped"


def test_a_job_that_slurm_rejects_is_an_error_with_slurms_reason(cluster, project):
    project.write_cases(1)
    assert project.run_recipebench_in_process(*SUBMIT, "--sbatch=--constraint=none").returncode == 1
    assert "Invalid feature" in project.read_summary_rows()["case0"]["reason"]


def test_a_job_over_the_partition_time_limit_is_cancelled_with_the_reason(cluster, project):
    project.write_cases(1)
    assert project.run_recipebench_in_process(*SUBMIT, "--sbatch=--time=500").returncode == 1
    assert project.read_statuses() == {"case0": "error"}
    assert (
        "cannot start in partition main (PartitionTimeLimit)"
        in project.read_summary_rows()["case0"]["reason"]
    )
    assert subprocess.getoutput("squeue -h") == ""


def test_a_prolog_failure_ends_the_held_job_and_the_job_behind_it(cluster, project):
    project.write_cases(2)
    failure_marker = Path(os.environ["SLURM_CONF"]).with_name("fail-prolog")
    failure_marker.touch()
    try:
        assert project.run_recipebench_in_process(*SUBMIT).returncode == 1
    finally:
        failure_marker.unlink()
        subprocess.run(["scontrol", "update", "NodeName=ALL", "State=RESUME"], check=True)
    assert project.read_statuses() == {"case0": "error", "case1": "error"}
    assert "(launch failed requeued held)" in project.read_summary_rows()["case0"]["reason"]
    assert "cannot start" in project.read_summary_rows()["case1"]["reason"]
    assert subprocess.getoutput("squeue -h") == ""


def test_a_job_waits_for_busy_resources_until_the_queue_timeout(cluster, project, tmp_path):
    project.write_cases(1)
    slurm.submit_job("other", ["sleep", "600"], tmp_path / "other.log", [])
    try:
        wait_until(get_running_job_id)
        process = project.run_recipebench_in_process(*SUBMIT, "--queue-timeout", "0.04")
        assert subprocess.getoutput("squeue -h -o %j") == "other"
    finally:
        slurm.cancel_jobs("other")
        wait_until(lambda: subprocess.getoutput("squeue -h") == "")
    assert process.returncode == 1
    assert "0 running, 1 waiting (1 Resources)" in process.out
    assert (
        "--queue-timeout=0.04 minutes (Resources)" in project.read_summary_rows()["case0"]["reason"]
    )


@pytest.mark.parametrize("value", ["0", "-1", "nan"])
def test_the_queue_timeout_must_be_positive(cli, value):
    assert f"--queue-timeout: {value} must be above 0" in cli(*SUBMIT, "--queue-timeout", value).err


def test_slurm_environment_variables_do_not_hide_jobs(cluster, monkeypatch, tmp_path):
    for command in ("SQUEUE", "SINFO", "SCANCEL"):
        for suffix in ("PARTITION", "ACCOUNT", "STATE"):
            monkeypatch.setenv(f"{command}_{suffix}", "running")
    monkeypatch.setenv("SBATCH_ARRAY_INX", "0-1")
    monkeypatch.setenv("SBATCH_WAIT", "1")
    monkeypatch.setenv("SBATCH_ACCOUNT", "perf")
    assert slurm.find_partition(None).name == "main"
    job_id = slurm.submit_job("filtered", ["true"], tmp_path / "log", ["--hold"])
    assert slurm.list_jobs("filtered") == {job_id: ("PENDING", 0, "JobHeldUser")}
    assert "Account=perf" in subprocess.getoutput(f"scontrol show job {job_id}")
    slurm.cancel_jobs("filtered")
    assert slurm.list_jobs("filtered")[job_id].state == "CANCELLED"


@pytest.mark.parametrize(
    ("state", "priority", "reason", "expected"),
    [
        ("PENDING", 0, "JobHeldAdmin", True),
        ("SPECIAL_EXIT", 0, "job requeued in held state", True),
        ("PENDING", 9, "PartitionConfig", True),
        ("PENDING", 9, "PartitionDown", True),
        ("PENDING", 9, "QOSMaxWallDurationPerJobLimit", True),
        ("PENDING", 9, "AssocMaxGRESPerJob", True),
        ("PENDING", 9, "QOSMinGRES", True),
        ("PENDING", 9, "DependencyNeverSatisfied", True),
        ("PENDING", 9, "Job's QOS not permitted to use this partition (a allows b not c)", True),
        ("PENDING", 9, "Priority", False),
        ("PENDING", 9, "BeginTime", False),
        ("PENDING", 9, "Dependency", False),
        ("PENDING", 9, "QOSMaxJobsPerUserLimit", False),
        ("PENDING", 9, "QOSMaxGRESPerUser", False),
        ("PENDING", 9, "AssocMaxJobsLimit", False),
        ("PENDING", 9, "AssocGrpGRES", False),
        ("PENDING", 9, "ReqNodeNotAvail, Reserved for maintenance", False),
        ("SUSPENDED", 0, "None", False),
    ],
)
def test_only_holds_and_permanent_reasons_block_a_job(state, priority, reason, expected):
    assert slurm.is_blocked(slurm.JobStatus(state, priority, reason), lambda: False) is expected
