import json
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from projects import wait_until
from scripted_engine import read_events
from scripted_launch import (
    GIB,
    list_running_pids,
    make_machine,
    make_scripted_launch,
    make_scripted_plan,
)

from harness.devices.leases import LeaseManager
from harness.engines import pool as pool_module
from harness.engines.adapters.embedded import EmbeddedAdapter
from harness.engines.pool import ServerPool
from harness.errors import DeviceError, EngineError, InputError, RecipeBenchError
from harness.input_validation import validate_entries
from harness.sizing.overrides import MemorySize, apply_memory_override
from harness.spec.settings import Settings

REASONS = {
    pool_module.REASON_UNUSED: "unused",
    pool_module.REASON_EVICTED: "evicted",
    pool_module.REASON_UNHEALTHY: "unhealthy",
    pool_module.REASON_RUN_ENDED: "end",
}


class PoolFixture:
    """Creates pools and launch configs that share their event logs."""

    def __init__(self, directory):
        self.server_log = directory / "events.jsonl"
        self._pool_log = directory / "run" / "engines.jsonl"

    def make_config(self, name="a", **script):
        return make_scripted_launch(self.server_log, name, **script)

    def make_pool(self, gpus=0, **settings):
        return ServerPool(make_machine(gpus), Settings(**settings), event_log_path=self._pool_log)

    def read_events(self):
        return [json.loads(line) for line in self._pool_log.read_text().splitlines()]

    def format_events(self):
        """Format a load as `+model`, and an unload as `-model:reason`."""
        return " ".join(map(format_event, self.read_events()))


def format_event(event):
    if event["event"] == "load":
        return f"+{event['model']}"
    (label,) = (label for reason, label in REASONS.items() if event["reason"].startswith(reason))
    return f"-{event['model']}:{label}"


