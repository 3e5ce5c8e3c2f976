"""Gaudi cards, read through Intel's `hl-smi`."""

import csv
import shutil
import subprocess

from harness.devices import host
from harness.devices.machine import Device
from harness.errors import DeviceError
from harness.files import MIB

_FIELDS = ("index", "module_id", "name", "memory.total", "memory.used", "driver_version")
_PCI_VENDOR = "0x1da3"
_NO_CARD_MESSAGE = "no AIPs available"
_TIMEOUT_S = 30


def list_devices() -> tuple[list[Device], str | None]:
    """Return the cards, sorted by module id, and the driver version."""
    cards = _query_cards()
    devices = [
        Device("hpu", module, card["name"], _parse_bytes(card["memory.total"]))
        for module, card in cards.items()
    ]
    driver = next((card["driver_version"] for card in cards.values()), None)
    return sorted(devices, key=lambda device: int(device.id)), driver


def read_used_bytes(device: Device) -> int | None:
    card = _query_cards().get(device.id)
    return _parse_bytes(card["memory.used"]) if card else None


def _query_cards() -> dict[str, dict[str, str]]:
    if not shutil.which("hl-smi"):
        return {}
    command = ["hl-smi", "-Q", ",".join(_FIELDS), "-f", "csv,noheader"]
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _build_error(str(error)) from None
    output = (process.stdout + process.stderr).strip()
    if _NO_CARD_MESSAGE in output and not host.is_driver_expected(_PCI_VENDOR, "accel/accel[0-9]*"):
        return {}
    rows = list(csv.reader(process.stdout.strip().splitlines(), skipinitialspace=True))
    is_malformed = any(len(row) != len(_FIELDS) or not row[0].isdigit() for row in rows)
    if process.returncode or not rows or is_malformed:
        raise _build_error(output[-300:] or f"exit status {process.returncode}")
    cards = [dict(zip(_FIELDS, row, strict=True)) for row in rows]
    # A PCIe card has no module id.
    return {card["module_id" if card["module_id"].isdigit() else "index"]: card for card in cards}


def _build_error(cause: str) -> DeviceError:
    return DeviceError(
        f"hl-smi does not list the Gaudi cards: {cause}. Repair the driver, declare the cards in "
        "recipebench_devices, or set HABANA_VISIBLE_MODULES to an empty value to run on the CPU."
    )


def _parse_bytes(text: str) -> int | None:
    number = text.removesuffix("MiB").strip()
    return int(number) * MIB if number.isdigit() else None
