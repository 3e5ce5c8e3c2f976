"""GPU sensor readings and energy during timed rounds."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from harness.devices import nvml
from harness.devices.machine import Device
from harness.files import replace_atomically

SAMPLING_INTERVAL_S = 0.25
MIN_ENERGY_DURATION_S = 1.0
"""The energy counter updates about ten times a second, too coarsely for a shorter round."""
AVERAGING_WINDOW_S = 1.0
"""NVML averages power and utilization over this long, so earlier readings precede the round."""


class TelemetryRecord(NamedTuple):
    time_s: float
    """Since the start of the first round."""
    round_time_s: float
    device_id: str
    reading: nvml.GpuReading


class Telemetry:
    """The polling thread only appends readings, and holds no GIL while it sleeps or calls NVML."""

    def __init__(self, devices: Sequence[Device], interval_s: float = SAMPLING_INTERVAL_S) -> None:
        self._devices, self._interval_s = devices, interval_s
        self._handles: dict[str, nvml.Handle] = {}
        self._records: list[TelemetryRecord] = []
        self._start_times_s: list[float] = []
        self._duration_s = 0.0
        self._energy_j: float | None = 0.0
        """None once any round's energy is unknown."""

    @contextmanager
    def observe_round(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._handles = {
                device.id: handle
                for device in self._devices
                if (handle := stack.enter_context(nvml.open_device(device))) is not None
            }
            if not self._handles:
                yield
                return
            stop_event, initial_j = threading.Event(), self._read_energy_counters()
            self._start_times_s.append(time.monotonic())
            thread = threading.Thread(target=self._poll_until, args=(stop_event,), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop_event.set)
            yield
            self._add_energy(initial_j, time.monotonic() - self._start_times_s[-1])
            if not self._records:
                self._poll_devices()

    def compute_metrics(self, output_tokens: float) -> dict[str, float]:
        """Peaks are the maximum over devices. Power and energy are the sum over devices."""
        metrics = {
            name: float(aggregate(values))
            for name, field, aggregate in (
                ("gpu_memory_peak_gib", "memory_gib", max),
                ("gpu_utilization", "utilization", fmean),
                ("gpu_sm_clock_mhz", "sm_clock_mhz", fmean),
                ("gpu_memory_clock_mhz", "memory_clock_mhz", fmean),
                ("gpu_temperature_max_c", "temperature_c", max),
            )
            if (values := self._get_values(field))
        }
        if throttles := self._get_values("throttle"):
            metrics["gpu_throttled_share"] = fmean(map(bool, throttles))
        powers_w = [self._get_values("power_w", device.id) for device in self._devices]
        if self._energy_j:
            metrics["gpu_power_w"] = self._energy_j / self._duration_s
            if output_tokens:
                metrics["joules_per_token"] = self._energy_j / output_tokens
        elif powers_w and all(powers_w):
            metrics["gpu_power_w"] = sum(map(fmean, powers_w))
        return metrics

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        for device in self._devices:
            label, throttles = f"{device.name} {device.id}", self._get_values("throttle", device.id)
            if device.id not in self._handles:
                notes.append(f"No telemetry for {label}: NVML cannot read it.")
            elif any(throttles):
                reasons = ", ".join(sorted(set(",".join(throttles).split(",")) - {""}))
                fraction = fmean(map(bool, throttles))
                notes.append(f"{label} was throttled {fraction:.0%} of the time: {reasons}.")
        return tuple(notes)

    def write_parquet(self, path: Path) -> None:
        """Write no file if there are no records."""
        if not self._records:
            return
        import pandas as pd

        rows = [(record.time_s, record.device_id, *record.reading) for record in self._records]
        dtypes = {"time_s": "float64", "device": "string"}
        dtypes |= dict.fromkeys(nvml.GpuReading._fields, "float64") | {"throttle": "string"}
        table = pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
        with replace_atomically(path) as temporary_path:
            table.to_parquet(temporary_path, index=False)

    def _poll_until(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(self._interval_s):
            self._poll_devices()

    def _poll_devices(self) -> None:
        for device_id, handle in self._handles.items():
            now_s, starts_s = time.monotonic(), self._start_times_s
            times_s = now_s - starts_s[0], now_s - starts_s[-1]
            self._records.append(TelemetryRecord(*times_s, device_id, nvml.read_sensors(handle)))

    def _read_energy_counters(self) -> dict[str, float]:
        counters = {name: nvml.read_energy_j(handle) for name, handle in self._handles.items()}
        return {name: joules for name, joules in counters.items() if joules is not None}

    def _add_energy(self, initial_j: dict[str, float], duration_s: float) -> None:
        counters = self._read_energy_counters().items()
        deltas_j = [joules - initial_j.get(device_id, joules) for device_id, joules in counters]
        # A counter that did not increase is broken or was reset.
        is_complete = sum(delta_j > 0 for delta_j in deltas_j) == len(self._devices)
        self._duration_s += duration_s
        if self._energy_j is not None and is_complete and duration_s >= MIN_ENERGY_DURATION_S:
            self._energy_j += sum(deltas_j)
        else:
            self._energy_j = None

    def _get_values(self, field: str, device_id: str | None = None) -> list[Any]:
        earliest_s = AVERAGING_WINDOW_S if field in ("power_w", "utilization") else 0
        values = (
            getattr(record.reading, field)
            for record in self._records
            if device_id in (None, record.device_id) and record.round_time_s >= earliest_s
        )
        return [value for value in values if value is not None]
