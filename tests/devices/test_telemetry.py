import threading
from contextlib import contextmanager
from itertools import chain, count, cycle, repeat
from types import SimpleNamespace

import pandas as pd
import pynvml
import pytest
from fake_devices import GIB, FakeGpu, make_mig_instance

from harness.devices import telemetry as telemetry_module
from harness.devices.inventory import detect_machine
from harness.devices.telemetry import Telemetry
from harness.results.metrics import METRICS


@contextmanager
def observe_one_round(devices, **options):
    telemetry = Telemetry(devices, **options)
    with telemetry.observe_round():
        yield telemetry


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(time_s=0, monotonic=lambda: clock.time_s)
    monkeypatch.setattr(telemetry_module, "time", clock)
    return clock


@pytest.fixture
def measure_round(monkeypatch):
    """Return a function that observes a round, which runs `work`, until `gpu` has 5 readings."""
    monkeypatch.setattr(telemetry_module, "MIN_ENERGY_DURATION_S", 0)
    monkeypatch.setattr(telemetry_module, "AVERAGING_WINDOW_S", 0)

    def measure_round(gpu, devices, run_workload=lambda: None):
        has_readings, used, read_counter = threading.Event(), gpu.used, count()

        def read_used_bytes():
            if next(read_counter) >= 4:
                has_readings.set()
            return used() if callable(used) else used

        gpu.used = read_used_bytes
        with observe_one_round(devices, interval_s=0.001) as telemetry:
            run_workload()
            assert has_readings.wait(30)
        return telemetry

    return measure_round


def test_metrics_come_only_from_the_devices_in_use(drivers, measure_round):
    first = FakeGpu("GPU-aa", utilization=100, power_mw=600_000, temperature=70, energy_mj=5_000)
    second = FakeGpu("GPU-bb", used=9 * GIB, utilization=50, power_mw=400_000, energy_mj=7_000)
    drivers.gpus = [first, FakeGpu("GPU-zz", used=79 * GIB, temperature=99, reasons=0x40), second]
    devices = detect_machine([]).devices[::2]
    first.used = chain([GIB, 20 * GIB], repeat(2 * GIB)).__next__

    def run_workload():
        first.energy_mj += 300_000
        second.energy_mj += 200_000

    telemetry = measure_round(first, devices, run_workload)
    assert telemetry.compute_metrics(1000) == {
        "gpu_memory_peak_gib": 20,
        "gpu_utilization": 0.75,
        "gpu_sm_clock_mhz": 1980,
        "gpu_memory_clock_mhz": 2619,
        "gpu_temperature_max_c": 70,
        "gpu_throttled_share": 0,
        "gpu_power_w": 500 / telemetry._duration_s,
        "joules_per_token": 0.5,
    }
    assert telemetry.compute_metrics(1000).keys() <= METRICS.keys()
    assert "joules_per_token" not in telemetry.compute_metrics(0)
    assert (telemetry.notes, drivers.session_count) == ((), 0)


@pytest.mark.parametrize(("energy_mj", "expected_power_w"), [(0, 1300), (None, 1400)])
def test_power_and_utilization_exclude_the_time_before_the_measurement(
    drivers, clock, energy_mj, expected_power_w
):
    """For the first second, NVML's averages still show idle GPUs."""
    drivers.gpus = [FakeGpu(uuid, energy_mj=energy_mj) for uuid in ("GPU-aa", "GPU-bb")]
    with observe_one_round(detect_machine([]).devices, interval_s=3600) as telemetry:
        for time_s in (0.25, 0.5, 0.75, 1, 2):
            clock.time_s = time_s
            for gpu in drivers.gpus:
                gpu.power_mw, gpu.utilization = (700_000, 100) if time_s >= 1 else (100_000, 0)
                gpu.energy_mj = None if energy_mj is None else 650_000 * time_s
            telemetry._poll_devices()
    metrics = telemetry.compute_metrics(1)
    assert (metrics["gpu_power_w"], metrics["gpu_utilization"]) == (expected_power_w, 1)


def test_rounds_accumulate_and_exclude_the_time_between_them(drivers, clock, tmp_path):
    drivers.gpus = [gpu := FakeGpu("GPU-aa", energy_mj=0)]
    telemetry = Telemetry(detect_machine([]).devices, interval_s=3600)
    for duration_s, power_w, utilization, used_gib in [(2, 300, 100, 9), (6, 700, 50, 3)]:
        with telemetry.observe_round():
            # NVML's average still covers the idle time at the start of every round.
            clock.time_s += 0.5
            telemetry._poll_devices()
            clock.time_s += duration_s - 0.5
            gpu.utilization, gpu.used = utilization, used_gib * GIB
            gpu.energy_mj += power_w * duration_s * 1000
            telemetry._poll_devices()
        assert drivers.session_count == 0
        clock.time_s += 100
        gpu.utilization, gpu.energy_mj = 0, gpu.energy_mj + 10_000_000
    metrics = telemetry.compute_metrics(100)
    assert (metrics["gpu_power_w"], metrics["joules_per_token"]) == (600, 48)
    assert (metrics["gpu_utilization"], metrics["gpu_memory_peak_gib"]) == (0.75, 9)
    telemetry.write_parquet(tmp_path / "t.parquet")
    assert list(pd.read_parquet(tmp_path / "t.parquet").time_s) == [0.5, 2, 102.5, 108]


