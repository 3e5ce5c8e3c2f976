"""Wrappers for the Slurm commands: sbatch, squeue, scancel and scontrol."""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.devices.inventory import infer_device_kind
from harness.devices.machine import DeviceKind
from harness.errors import RecipeBenchError

_GPU_GRES_PATTERN = re.compile(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)")
_TIME_LIMIT_PATTERN = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+")
_TERMINAL_STATES = {"CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "REVOKED"}
RETRYABLE_STATES = {"BOOT_FAIL", "NODE_FAIL", "PREEMPTED", "TIMEOUT"}
"""A job that ends in one of these states is resubmitted."""
_QUEUED_STATES = {"PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
# Pending reasons that persist until the job or the cluster is reconfigured. Per-user, per-account
# and group limits are excluded: they clear when other jobs end.
_PERMANENT_REASON = re.compile(
    r"Partition(Config|Down|Inactive|\w+Limit)|BadConstraints|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|Job's (account|QOS) not .*"
    r"|DependencyNeverSatisfied|Reservation(Deleted|Invalid)"
)
# Slurm reports these for failed nodes, and also for nodes that are reserved for other jobs.
_NODE_UNAVAILABLE_REASONS = ("ReqNodeNotAvail", "Nodes required for job are DOWN")
# These filter or reformat a command's output, make it prompt or block, or submit a job that
# `list_jobs` cannot track. Other SBATCH_ variables are the user's defaults, such as the account.
_IGNORED_VARIABLE = re.compile(r"S(QUEUE|CONTROL|CANCEL)_\w+|SBATCH_(WAIT|ARRAY_INX|CLUSTERS)")


class SlurmError(RecipeBenchError):
    """A Slurm command is missing or failed."""


class Partition(NamedTuple):
    """A partition, with the resources that are allocatable on every one of its nodes."""

    name: str
    gpu_type: str | None
    gpu_count: int
    has_other_gpu_types: bool
    """Whether a node also has GPUs, such as MIG instances, that `gpu_count` excludes."""
    cpu_count: int
    memory_mib: int
    time_limit_minutes: int | None
    max_job_memory_mib: int | None
    max_memory_per_cpu_mib: int | None

    @property
    def accelerator(self) -> DeviceKind | None:
        return infer_device_kind(self.gpu_type or "") if self.gpu_count else None


class JobStatus(NamedTuple):
    state: str
    priority: int
    """0 for a held job, whose reason can be free text."""
    reason: str


def find_partition(name: str | None) -> Partition:
    """Return the partition named `name`, or the default partition if `name` is None."""
    partitions = {record["PartitionName"]: record for record in _read_records("partition")}
    name = name or next((key for key in partitions if partitions[key]["Default"] == "YES"), "")
    if not (nodes := _read_nodes(name)):
        problem = f"--partition={name} has no nodes" if name else "Slurm has no default partition"
        raise SlurmError(f"{problem}. Set --partition to one of: {', '.join(sorted(partitions))}.")
    node_gpus = {tuple(_GPU_GRES_PATTERN.findall(node.get("Gres", ""))) for node in nodes}
    if len(node_gpus) > 1:
        raise SlurmError(
            f"The nodes of {name} have different GPUs, so its results could not be "
            "compared between runs. Choose another --partition."
        )
    partition, gpus = partitions[name], node_gpus.pop()
    gpu_type = gpus[0][0] if gpus else None
    cpu_count = min(map(_count_allocatable_cpus, nodes))
    max_job_memory_mib, max_memory_per_cpu_mib = _read_memory_limits(partition)
    return Partition(
        name=name,
        gpu_type=gpu_type or None,
        gpu_count=sum(int(count) for gres_type, count in gpus if gres_type == gpu_type),
        has_other_gpu_types=any(gres_type != gpu_type for gres_type, _ in gpus),
        cpu_count=min(cpu_count, _get_integer(partition, "MaxCPUsPerNode") or cpu_count),
        memory_mib=min(int(n["RealMemory"]) - _get_integer(n, "MemSpecLimit") for n in nodes),
        time_limit_minutes=_parse_minutes(partition["MaxTime"]),
        max_job_memory_mib=max_job_memory_mib or None,
        max_memory_per_cpu_mib=max_memory_per_cpu_mib or None,
    )


def _count_allocatable_cpus(node: Mapping[str, str]) -> int:
    """Exclude specialized cores. Slurm before 22.05 does not report CPUEfctv."""
    specialized_cpus = _get_integer(node, "CoreSpecCount") * _get_integer(node, "ThreadsPerCore")
    return _get_integer(node, "CPUEfctv") or int(node["CPUTot"]) - specialized_cpus


def _read_memory_limits(partition: Mapping[str, str]) -> tuple[int, int]:
    """Return MaxMemPerNode and MaxMemPerCPU, 0 if unset. The partition's override the cluster's."""
    keys = "MaxMemPerNode", "MaxMemPerCPU"
    limits = partition
    if not any(_get_integer(partition, key) for key in keys):
        config = _run_command("scontrol", "show", "config")
        limits = dict(re.findall(r"(?m)^(\w+) *= (\S+)", config))
    return _get_integer(limits, keys[0]), _get_integer(limits, keys[1])


def _parse_minutes(limit: str) -> int | None:
    match = _TIME_LIMIT_PATTERN.fullmatch(limit)
    days, hours, minutes = (int(part or 0) for part in match.groups()) if match else (0, 0, 0)
    return (days * 24 + hours) * 60 + minutes or None


def build_resource_options(partition: Partition, requested_gpus: int, minutes: int) -> list[str]:
    """Request the same fraction of a node's CPUs and memory as of its GPUs, within the limits."""
    time_limit = min(minutes, partition.time_limit_minutes or minutes)
    options = [f"--partition={partition.name}", "--nodes=1", f"--time={time_limit}"]
    if not partition.gpu_count:
        memory_mib = _limit_memory(partition, partition.memory_mib, partition.cpu_count)
        # 0 requests all memory, which Slurm does not reduce to a limit.
        memory = f"{memory_mib}M" if memory_mib < partition.memory_mib else "0"
        return [*options, "--exclusive", f"--mem={memory}"]
    # A case that needs more than a node has is skipped by its job, with the reason.
    requested_gpus = requested_gpus if requested_gpus <= partition.gpu_count else 1
    gres = f"gpu:{partition.gpu_type}" if partition.has_other_gpu_types else "gpu"
    cpu_count = max(1, partition.cpu_count * requested_gpus // partition.gpu_count)
    memory_mib = max(1, partition.memory_mib * requested_gpus * 9 // (10 * partition.gpu_count))
    return [
        *options,
        f"--gres={gres}:{requested_gpus}",
        f"--cpus-per-task={cpu_count}",
        f"--mem={_limit_memory(partition, memory_mib, cpu_count)}M",
    ]


def _limit_memory(partition: Partition, memory_mib: int, cpu_count: int) -> int:
    cpu_limit_mib = (partition.max_memory_per_cpu_mib or 0) * cpu_count
    return min(memory_mib, partition.max_job_memory_mib or cpu_limit_mib or memory_mib)


def submit_job(name: str, command: Sequence[str], log_path: Path, options: Sequence[str]) -> str:
    """Submit a job and return its id."""
    log_options = f"--output={str(log_path).replace('%', '%%')}", "--open-mode=append"
    job_options = "--parsable", "--requeue", f"--job-name={name}", *log_options
    output = _run_command("sbatch", *options, *job_options, f"--wrap=exec {shlex.join(command)}")
    return output.strip().partition(";")[0]


def list_jobs(name: str) -> dict[str, JobStatus]:
    """Return the jobs named `name`, by id. Slurm purges a job some minutes after it ends."""
    # Without --all, squeue omits the jobs of hidden partitions.
    options = "-h", "--all", "--states=all", f"--name={name}", "-o", "%i|%T|%Q|%r"
    rows = re.findall(r"(?m)^(\S+?)\|(\w+)\|(\d+)\|(.*)", _run_command("squeue", *options))
    return {
        job_id: JobStatus(state, int(priority), reason) for job_id, state, priority, reason in rows
    }


def has_ended(status: JobStatus | None) -> bool:
    return status is None or status.state in _TERMINAL_STATES | RETRYABLE_STATES


def is_blocked(status: JobStatus | None, is_partition_down: Callable[[], bool]) -> bool:
    """Return whether the job is queued and cannot start without an operator's intervention."""
    if status is None or status.state not in _QUEUED_STATES:
        return False
    if status.priority == 0 or _PERMANENT_REASON.fullmatch(status.reason):
        return True
    return status.reason.startswith(_NODE_UNAVAILABLE_REASONS) and is_partition_down()


def are_all_nodes_down(partition_name: str) -> bool:
    """Return whether every node is down, drained or failing. A rebooting node does not count."""
    return all(
        re.search(r"\b(DOWN|DRAIN|FAIL)", node["State"]) and "REBOOT" not in node["State"]
        for node in _read_nodes(partition_name)
    )


def cancel_jobs(name: str, *job_ids: str) -> None:
    """Cancel the jobs named `name`: those in `job_ids`, or all if it is empty."""
    _run_command("scancel", f"--name={name}", *job_ids)


def _read_nodes(partition_name: str) -> list[dict[str, str]]:
    nodes = _read_records("node")
    return [node for node in nodes if partition_name in node.get("Partitions", "-").split(",")]


def _read_records(entity: str) -> list[dict[str, str]]:
    """Parse `scontrol show`. A key's first value is used: later ones are inside free text."""
    lines = _run_command("scontrol", "--all", "--oneliner", "show", entity).splitlines()
    return [
        dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line)))
        for line in lines
        if line.startswith(f"{entity.title()}Name=")
    ]


def _get_integer(record: Mapping[str, str], key: str) -> int:
    """Return 0 if `key` is absent or UNLIMITED."""
    return int(value) if (value := record.get(key, "")).isdecimal() else 0


def _run_command(*command: str) -> str:
    env = {key: value for key, value in os.environ.items() if not _IGNORED_VARIABLE.fullmatch(key)}
    try:
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is missing. Run this on a Slurm login node.") from None
    except subprocess.CalledProcessError as error:
        raise SlurmError(f"{command[0]} failed: {error.stderr.strip()}") from None
