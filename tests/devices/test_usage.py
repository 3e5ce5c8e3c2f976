import pynvml
import pytest
from fake_devices import GIB, RESERVED_BYTES, FakeGpu, make_gaudi_card

from harness.devices import usage
from harness.devices.inventory import detect_machine
from harness.errors import DeviceError


def test_used_memory_excludes_reserved_memory_if_the_driver_supports_it(drivers):
    drivers.gpus = [FakeGpu("GPU-aa", used=GIB)]
    [device] = detect_machine([]).devices
    assert usage.query_used_bytes(device) == GIB
    drivers.has_memory_v2 = False
    assert usage.query_used_bytes(device) == GIB + RESERVED_BYTES


def test_an_unreadable_device_has_no_usage_and_counts_as_idle(drivers):
    drivers.init_error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    for declaration in ("H100", "Gaudi2"):
        devices = detect_machine([declaration]).devices
        assert usage.query_used_bytes(devices[0]) is None
        usage.wait_until_idle(devices, 0)


def test_a_busy_device_is_waited_for(drivers, monkeypatch):
    monkeypatch.setattr(usage, "POLL_INTERVAL_S", 0.001)
    readings = [90, 60, 0, 99]
    drivers.gpus = [FakeGpu("GPU-aa", utilization=lambda: readings.pop(0))]
    usage.wait_until_idle(detect_machine([]).devices, 60)
    assert readings == [99]
    assert drivers.session_count == 0


def test_the_idle_timeout_error_reports_memory_and_process_ids(drivers):
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-bb", used=30 * GIB, pids=(4242,))]
    idle, busy = detect_machine([]).devices
    usage.wait_until_idle([idle], 0)
    with pytest.raises(DeviceError, match=r"GPU-bb has 30\.0 GiB in use .*4242"):
        usage.wait_until_idle([idle, busy], 0)


def test_process_ids_do_not_affect_whether_a_device_is_idle(drivers):
    drivers.gpus = [
        FakeGpu("GPU-aa", used=GIB // 2, pids=(1, 999999)),
        FakeGpu("GPU-bb", used=30 * GIB),
    ]
    with_ids, without_ids = detect_machine([]).devices
    usage.wait_until_idle([with_ids], 0)
    with pytest.raises(DeviceError):
        usage.wait_until_idle([without_ids], 0)


def test_a_driver_too_old_to_list_processes_is_still_read(drivers):
    def raise_library_mismatch():
        raise pynvml.NVMLLibraryMismatchError

    drivers.gpus = [FakeGpu("GPU-aa", used=30 * GIB, pids=raise_library_mismatch)]
    with pytest.raises(DeviceError, match="GiB in use"):
        usage.wait_until_idle(detect_machine([]).devices, 0)


def test_a_gaudi_card_is_busy_if_its_memory_is_in_use(drivers):
    drivers.install_hl_smi(make_gaudi_card(0, 1, used_mib=98304), make_gaudi_card(1, 0))
    idle, busy = detect_machine([]).devices
    usage.wait_until_idle([idle], 0)
    with pytest.raises(DeviceError, match=r"96\.0 GiB .* HABANA_VISIBLE_MODULES"):
        usage.wait_until_idle([busy], 0)
