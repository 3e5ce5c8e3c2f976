"""A case that a lost GPU deselects, skips or moves to other hardware fails until it is accepted."""

from dataclasses import replace
from itertools import count

import pytest
from nightly import NightlyProject, make_case
from projects import Project

from harness.devices.inventory import collect_facts, detect_machine
from harness.devices.machine import Device, Machine
from harness.results.acceptance import write_acceptance
from harness.results.accepting import build_acceptance, find_unaccepted_failures
from harness.results.coverage import has_case_vanished
from harness.results.exclusion import Exclusion, write_exclusion
from harness.results.history import HistoryRecord
from harness.results.series import compute_skip_key
from harness.spec.case import DeselectedCase
from harness.spec.lists import ListOptions, read_list
from harness.spec.settings import Settings

BIG_CASE = make_case("big")
DESELECTED_CASE = DeselectedCase("big", "Deselected.", case=BIG_CASE)


def make_machine(gpu_count, name="H100", **changes):
    devices = (Device("cuda", "0", name),) * gpu_count
    return replace(Machine("node", "EPYC", 16, 2**37, devices), **changes)


class Cluster(NightlyProject):
    def __init__(self, root, has_random_hostnames=False):
        super().__init__(root)
        self._container_ids = count() if has_random_hostnames else None

    def assign_hostname(self, machine):
        if not self._container_ids:
            return machine
        number = next(self._container_ids)
        return replace(machine, hostname=f"pod-{number}", memory_bytes=2**37 - 4096 * number)

    def measure_case(self, machine, case=None):
        machine = self.assign_hostname(machine)
        return self.run_case(case=case, machine=machine, device=machine.describe_hardware())

    def skip_case(self, machine):
        machine = self.assign_hostname(machine)
        return self.run_case(machine=machine, status="skipped", metrics={})

    def has_vanished(self, machine):
        machine = self.assign_hostname(machine)
        return has_case_vanished(DESELECTED_CASE, machine, self.open_history())

    def accept_failure(self, **changes):
        [record] = find_unaccepted_failures(self.open_history())
        acceptance = build_acceptance(record, "Intended.").model_copy(update=changes)
        write_acceptance(self.root, acceptance)
        assert changes or find_unaccepted_failures(self.open_history()) == []


@pytest.fixture(params=[False, True], ids=["fixed-hostname", "random-hostnames"])
def cluster(request, tmp_path):
    return Cluster(tmp_path, request.param)


@pytest.mark.parametrize("run_degraded", [Cluster.measure_case, Cluster.skip_case])
def test_a_loss_fails_every_night_until_it_is_accepted(cluster, run_degraded):
    cluster.measure_case(make_machine(1))
    for _ in range(10):
        result = run_degraded(cluster, make_machine(0))
        assert result.failed
    assert "when it had 1 x H100" in result.reason
    assert "It now has no accelerator" in result.reason
    assert "recipebench history accept chat" in result.reason
    cluster.accept_failure()
    assert not run_degraded(cluster, make_machine(0)).failed
    assert not cluster.measure_case(make_machine(1)).failed


@pytest.mark.parametrize("run_degraded", [Cluster.measure_case, Cluster.skip_case])
def test_an_intermittent_loss_fails_each_time(cluster, run_degraded):
    for _ in range(3):
        assert not cluster.measure_case(make_machine(1)).failed
        assert run_degraded(cluster, make_machine(0)).failed


def test_an_excluded_run_is_not_a_lost_measurement(cluster):
    cluster.measure_case(make_machine(1))
    assert cluster.skip_case(make_machine(0)).failed
    write_exclusion(cluster.root, Exclusion(run="night-0", reason="A borrowed GPU."))
    assert not cluster.skip_case(make_machine(0)).failed


def test_only_a_case_that_needed_the_lost_gpu_fails(cluster):
    assert not cluster.has_vanished(make_machine(7))
    cluster.measure_case(make_machine(8))
    cluster.measure_case(make_machine(8), BIG_CASE)
    assert not cluster.has_vanished(make_machine(8))  # The list's condition has changed.
    for _ in range(2):
        assert cluster.has_vanished(make_machine(7))
        assert not cluster.measure_case(make_machine(7)).failed


def test_other_kinds_of_machine_join_without_a_failure(cluster):
    cluster.measure_case(make_machine(8))
    cluster.measure_case(make_machine(8), BIG_CASE)
    for machine in (
        make_machine(1, "A100", hostname="a100"),
        make_machine(1, hostname="small", cpu_count=4),
        make_machine(0, hostname="runner", cpu="Xeon"),
    ):
        assert not cluster.has_vanished(machine)
        assert not cluster.skip_case(machine).failed
        assert not cluster.measure_case(machine).failed