@pytest.mark.parametrize("durations_s", [(0.5, 2), (2, 0.5)])
def test_energy_is_absent_if_any_round_is_too_short_for_the_counter(drivers, clock, durations_s):
    drivers.gpus = [gpu := FakeGpu("GPU-aa", energy_mj=0)]
    telemetry = Telemetry(detect_machine([]).devices, interval_s=3600)
    for duration_s in durations_s:
        with telemetry.observe_round():
            clock.time_s += duration_s
            gpu.energy_mj += 1000
    assert "joules_per_token" not in telemetry.compute_metrics(100)


def test_throttling_is_counted_and_named_but_idling_is_not(drivers, measure_round):
    drivers.gpus = [gpu := FakeGpu("GPU-aa", reasons=cycle([0x01, 0x04 | 0x20]).__next__)]
    telemetry = measure_round(gpu, detect_machine([]).devices)
    assert 0.3 < telemetry.compute_metrics(1)["gpu_throttled_share"] <= 0.5
    assert telemetry.notes[0].endswith("of the time: power cap, software thermal slowdown.")


def test_mig_instance_reports_only_instance_memory(drivers, measure_round, tmp_path):
    instance = make_mig_instance("MIG-11")
    instance.used = 3 * GIB
    drivers.gpus = [FakeGpu("GPU-aa", used=50 * GIB, energy_mj=1, instances=[instance])]
    telemetry = measure_round(instance, detect_machine([]).devices)
    assert telemetry.compute_metrics(10) == {"gpu_memory_peak_gib": 3}

    telemetry.write_parquet(tmp_path / "t.parquet")
    records = pd.read_parquet(tmp_path / "t.parquet")
    assert list(records.dropna(axis=1)) == ["time_s", "device", "memory_gib"]
    assert records.power_w.dtype == "float64"
    assert records.time_s.is_monotonic_increasing


@pytest.mark.parametrize(("before", "after"), [(None, None), (9, 9), (9, 1), (9, None), (None, 9)])
def test_energy_is_absent_unless_every_counter_increased(drivers, measure_round, before, after):
    drivers.gpus = first, second = [
        FakeGpu("GPU-aa", energy_mj=0),
        FakeGpu("GPU-bb", energy_mj=before),
    ]

    def run_workload():
        first.energy_mj, second.energy_mj = 1000, after

    assert "joules_per_token" not in measure_round(
        first, detect_machine([]).devices, run_workload
    ).compute_metrics(10)


def test_throttling_is_read_with_the_newer_nvml_function(drivers, measure_round, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons")
    drivers.gpus = [gpu := FakeGpu("GPU-aa", reasons=0x04)]
    assert (
        measure_round(gpu, detect_machine([]).devices).compute_metrics(1)["gpu_throttled_share"]
        == 1
    )


def test_power_is_absent_unless_every_device_reports_it(drivers, measure_round):
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-bb", power_mw=None)]
    assert "gpu_power_w" not in measure_round(
        drivers.gpus[0], detect_machine([]).devices
    ).compute_metrics(10)


def test_round_too_short_for_the_energy_counter_still_has_a_record(drivers, monkeypatch):
    monkeypatch.setattr(telemetry_module, "MIN_ENERGY_DURATION_S", 3600)
    drivers.gpus = [gpu := FakeGpu("GPU-aa", used=GIB, energy_mj=0)]
    with observe_one_round(detect_machine([]).devices, interval_s=3600) as telemetry:
        gpu.energy_mj = 10
    assert telemetry.compute_metrics(1)["gpu_memory_peak_gib"] == 1
    assert (
        not {"joules_per_token", "gpu_power_w", "gpu_utilization"}
        & telemetry.compute_metrics(1).keys()
    )


@pytest.mark.parametrize("declared", [[], ["H100"]])
def test_without_nvml_there_are_no_metrics_and_no_file(drivers, tmp_path, declared):
    drivers.init_error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    with observe_one_round(detect_machine(declared).devices) as telemetry:
        pass
    telemetry.write_parquet(tmp_path / "t.parquet")
    assert telemetry.compute_metrics(100) == {}
    assert len(telemetry.notes) == len(declared)
    assert not (tmp_path / "t.parquet").exists()


def test_an_interrupted_measurement_stops_sampling(drivers):
    drivers.gpus = [FakeGpu("GPU-aa")]
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), observe_one_round(detect_machine([]).devices):
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= threads
    assert drivers.session_count == 0
