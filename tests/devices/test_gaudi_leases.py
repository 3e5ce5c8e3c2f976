import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest
from fake_devices import make_gaudi_card
from projects import wait_until

from harness.devices.inventory import detect_machine
from harness.devices.leases import MAX_BYPASSES_PER_DEVICE, LeaseManager
from harness.devices.machine import GIB, Device
from harness.errors import DeviceError
from harness.spec.gpus import normalize_gpu_name


@pytest.fixture(autouse=True)
def used_memory(tmp_path, monkeypatch):
    """Bytes in use for each module id."""
    used_bytes = {}
    monkeypatch.setenv("RECIPEBENCH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setattr(
        "harness.devices.leases.query_used_bytes", lambda card: used_bytes.get(card.id)
    )
    return used_bytes


def create_manager(modules="01234567"):
    return LeaseManager([Device("hpu", module, "HL-325L") for module in modules])


def get_modules(lease):
    return "".join(device.id for device in lease.devices)


def acquire_with_timeout(manager, count):
    deadline = time.monotonic() + 60

    def check_deadline():
        assert time.monotonic() < deadline

    return manager.acquire_lease(count, check_deadline)


def start_waiter(executor, caplog, count, modules):
    caplog.set_level(logging.INFO, logger="harness.devices.leases")
    waiter = executor.submit(acquire_with_timeout, create_manager(modules), count)
    wait_until(lambda: caplog.records)
    return waiter


@pytest.mark.parametrize(("count", "expected"), [(1, "1"), (2, "23"), (3, "123"), (4, "4567")])
def test_a_lease_stays_within_an_aligned_group(count, expected):
    assert get_modules(create_manager().acquire_lease(1)) == "0"
    assert get_modules(create_manager().acquire_lease(count)) == expected


def test_free_modules_of_different_groups_are_not_combined():
    for module in "03":
        create_manager(module).acquire_lease(1)
    assert create_manager("0123").try_acquire_lease(2) is None


def test_the_group_with_the_least_used_memory_is_selected(used_memory):
    used_memory.update({"0": 30 * GIB, "3": 5 * GIB})
    assert get_modules(create_manager().acquire_lease(2)) == "45"


def test_visible_modules_without_an_aligned_group_are_rejected():
    message = r"num_gpus=2 .*\(0-1, 2-3, \.\.\.\).* are 1,2\. Set HABANA_VISIBLE_MODULES"
    with pytest.raises(DeviceError, match=message):
        create_manager("12").acquire_lease(2)


def test_single_module_leases_do_not_starve_a_group(caplog):
    held_leases = {module: create_manager(module).acquire_lease(1) for module in "03"}
    with ThreadPoolExecutor(1) as executor:
        waiter = start_waiter(executor, caplog, 2, "0123")
        bypass_count = 0
        # Two modules are always free, but never the two of a group.
        while bypass_count <= MAX_BYPASSES_PER_DEVICE * 4 and (
            lease := create_manager("12").try_acquire_lease(1)
        ):
            lease.release()
            bypass_count += 1
        held_leases["3"].release()
        assert get_modules(waiter.result()) == "23"
    assert bypass_count == MAX_BYPASSES_PER_DEVICE * 4


def test_a_waiter_does_not_claim_a_module_outside_its_groups(caplog):
    group_lease, single_lease = (
        create_manager("01").acquire_lease(2),
        create_manager("5").acquire_lease(1),
    )
    with ThreadPoolExecutor(1) as executor:
        waiter = start_waiter(executor, caplog, 2, "015")
        is_awaited = [create_manager().has_waiters(lease) for lease in (group_lease, single_lease)]
        group_lease.release()
        assert get_modules(waiter.result()) == "01"
    assert is_awaited == [True, False]


def test_concurrent_leases_of_mixed_sizes_are_all_granted_aligned_and_disjoint():
    counts = [1] * 16 + [2] * 12 + [4] * 6 + [8] * 2
    random.Random(0).shuffle(counts)

    def run_case(count):
        lease = acquire_with_timeout(create_manager(), count)
        start = time.monotonic()
        time.sleep(0.02)
        end = time.monotonic()
        lease.release()
        return start, end, [int(device.id) for device in lease.devices]

    with ThreadPoolExecutor(8) as executor:
        spans = list(executor.map(run_case, counts))
    for count, (_, _, modules) in zip(counts, spans, strict=True):
        first = modules[0] // count * count
        assert modules == list(range(first, first + count))
    for one, other in combinations(spans, 2):
        assert one[1] <= other[0] or other[1] <= one[0] or not set(one[2]) & set(other[2])


def test_a_gaudi3_node_is_leased_by_module_id_and_not_by_index(drivers):
    # The values and the module order are those of published `hl-smi -Q` output.
    fields = {"name": "HL-325L", "memory.total": "131072 MiB", "driver_version": "1.24.1-b336d5e"}
    drivers.install_hl_smi(
        *(make_gaudi_card(*card, used_mib=672) | fields for card in enumerate("13260754"))
    )
    machine = detect_machine([])
    assert {(normalize_gpu_name(card.name), card.memory_bytes) for card in machine.devices} == {
        ("gaudi3", 128 * GIB)
    }
    assert machine.driver == "1.24.1-b336d5e"
    assert get_modules(LeaseManager(machine.devices).acquire_lease(4)) == "0123"
