import pytest
from projects import wait_until
from slurm_cluster import GPU_TOPOLOGY, run_slurm_cluster

from harness.devices.machine import Machine
from harness.orchestration import slurm
from harness.orchestration.slurm_submitter import build_cluster_facts

LOGIN_NODE = Machine("login", "cpu", 4, 2**30)


@pytest.fixture(scope="module")
def cluster(find_program):
    with (
        run_slurm_cluster(find_program, GPU_TOPOLOGY) as path,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SLURM_CONF", path)
        yield


def run_job(log_path, options):
    """Return the job's environment variables."""
    job_id = slurm.submit_job("test", ["env"], log_path, options)
    wait_until(lambda: slurm.has_ended(slurm.list_jobs("test")[job_id]), timeout_s=30)
    return dict(line.partition("=")[::2] for line in log_path.read_text().splitlines())


def patch_scontrol(monkeypatch, *nodes):
    outputs = {
        "partition": "PartitionName=gpu Default=YES MaxTime=1-00:00:00 MaxMemPerNode=UNLIMITED",
        "node": "\n".join(f"NodeName=n {node} Partitions=all,gpu" for node in nodes),
        "config": "",
    }
    monkeypatch.setattr(slurm, "_run_command", lambda *command: outputs[command[-1]])


@pytest.mark.parametrize(
    ("name", "expected_cpus", "expected_memory_mib"),
    [("main", 6, 720), ("node-limit", 6, 300), ("cpu-limit", 6, 300), ("two-cpus", 2, 400)],
)
def test_a_job_with_all_gpus_requests_only_allocatable_resources(
    cluster, tmp_path, monkeypatch, name, expected_cpus, expected_memory_mib
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The login node's value must not reach the job.
    options = slurm.build_resource_options(slurm.find_partition(name), requested_gpus=2, minutes=5)
    env = run_job(tmp_path / "log", options)
    assert int(env["SLURM_CPUS_PER_TASK"]) == expected_cpus
    assert int(env["SLURM_MEM_PER_NODE"]) == expected_memory_mib
    assert env["CUDA_VISIBLE_DEVICES"] == env["SLURM_JOB_GPUS"] == "0,1"


@pytest.mark.parametrize("name", ["cpu-limit", "node-limit"])
def test_an_exclusive_job_stays_within_the_memory_limit(cluster, tmp_path, name):
    partition = slurm.find_partition(name)._replace(gpu_count=0)
    env = run_job(
        tmp_path / "log", slurm.build_resource_options(partition, requested_gpus=1, minutes=5)
    )
    assert env["SLURM_MEM_PER_NODE"] == "300"


def test_an_unknown_partition_is_an_error_that_lists_the_partitions(cluster):
    with pytest.raises(slurm.SlurmError, match=r"--partition=typo .* cpu-limit, main, node-limit"):
        slurm.find_partition("typo")


def test_a_job_requests_its_fraction_of_the_smallest_node(monkeypatch):
    patch_scontrol(
        monkeypatch,
        "CPUTot=136 CoreSpecCount=4 ThreadsPerCore=2 Gres=gpu:h100:8(S:0-1) RealMemory=2000000",
        "CPUEfctv=192 CPUTot=192 Gres=gpu:h100:8(S:0) RealMemory=1000000 Reason=was RealMemory=1",
    )
    partition = slurm.find_partition("gpu")
    assert slurm.build_resource_options(partition, requested_gpus=2, minutes=5000)[2:] == [
        "--time=1440",
        "--gres=gpu:2",
        "--cpus-per-task=32",
        "--mem=225000M",
    ]
    facts = build_cluster_facts(partition, LOGIN_NODE)
    assert (facts["accelerator"], facts["gpu"], facts["system_gpu_count"]) == ("cuda", "h100", 8)
    assert "supports_fp8" not in facts


def test_a_node_with_two_gpu_types_is_requested_by_type(monkeypatch):
    patch_scontrol(monkeypatch, "CPUTot=8 Gres=gpu:a100:2(S:0),gpu:1g.5gb:7(S:1) RealMemory=100")
    assert "--gres=gpu:a100:1" in slurm.build_resource_options(slurm.find_partition(None), 1, 5)


def test_a_gaudi_partition_has_the_hpu_accelerator(monkeypatch):
    patch_scontrol(monkeypatch, "CPUTot=8 Gres=gpu:gaudi3:8 RealMemory=100")
    assert build_cluster_facts(slurm.find_partition(None), LOGIN_NODE)["accelerator"] == "hpu"


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("IDLE+DRAIN", True),
        ("DOWN+NOT_RESPONDING", True),
        ("ALLOCATED", False),
        ("IDLE+CLOUD+POWERED_DOWN", False),
        ("DOWN+REBOOT_ISSUED", False),
    ],
)
def test_a_partition_is_down_only_if_no_node_can_recover(monkeypatch, state, expected):
    patch_scontrol(monkeypatch, "State=DOWN", f"State={state}")
    assert slurm.are_all_nodes_down("gpu") is expected