@pytest.fixture
def pools(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPEBENCH_LOCK_DIR", str(tmp_path / "locks"))
    return PoolFixture(tmp_path)


def run_cases(pools, pool, names):
    """Run one case per letter of `names`. A capital letter's launch config needs two GPUs."""
    configs = [pools.make_config(name, gpus=2 if name.isupper() else 1) for name in names]
    for index, name in enumerate(names):
        pool.set_pending_launches(configs[index + 1 :])
        pool.acquire_server(configs[index], make_scripted_plan(name)).check_processes()
        pool.release_server()


@pytest.mark.parametrize(
    ("gpus", "cases", "expected_events"),
    [
        (0, "aaaaaabbbbbb", "+a -a:unused +b -b:unused"),
        (0, "aba", "+a -a:evicted +b -b:unused +a -a:unused"),
        (2, "abababababab", "+a +b -a:unused -b:unused"),
        (2, "abcab", "+a +b -b:evicted +c -c:unused -a:unused +b -b:unused"),
        (2, "abcba", "+a +b -a:evicted +c -c:unused -b:unused +a -a:unused"),
        (3, "abCab", "+a +b -b:evicted +C -C:unused -a:unused +b -b:unused"),
    ],
)
def test_servers_are_unloaded_only_when_unused_or_evicted(pools, gpus, cases, expected_events):
    with pools.make_pool(gpus) as pool:
        run_cases(pools, pool, cases)
    assert pools.format_events() == expected_events
    assert len(read_events(pools.server_log, "start")) == expected_events.count("+")
    assert list_running_pids(pools.server_log) == []


def test_keyboard_interrupt_unloads_every_server(pools):
    def run_until_interrupt():
        with pools.make_pool(2) as pool:
            pool.set_pending_launches([pools.make_config("a"), pools.make_config("b")])
            for name in "ab":
                pool.acquire_server(pools.make_config(name), make_scripted_plan(name))
                pool.release_server()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_until_interrupt()
    assert pools.format_events() == "+a +b -b:end -a:end"
    assert [entry["devices"] for entry in read_events(pools.server_log, "start")] == [
        ["test0"],
        ["test1"],
    ]
    assert list_running_pids(pools.server_log) == []


def test_reused_server_reports_no_startup_time(pools):
    with pools.make_pool() as pool:
        pool.set_pending_launches([config := pools.make_config()])
        first = pool.acquire_server(config, make_scripted_plan())
        pool.release_server()
        second = pool.acquire_server(config, make_scripted_plan())
    assert first.endpoint == second.endpoint
    assert "startup_s" in first.metrics
    assert "startup_s" not in second.metrics
    assert second.notes == ()


@pytest.mark.parametrize("failure", ["reported", "died", "hung", "logged"])
def test_unhealthy_server_is_replaced(pools, failure, monkeypatch):
    plan = make_scripted_plan(benchmark={"timeouts": {"connect_s": 0.3}})
    with pools.make_pool() as pool:
        pool.set_pending_launches([config := pools.make_config()])
        first = pool.acquire_server(config, make_scripted_plan())
        pool.release_server(is_healthy=failure != "reported")
        if signal_number := {"died": signal.SIGKILL, "hung": signal.SIGSTOP}.get(failure):
            os.kill(read_events(pools.server_log, "start")[0]["pid"], signal_number)
        if failure == "logged":
            monkeypatch.setattr(
                EmbeddedAdapter, "find_log_errors", lambda self, log: ["a bucket miss"]
            )
        second = pool.acquire_server(config, plan)
        second.check_processes()
    assert second.process_tree is not first.process_tree
    assert pools.format_events() == "+a -a:unhealthy +a -a:end"


@pytest.mark.parametrize(
    ("salts", "expected_events"),
    [(["one", "two"], "+a -a:end"), ([None, None], "+a -a:unhealthy +a -a:end")],
)
def test_prefix_cache_is_bypassed_or_the_server_is_restarted(
    pools, monkeypatch, salts, expected_events
):
    plan = make_scripted_plan(llm_api_options={"kv_cache_config": {"enable_block_reuse": True}})
    with pools.make_pool() as pool:
        pool.set_pending_launches([config := pools.make_config()])
        for salt in salts:
            fields = salt and {"cache_salt": salt}
            monkeypatch.setattr(
                EmbeddedAdapter,
                "build_cache_bypass_fields",
                lambda self, recipe, fields=fields: fields,
            )
            assert (
                pool.acquire_server(config, plan).endpoint.dialect.request_fields.get("cache_salt")
                == salt
            )
            pool.release_server()
    assert pools.format_events() == expected_events


def test_a_failed_launch_is_tried_once_keeps_its_log_and_frees_its_devices(pools):
    failing_config = pools.make_config("broken", fail="error: unrecognized arguments: --fast")
    with pools.make_pool() as pool:
        for _ in range(3):
            with pytest.raises(EngineError, match="an unknown flag") as raised:
                pool.acquire_server(failing_config, make_scripted_plan())
            pool.release_server()
        assert len(read_events(pools.server_log, "start")) == 1
        run_cases(pools, pool, "a")
    assert "--fast" in Path(str(raised.value).rpartition("The whole log: ")[2]).read_text()
    assert pools.format_events() == "+a -a:unused"


def test_timed_out_launch_is_retried_with_a_longer_timeout(pools):
    slow_config = pools.make_config(startup_s=0.2)
    with pools.make_pool() as pool:
        with pytest.raises(EngineError, match="not healthy"):
            pool.acquire_server(
                slow_config, make_scripted_plan(benchmark={"timeouts": {"startup_s": 0.01}})
            )
        pool.acquire_server(slow_config, make_scripted_plan()).check_processes()


def test_on_poll_aborts_a_wait_without_marking_the_launch_as_failed(pools):
    def raise_deadline_error():
        raise RecipeBenchError("deadline exceeded")

    with pools.make_pool() as pool:
        other = LeaseManager(()).acquire_lease(1)
        with pytest.raises(RecipeBenchError, match="deadline exceeded"):
            pool.acquire_server(
                pools.make_config(), make_scripted_plan(), on_poll=raise_deadline_error
            )
        other.release()
        with pytest.raises(RecipeBenchError, match="deadline exceeded"):
            pool.acquire_server(
                pools.make_config(), make_scripted_plan(), on_poll=raise_deadline_error
            )
        pool.acquire_server(pools.make_config(), make_scripted_plan()).check_processes()
    assert list_running_pids(pools.server_log) == []


def test_a_launch_larger_than_the_machine_unloads_nothing(pools):
    with pools.make_pool(2) as pool:
        pool.acquire_server(pools.make_config(), make_scripted_plan())
        with pytest.raises(DeviceError, match="needs 4 devices, but 2 are visible"):
            pool.acquire_server(pools.make_config("big", gpus=4), make_scripted_plan("big"))
    assert pools.format_events() == "+a -a:end"


def test_under_prediction_is_reported_recorded_and_unloads_nothing(pools):
    prediction = MemorySize(2**20, "an estimate")
    with pools.make_pool() as pool:
        pool.set_pending_launches([config := pools.make_config(memory_mib=64)])
        first = pool.acquire_server(config, make_scripted_plan(), prediction)
        pool.release_server()
        second = pool.acquire_server(config, make_scripted_plan(), prediction)
    measured_gib = first.metrics["memory_measured_gib"]
    assert "under-predicted: 0.00 GiB (an estimate)" in first.notes[0]
    assert second.metrics["memory_predicted_gib"] == pytest.approx(measured_gib)
    assert not any("under-predicted" in entry for entry in second.notes)
    assert pools.format_events() == "+a -a:end"
    load = pools.read_events()[0]
    assert load == {
        "time": load["time"],
        "event": "load",
        "engine": "embedded",
        "model": "a",
        "devices": ["cpu"],
        "reason": "a case needs it",
        "predicted_gib": 1 / 1024,
        "predicted_source": "an estimate",
        "measured_gib": measured_gib,
        "capacity_gib": 64,
        "capacity_source": "the machine's memory",
    }


def test_a_prediction_beyond_the_capacity_unloads_nothing(pools):
    with pools.make_pool(
        1, memory={"embedded": "500 GiB"}, devices=("1 x Test GPU, 80 GiB",)
    ) as pool:
        run_cases(pools, pool, "aa")
    assert pools.format_events() == "+a -a:unused"
    assert [pools.read_events()[0][key] for key in ("predicted_gib", "capacity_gib")] == [500, 80]
    assert pools.read_events()[0]["capacity_source"] == "recipebench_devices"


@pytest.mark.parametrize(
    ("size", "recipe_memory", "setting", "gib"),
    [
        (MemorySize(10 * GIB, "config"), {}, None, 10),
        (MemorySize(10 * GIB, "config"), {}, "1.5x", 15),
        (MemorySize(10 * GIB, "config"), {}, "40GiB", 40),
        (MemorySize(10 * GIB, "config"), {"multiplier": 2}, "40 GiB", 20),
        (MemorySize(10 * GIB, "config"), {"size_gib": 3}, "2x", 3),
        (MemorySize(10 * GIB, "history", is_measured=True), {"multiplier": 2}, None, 10),
        (MemorySize(10 * GIB, "history", is_measured=True), {"size_gib": 3}, None, 3),
        (None, {"size_gib": 3}, None, 3),
        (None, {"multiplier": 2}, None, None),
    ],
)
def test_overrides_apply_in_order(size, recipe_memory, setting, gib):
    settings = Settings(memory={"embedded": setting} if setting else {})
    expected = apply_memory_override(
        size, make_scripted_plan(memory=recipe_memory).recipe, settings
    )
    assert (expected and expected.gib) == gib


@pytest.mark.parametrize("setting", ["40", "40 GB", "0x", "-1 GiB", "1,5x", "nanx"])
def test_invalid_memory_setting_is_rejected_before_a_run(setting):
    with pytest.raises(InputError, match=f"recipebench_memory: 'vllm = {setting}' should"):
        validate_entries([], Settings(memory={"vllm": setting}))


def test_a_socket_scan_that_skips_the_listener_is_repeated(pools, monkeypatch):
    scans = iter([lambda kind: [], psutil.net_connections])
    monkeypatch.setattr(psutil, "net_connections", lambda kind: next(scans)(kind))
    with pools.make_pool(1) as pool:
        pool.acquire_server(pools.make_config("a"), make_scripted_plan("a"))
    assert pools.format_events() == "+a -a:end"


def test_pools_with_idle_servers_do_not_deadlock(pools):
    with pools.make_pool(2) as one, pools.make_pool(2) as other, ThreadPoolExecutor() as executor:
        for pool, name in ((one, "a"), (other, "b")):
            pool.set_pending_launches([pools.make_config(name)])
            pool.acquire_server(pools.make_config(name), make_scripted_plan(name))
            pool.release_server()
        futures = [executor.submit(run_cases, pools, *run) for run in ((one, "Ca"), (other, "Db"))]
        for run in futures:
            run.result(timeout=60)
    assert pools.format_events().count("+") == 6


def test_idle_server_is_evicted_for_a_waiting_run_unless_it_is_needed_next(pools, caplog):
    caplog.set_level(logging.INFO, "harness.devices.leases")
    a, b = pools.make_config("a"), pools.make_config("b")
    with pools.make_pool(2) as pool, ThreadPoolExecutor() as executor:
        pool.set_pending_launches([b, b, a])
        pool.acquire_server(a, make_scripted_plan("a"))
        pool.release_server()
        pool.set_pending_launches([b, a])
        pool.acquire_server(b, make_scripted_plan("b"))
        waiter = executor.submit(LeaseManager(make_machine(2).devices).acquire_lease, 1)
        wait_until(lambda: caplog.messages)
        pool.release_server()
        waiter.result(timeout=60).release()
    assert pools.format_events() == "+a +b -a:evicted -b:end"


def test_is_node_shared_reports_other_leases_during_the_case(pools):
    other_leases = LeaseManager(make_machine(4).devices[3:])
    with pools.make_pool(2) as pool:
        pool.set_pending_launches([a := pools.make_config("a"), b := pools.make_config("b")])
        pool.acquire_server(a, make_scripted_plan("a"))
        pool.release_server()
        server = pool.acquire_server(b, make_scripted_plan("b"))
        assert not server.is_node_shared(), "the pool's own idle server must not count"
        other_leases.acquire_lease(1).release()
        assert server.is_node_shared()
        pool.release_server()

        assert not pool.acquire_server(a, make_scripted_plan("a")).is_node_shared()
        pool.release_server()

        lease = other_leases.acquire_lease(1)
        server = pool.acquire_server(a, make_scripted_plan("a"))
        lease.release()
        assert server.is_node_shared()
