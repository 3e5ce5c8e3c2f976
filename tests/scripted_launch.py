"""Launch configs, plans and machines for tests that drive the scripted engine directly."""

from planned import make_recipe
from scripted_engine import COMMAND, is_alive, read_events

from harness.devices.machine import GIB, Device, Machine
from harness.engines.adapter import PORT_PLACEHOLDER, LaunchConfig
from harness.planning.capabilities import EngineCapabilities
from harness.planning.plan import Plan


def make_scripted_launch(
    event_log_path, name="a", *, gpus=1, prefix=COMMAND, arguments=(), **script
):
    env = {f"SCRIPTED_{key.upper()}": str(value) for key, value in script.items()}
    env |= {"SCRIPTED_NOTES": str(event_log_path), "SCRIPTED_NAME": name}
    return LaunchConfig("embedded", (*prefix, "--port", PORT_PLACEHOLDER, *arguments), gpus, env)


def make_scripted_plan(model="a", **sections):
    recipe = make_recipe(4, 4, 1, model=model, **sections)
    return Plan(recipe, EngineCapabilities(), 1, 8, 8, frozenset(), None)


def make_machine(gpus=0, kind="cuda"):
    # No real device has these ids, so the tests never use a real machine's GPUs.
    devices = tuple(Device(kind, f"test{n}", "Test GPU", 80 * GIB) for n in range(gpus))
    return Machine("host", "Test CPU", 2, 64 * GIB, devices)


def list_running_pids(event_log_path):
    pids = {event["pid"] for event in read_events(event_log_path)}
    assert pids, "no server was started"
    return sorted(filter(is_alive, pids))
