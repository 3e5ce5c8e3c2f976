"""An interrupted `submit`, with mocked Slurm commands."""

import pytest

from harness.orchestration import slurm, slurm_submitter

OUTPUTS = {
    "partition": "PartitionName=main Default=YES MaxTime=UNLIMITED",
    "node": "NodeName=n CPUTot=1 RealMemory=1000 Partitions=main",
    "config": "",
    "sbatch": "7",
    "scancel": "",
    "squeue": "7|COMPLETING|1|None",
}


@pytest.mark.parametrize(
    ("failing_program", "expected_cause"),
    [("scancel", "scancel failed"), ("squeue", "squeue failed"), (None, "Timed out after 0.05 s")],
)
def test_reports_are_written_if_the_jobs_cannot_be_cancelled(
    project, monkeypatch, failing_program, expected_cause
):
    programs = []

    def run_command(program, *arguments):
        programs.append(program)
        assert len(programs) < 100, "The wait for the cancelled job has no timeout."
        if program == "squeue" and programs.count("squeue") == 1:
            raise KeyboardInterrupt
        if program == failing_program:
            raise slurm.SlurmError(f"{program} failed: Unable to contact slurm controller")
        return OUTPUTS[arguments[-1] if program == "scontrol" else program]

    monkeypatch.setattr(slurm, "_run_command", run_command)
    monkeypatch.setattr(slurm_submitter, "_MIN_POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(slurm_submitter, "_CANCEL_TIMEOUT_S", 0.05)
    project.write_cases(1)
    process = project.run_recipebench_in_process("submit", "--test-list", "list.yml")
    assert process.returncode == 130, process.out
    assert project.read_statuses() == {"case0": "skipped"}
    assert expected_cause in process.out
    assert "scancel --name=recipebench-" in process.out