def test_a_smaller_kind_that_ran_first_is_a_separate_machine(cluster):
    for _ in range(3):
        assert not cluster.measure_case(make_machine(0, hostname="runner")).failed
        assert not cluster.measure_case(make_machine(8)).failed


def test_one_acceptance_admits_a_smaller_kind_with_the_same_cpu(cluster):
    runner = make_machine(0, hostname="runner")
    cluster.measure_case(make_machine(8))
    assert cluster.measure_case(runner).failed
    cluster.measure_case(make_machine(8))
    cluster.accept_failure()
    for _ in range(6):
        assert not cluster.measure_case(runner).failed
        assert not cluster.measure_case(make_machine(8)).failed


def test_a_host_fails_again_after_a_repair(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.measure_case(make_machine(1))
    cluster.measure_case(make_machine(0))
    cluster.accept_failure()
    cluster.measure_case(make_machine(0))
    cluster.measure_case(make_machine(1))
    assert cluster.measure_case(make_machine(0)).failed


def test_a_replaced_gpu_fails_until_the_original_is_back(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.measure_case(make_machine(1))
    assert all(cluster.measure_case(make_machine(1, "A100")).failed for _ in range(7))
    assert not cluster.measure_case(make_machine(1)).failed
    assert find_unaccepted_failures(cluster.open_history()) == []


def test_a_skip_without_a_loss_fails_in_a_new_container(cluster):
    cluster.measure_case(make_machine(1))
    assert all(cluster.skip_case(make_machine(1)).failed for _ in range(2))


def test_an_acceptance_by_host_name_still_applies(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.measure_case(make_machine(1))
    cluster.skip_case(make_machine(0))
    cluster.accept_failure(series=compute_skip_key("chat", "vllm", "node"))
    cluster.measure_case(make_machine(1, hostname="twin"))
    assert not cluster.skip_case(make_machine(0)).failed


def test_an_unmeasured_case_reads_no_result_file(cluster, monkeypatch):
    cluster.measure_case(make_machine(8))
    monkeypatch.delattr(HistoryRecord, "read_result")
    assert not cluster.has_vanished(make_machine(8))


def test_only_device_conditions_yield_deselected_cases(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/chat.yaml").write_text(
        "scenario: {model: a/b, target_isl: 8, target_osl: 8, target_concurrency: 1}"
    )
    (tmp_path / "list.yml").write_text("""
- condition: {ranges: {system_gpu_count: {gte: 8}}, terms: {stage: nightly}}
  tests:
  - {recipe: chat, name: big}
  - {recipe: chat SKIP (bug), name: waived}
  - {recipe: chat, name: both}
- condition: {ranges: {system_gpu_count: {gte: 8}}, terms: {stage: weekly}}
  tests: [{recipe: chat, name: weekly}]
- {recipe: chat, name: both}
- {recipe: full:H100/chat, name: prefixed}
- full:H100/deleted
""")
    facts = collect_facts(make_machine(0)) | {"stage": "nightly"}
    options = ListOptions(facts, has_vanished=lambda _: True)
    entries = read_list(tmp_path / "list.yml", Settings(tmp_path), options)
    assert {entry.id: isinstance(entry, DeselectedCase) for entry in entries} == {
        "big": True,
        "both": False,
        "prefixed": True,
    }


def test_a_deselected_block_fails_one_shard_until_it_is_accepted(tmp_path):
    project = Project(tmp_path / "project")
    project.write_recipe("chat", engine="vllm")
    tests = [{"recipe": "chat", "name": name} for name in ("big", "unmeasured")]
    block = {"condition": {"ranges": {"system_gpu_count": {"gte": 8}}}, "tests": tests}
    project.write_file("list.yml", [block, "other SKIP (bug)"])
    project.declare_devices("7 x H100")
    earlier_machine = replace(detect_machine(["1 x H100"]), devices=make_machine(8).devices)
    Cluster(project.directory).measure_case(replace(earlier_machine, hostname="pod-1"), BIG_CASE)

    process = project.run_pytest_in_process("--perf-shard", "1/2")
    assert process.returncode == 1
    assert "system_gpu_count is 7" in project.read_summary_rows()["big"]["reason"]
    assert "unmeasured" not in process.out
    project.run_pytest_in_process("--perf-shard", "2/2")
    assert project.read_statuses() == {"other": "skipped"}
    assert "big" not in project.run_pytest_in_process("-k", "other").out

    assert project.run_recipebench_in_process("history", "accept", "big").returncode == 0
    project.run_pytest_in_process()
    assert project.read_statuses() == {"other": "skipped"}
