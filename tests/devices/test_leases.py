import logging
import os
import random
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from projects import wait_until
from scripted_engine import read_events
from scripted_launch import list_running_pids, make_machine

from harness.devices.leases import MAX_BYPASSES_PER_DEVICE, LeaseManager
from harness.errors import DeviceError


@pytest.fixture(autouse=True)
def lock_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPEBENCH_LOCK_DIR", str(tmp_path / "locks"))
    return tmp_path / "locks"


@pytest.fixture
def executor():
    with ThreadPoolExecutor(8) as executor:
        yield executor


@pytest.fixture
def start_waiter(executor, caplog):
    """Return a function that requests a lease in a thread, and returns once it is queued."""
    caplog.set_level(logging.INFO, logger="harness.devices.leases")

    def submit_request(devices, count):
        record_count, deadline = len(caplog.records), time.monotonic() + 60

        def check_deadline():
            assert time.monotonic() < deadline

        waiter = executor.submit(LeaseManager(devices).acquire_lease, count, check_deadline)
        wait_until(lambda: len(caplog.records) > record_count)
        return waiter

    return submit_request


def get_device_ids(lease):
    return [device.id for device in lease.devices]


def test_leases_are_disjoint_and_stay_within_the_visible_devices():
    devices = make_machine(4).devices
    assert get_device_ids(LeaseManager(devices[1:3]).acquire_lease(1)) == ["test1"]
    assert LeaseManager(devices[1:3]).try_acquire_lease(2) is None
    assert get_device_ids(LeaseManager(devices).acquire_lease(3)) == ["test0", "test2", "test3"]


def test_the_device_with_the_most_used_memory_is_selected_last(monkeypatch):
    used_bytes = {"test0": 30 * 2**30, "test1": 2**20, "test2": 0}
    monkeypatch.setattr(
        "harness.devices.leases.query_used_bytes", lambda device: used_bytes[device.id]
    )
    assert get_device_ids(LeaseManager(make_machine(3).devices).acquire_lease(2)) == [
        "test1",
        "test2",
    ]


def test_cpu_cases_are_serialized_and_log_the_wait_once(start_waiter, caplog):
    first = LeaseManager(()).acquire_lease(1)
    waiter = start_waiter((), 1)
    time.sleep(0.2)
    assert not waiter.done()
    first.release()
    assert waiter.result().devices == ()
    message = f"Waiting for the CPU, behind another run or worker (process {os.getpid()})."
    assert caplog.record_tuples == [("harness.devices.leases", logging.INFO, message)]


def test_a_freed_device_goes_to_the_oldest_waiter(start_waiter):
    held_lease = LeaseManager(()).acquire_lease(1)
    waiters = [start_waiter((), 1) for _ in range(3)]
    for waiter in waiters:
        held_lease.release()
        assert LeaseManager(()).try_acquire_lease(1) is None
        held_lease = waiter.result()


def test_small_requests_bypass_but_do_not_starve_a_large_one(start_waiter):
    manager = LeaseManager(devices := make_machine(8).devices)
    lease = manager.acquire_lease(1)
    large_waiter = start_waiter(devices, 8)
    bypass_count = 0
    while next_lease := manager.try_acquire_lease(1):  # Leases always overlap.
        lease.release()
        lease, bypass_count = next_lease, bypass_count + 1
        assert bypass_count <= MAX_BYPASSES_PER_DEVICE * 8
    lease.release()
    assert bypass_count == MAX_BYPASSES_PER_DEVICE * 8
    assert len(large_waiter.result().devices) == 8


def test_an_interrupted_waiter_blocks_no_other_request():
    def raise_interrupt():
        raise KeyboardInterrupt

    manager = LeaseManager(())
    held_lease = manager.acquire_lease(1)
    with pytest.raises(KeyboardInterrupt):
        manager.acquire_lease(1, raise_interrupt)
    held_lease.release()
    assert manager.try_acquire_lease(1)


def test_a_suspended_waiter_blocks_no_other_request(lock_directory):
    manager = LeaseManager(())
    held_lease, later_leases = manager.acquire_lease(1), []

    def simulate_suspension():
        if not later_leases:
            os.utime(next(lock_directory.glob("*.ticket")), (0, 0))
            held_lease.release()
            later_leases.append(manager.try_acquire_lease(1))
            later_leases[0].release()

    assert manager.acquire_lease(1, simulate_suspension)


def test_mixed_sizes_never_share_a_device(executor):
    sizes = [1] * 16 + [2] * 8 + [4] * 4 + [8] * 2
    random.Random(0).shuffle(sizes)

    def run_case(size):
        lease = LeaseManager(make_machine(8).devices).acquire_lease(size)
        start = time.monotonic()
        time.sleep(0.03)
        end = time.monotonic()
        lease.release()
        return start, end, set(get_device_ids(lease))

    spans = list(executor.map(run_case, sizes))
    assert [len(devices) for *_, devices in spans] == sizes
    for one, other in combinations(spans, 2):
        assert one[1] <= other[0] or other[1] <= one[0] or not one[2] & other[2]


def test_a_killed_run_releases_its_lease_only_after_its_server_exits(tmp_path):
    event_log_path = tmp_path / "notes.jsonl"
    script = (
        "import sys, pathlib; from scripted_launch import *; from harness.engines.pool import *;"
        "from harness.spec.settings import Settings; path = pathlib.Path(sys.argv[1]);"
        "pool_log_path = path.with_name('engines.jsonl');"
        "pool = ServerPool(make_machine(1), Settings(), event_log_path=pool_log_path);"
        "launch = make_scripted_launch(path, stubborn='child');"
        "pool.acquire_server(launch, make_scripted_plan()); input()"
    )
    command = [sys.executable, "-c", script, event_log_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parents[1]) as process:
        wait_until(lambda: read_events(event_log_path, "ready"))
        process.kill()
    LeaseManager(make_machine(1).devices).acquire_lease(1)
    assert list_running_pids(event_log_path) == []
    assert not Path(read_events(event_log_path, "start")[0]["cwd"]).exists()


def test_the_lock_directory_is_world_writable_regardless_of_umask(lock_directory):
    previous_umask = os.umask(0o077)
    try:
        LeaseManager(()).acquire_lease(1)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(lock_directory.stat().st_mode) == 0o1777
    assert {stat.S_IMODE(path.stat().st_mode) for path in lock_directory.iterdir()} == {0o666}


def test_an_unusable_lock_directory_is_reported_with_a_remedy(lock_directory):
    lock_directory.write_text("")
    with pytest.raises(DeviceError, match=r"Not a directory\. Set RECIPEBENCH_LOCK_DIR"):
        LeaseManager(()).acquire_lease(1)


def test_mixed_device_models_are_rejected():
    first, second = make_machine(2).devices
    with pytest.raises(DeviceError, match=r"differ: A100, Test GPU\. .* CUDA_VISIBLE_DEVICES"):
        LeaseManager([first, replace(second, name="A100")]).acquire_lease(1)
