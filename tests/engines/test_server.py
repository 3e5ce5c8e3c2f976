import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from projects import wait_until
from scripted_engine import COMMAND, is_alive, read_events
from scripted_launch import (
    GIB,
    list_running_pids,
    make_machine,
    make_scripted_launch,
    make_scripted_plan,
)

from harness.devices.leases import Lease
from harness.engines import ownership
from harness.engines import process as process_module
from harness.engines import server as server_module
from harness.engines.adapter import DIRECTORY_PLACEHOLDER
from harness.engines.adapters.embedded import EmbeddedAdapter
from harness.engines.diagnostics import format_failure
from harness.engines.server import ServerStartError, start_server, stop_server
from harness.errors import EngineError
from harness.measurement.observers import LogObserver


@pytest.fixture
def event_log(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_scripted(cleanup):
    def start_scripted(config, *, plan=None, devices=(), adapter=None, **options):
        recipe = (plan or make_scripted_plan()).recipe
        server = start_server(
            config, adapter or EmbeddedAdapter(), recipe, Lease(devices), **options
        )
        cleanup.callback(server.process_tree.stop_processes)
        return server

    return start_scripted


@pytest.fixture
def stop_cleanly(caplog):
    """Return a function that stops a server and asserts that no warning is logged."""

    def stop_cleanly(server):
        stop_server(server)
        assert caplog.messages == []

    return stop_cleanly


@pytest.fixture
def start_unrelated(cleanup, tmp_path):
    """Return a function that starts a healthy server outside any `ProcessTree`."""

    def start_process(arguments):
        path = tmp_path / "unrelated.jsonl"
        env = os.environ | {"SCRIPTED_NOTES": str(path)}
        process = subprocess.Popen([*COMMAND, *arguments], env=env, stdout=subprocess.DEVNULL)
        cleanup.callback(cleanup.enter_context(process).kill)
        wait_until(lambda: read_events(path, "ready"))
        return process

    return start_process


def send_completion(server):
    connection = http.client.HTTPConnection(server.endpoint.url.removeprefix("http://"))
    with suppress(OSError):
        connection.request("POST", "/v1/completions", json.dumps({"prompt": [1], "max_tokens": 2}))
        connection.getresponse().read()
    connection.close()


def test_server_runs_in_a_temporary_directory_with_its_files_and_environment(
    start_scripted, stop_cleanly, event_log
):
    config = make_scripted_launch(
        event_log, arguments=("--config", f"{DIRECTORY_PLACEHOLDER}/engine.json"), startup_s=0.2
    )
    server = start_scripted(replace(config, files={"engine.json": "{}"}))

    [start_event] = read_events(event_log, "start")
    directory = Path(start_event["cwd"])
    assert start_event["argv"] == [
        "--port",
        str(start_event["port"]),
        "--config",
        f"{directory}/engine.json",
    ]
    assert (directory / "engine.json").read_text() == "{}"
    assert server.endpoint.url == f"http://127.0.0.1:{start_event['port']}"
    assert server.reported_config.version == "scripted"
    assert server.metrics["startup_s"] >= 0.2
    assert "SCRIPTED_NOTES" not in os.environ

    stop_cleanly(server)
    assert read_events(event_log, "end"), "the server was killed without a graceful shutdown"
    assert not directory.exists()


@pytest.mark.parametrize(
    ("kind", "variable"), [("cuda", "CUDA_VISIBLE_DEVICES"), ("hpu", "HABANA_VISIBLE_MODULES")]
)
def test_server_sees_only_its_leased_devices(start_scripted, event_log, kind, variable):
    config = make_scripted_launch(event_log)
    config = replace(config, env={**config.env, variable: "7"})
    server = start_scripted(config, devices=make_machine(3, kind).devices[1:])
    assert read_events(event_log, "start")[0]["env"][variable] == "test1,test2"
    assert f"env.{variable} was not applied" in server.notes[0]


def test_proxy_variables_are_bypassed(start_scripted, event_log, monkeypatch, cleanup):
    proxy = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "example.test")
    start_scripted(
        make_scripted_launch(event_log),
        plan=make_scripted_plan(benchmark={"timeouts": {"startup_s": 20}}),
    )
    proxy.setblocking(False)
    with pytest.raises(BlockingIOError):
        proxy.accept()
    assert (
        read_events(event_log, "start")[0]["env"]["no_proxy"] == "example.test,127.0.0.1,localhost"
    )


def test_cpu_memory_is_summed_over_the_process_tree(start_scripted, event_log):
    shell = ("sh", "-c", '"$@"; exit', "sh", *COMMAND)
    server = start_scripted(make_scripted_launch(event_log, prefix=shell, memory_mib=128))
    assert 128 < server.metrics["memory_measured_gib"] * 1024 < 200


def test_gpu_memory_is_the_largest_increase_on_a_device(start_scripted, event_log, monkeypatch):
    initial_gib, final_gib = {"test0": 2, "test1": 1}, {"test0": 12, "test1": 12}
    monkeypatch.setattr(
        server_module,
        "query_used_bytes",
        lambda device: (final_gib if event_log.exists() else initial_gib)[device.id] * GIB,
    )
    server = start_scripted(make_scripted_launch(event_log), devices=make_machine(2).devices)
    assert server.metrics["memory_measured_gib"] == 11


def test_server_without_memory_on_its_leased_gpu_is_rejected(
    start_scripted, event_log, monkeypatch
):
    monkeypatch.setattr(server_module, "query_used_bytes", lambda device: GIB)
    with pytest.raises(EngineError, match="holds no memory on the GPUs leased to it"):
        start_scripted(make_scripted_launch(event_log), devices=make_machine(1).devices)
    assert list_running_pids(event_log) == []


def test_unreadable_device_has_no_memory_metric(start_scripted, event_log):
    server = start_scripted(make_scripted_launch(event_log), devices=make_machine(1).devices)
    assert "memory_measured_gib" not in server.metrics


def test_device_memory_is_awaited_before_a_start_and_after_a_stop(
    start_scripted, stop_cleanly, event_log, monkeypatch
):
    events_by_call = []
    monkeypatch.setattr(
        server_module,
        "wait_until_idle",
        lambda devices, timeout_s: events_by_call.append(
            [event["event"] for event in read_events(event_log)]
        ),
    )
    stop_cleanly(start_scripted(make_scripted_launch(event_log), devices=make_machine(1).devices))
    assert events_by_call == [[], ["start", "ready", "end"]]


def test_missing_executable_error_has_the_install_hint(start_scripted, event_log):
    with pytest.raises(EngineError, match="no-such-engine was not found") as raised:
        start_scripted(make_scripted_launch(event_log, prefix=("no-such-engine",)))
    assert EmbeddedAdapter.install_hint in str(raised.value)


def test_invalid_executable_reports_the_os_error(start_scripted, event_log, tmp_path):
    (executable := tmp_path / "engine").write_bytes(b"\0")
    executable.chmod(0o755)
    with pytest.raises(EngineError, match=r"could not be started \(Exec format error"):
        start_scripted(make_scripted_launch(event_log, prefix=(str(executable),)))


def test_a_failed_start_shows_status_cause_and_log(start_scripted, event_log):
    with pytest.raises(ServerStartError) as raised:
        start_scripted(
            make_scripted_launch(
                event_log, fail="torch.OutOfMemoryError: CUDA out of memory.", stubborn="child"
            )
        )
    summary, *_, last_line = str(raised.value).splitlines()
    assert "exited with status 1 during start-up: out of memory" in summary
    assert last_line == "  torch.OutOfMemoryError: CUDA out of memory."
    assert list_running_pids(event_log) == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("vllm: error: unrecognized arguments: --fast", "an unknown flag"),
        ("error: invalid argument: --fast", "an unknown flag"),
        ("Error: No such option: --fast", "an unknown flag"),
        ("error: ambiguous option: --cuda-graph-bs could match --a, --b", "an unknown flag"),
        ("OSError: You are trying to access a gated repo.", "a gated model"),
        ("OSError: x is not a local folder and is not a valid model identifier", "unknown model"),
        ("ValueError: No available memory for the cache blocks.", "out of memory"),
        ("\x1b[31mcudaMalloc failed: out of memory\x1b[0m", "out of memory"),
        ("OSError: [Errno 98] Address already in use", "required port is in use"),
        ("Please pass the argument `trust_remote_code=True` to allow custom code", "custom code"),
        ("ImportError: Missing dependencies for serving.", "not installed. pip install it"),
        ("/usr/bin/python3: No module named sglang", "not installed. pip install it"),
    ],
)
def test_the_cause_is_found_even_far_above_the_end_of_the_log(line, cause):
    log = "\n".join([line, *(f"frame {n}" for n in range(100))])
    summary, _, evidence, *tail = format_failure(
        "It exited", log, "pip install it", str
    ).splitlines()
    assert cause in summary
    assert evidence.strip() in line
    assert "\x1b" not in evidence
    assert (len(tail), tail[-1]) == (21, "  frame 99")


def test_info_lines_are_not_diagnosed_as_the_cause():
    log = "INFO If you run out of memory, lower gpu_memory_utilization\nAssertionError"
    assert format_failure("It exited", log, "", str).startswith("It exited.\n")


def test_unhealthy_server_is_stopped_at_the_startup_timeout(start_scripted, event_log):
    plan = make_scripted_plan(benchmark={"timeouts": {"startup_s": 0.3}})
    with pytest.raises(EngineError, match=r"not healthy after 0.3 s .benchmark.timeouts.startup_s"):
        start_scripted(
            make_scripted_launch(event_log, hang_after=-1),
            plan=plan,
            on_poll=lambda process_tree: wait_until(lambda: read_events(event_log, "ready")),
        )
    assert list_running_pids(event_log) == []


def test_exit_under_load_is_reported_with_status_and_log(start_scripted, event_log):
    server = start_scripted(make_scripted_launch(event_log, exit_after=1))
    send_completion(server)
    server.check_processes()
    observer = LogObserver(server)
    send_completion(server)
    observer.build_report([], {})  # It waits for the exit.
    with pytest.raises(EngineError, match=r"(?s)exited with status 3.*scripted engine crashed"):
        server.check_processes()


def test_sigkill_is_diagnosed_as_out_of_memory_and_leaves_no_child(start_scripted, event_log):
    server = start_scripted(make_scripted_launch(event_log, stubborn="child"))
    os.kill(read_events(event_log, "start")[0]["pid"], signal.SIGKILL)
    wait_until(lambda: not list_running_pids(event_log))
    with pytest.raises(EngineError, match=r"signal 9 .Killed.: .*out of memory"):
        server.check_processes()


def test_log_observer_ignores_earlier_log_lines(start_scripted, event_log):
    class MissDetectingAdapter(EmbeddedAdapter):
        def find_log_errors(self, log):
            return [line for line in log.splitlines() if "miss" in line]

    server = start_scripted(
        make_scripted_launch(event_log, say="miss at start", say_each="miss"),
        adapter=MissDetectingAdapter(),
    )
    send_completion(server)
    observer = LogObserver(server)
    send_completion(server)
    assert observer.build_report([], {}).validation_errors == ["miss"]


def test_stopping_escalates_to_sigkill_and_spares_other_processes(
    start_scripted, stop_cleanly, event_log, start_unrelated, tmp_path, monkeypatch
):
    (script := tmp_path / "short_grace_period.py").write_text(
        "from harness.engines import reaper; reaper.GRACE_PERIOD_S = 0.2; reaper.main()"
    )
    monkeypatch.setattr(process_module, "REAPER_SCRIPT", str(script))
    unrelated = start_unrelated(["--port", str(ownership.find_free_port())])
    server = start_scripted(make_scripted_launch(event_log, stubborn="child,self"))
    assert len(list_running_pids(event_log)) == 2
    stop_cleanly(server)
    assert list_running_pids(event_log) == []
    assert is_alive(unrelated.pid)


def test_no_process_remains_if_the_reaper_is_killed(start_scripted, stop_cleanly, event_log):
    server = start_scripted(make_scripted_launch(event_log, stubborn="child"))
    psutil.Process(read_events(event_log, "start")[0]["pid"]).parent().kill()
    assert server.process_tree.get_exit_reason(timeout_s=30) == "lost its reaper process"
    stop_cleanly(server)
    wait_until(lambda: not list_running_pids(event_log))


def test_port_in_use_is_rejected_and_its_server_keeps_running(
    start_scripted, event_log, start_unrelated
):
    port = ownership.find_free_port()
    unrelated = start_unrelated(["--port", str(port)])
    with pytest.raises(EngineError, match=f"port {port}: Address already in use"):
        start_scripted(make_scripted_launch(event_log), port=port)
    assert is_alive(unrelated.pid)
    assert not event_log.exists()


def test_a_server_that_takes_the_port_during_start_up_is_not_measured(
    start_scripted, event_log, start_unrelated
):
    port, servers = ownership.find_free_port(), []

    def start_on_same_port(process_tree):
        if not servers:
            wait_until(lambda: read_events(event_log, "start"))
            servers.append(start_unrelated(["--port", str(port)]))

    config = make_scripted_launch(event_log, arguments=("--model", "a"), startup_s=60)
    with pytest.raises(
        EngineError, match="another server than the embedded engine that was started"
    ):
        start_scripted(config, port=port, on_poll=start_on_same_port)
    assert is_alive(servers[0].pid)
    assert list_running_pids(event_log) == []


def test_server_of_another_run_with_the_same_arguments_is_rejected(
    start_scripted, event_log, tmp_path
):
    port, other_servers = ownership.find_free_port(), []

    def start_other_server(process_tree):
        if not other_servers:
            other_servers.append(
                start_scripted(make_scripted_launch(tmp_path / "other.jsonl"), port=port)
            )

    with pytest.raises(ownership.PortInUseError):
        start_scripted(
            make_scripted_launch(event_log, startup_s=60), port=port, on_poll=start_other_server
        )
    other_servers[0].check_processes()


def test_server_started_by_a_daemon_for_the_prefix_is_accepted(
    start_scripted, event_log, start_unrelated, tmp_path
):
    """Like a container client, the prefix passes its arguments to a daemon and waits."""
    os.mkfifo(pipe := tmp_path / "daemon")
    daemon = threading.Thread(target=lambda: start_unrelated(pipe.read_text().split()), daemon=True)
    daemon.start()
    client = ("sh", "-c", f'echo "$@" > {pipe}; exec sleep 60', "sh")
    server = start_scripted(
        make_scripted_launch(event_log, prefix=client, arguments=("--model", "a"))
    )
    daemon.join()
    assert server.endpoint.fetch_body("/health", timeout_s=30) == "{}"


def test_invisible_server_process_is_verified_by_its_log(start_scripted, event_log, monkeypatch):
    monkeypatch.setattr(psutil, "net_connections", lambda kind: [])
    assert "/recipebench-" in start_scripted(make_scripted_launch(event_log)).read_redacted_log()


def test_secrets_are_redacted_in_errors_command_and_log(start_scripted, event_log, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret-shell")
    plan = make_scripted_plan(env={"MY_API_KEY": "secret-recipe"})
    prefix = ("env", "REGISTRY_PASSWORD=secret-prefix", *COMMAND)
    log_line = "secret-shell secret-recipe secret-prefix secret-flag"
    options = {"prefix": prefix, "arguments": ("--api-key", "secret-flag"), "say": log_line}

    server = start_scripted(make_scripted_launch(event_log, **options), plan=plan)
    with pytest.raises(ServerStartError) as raised:
        start_scripted(make_scripted_launch(event_log, fail="no", **options), plan=plan)

    assert server.endpoint.api_key == "secret-flag"
    for text in (server.read_redacted_log(), server.command, str(raised.value), raised.value.log):
        assert "***" in text
        assert "secret" not in text


def test_reaper_ignores_python_files_in_the_working_directory(
    start_scripted, event_log, tmp_path, monkeypatch
):
    (tmp_path / "psutil.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    start_scripted(
        make_scripted_launch(event_log, prefix=(os.path.relpath(sys.executable), COMMAND[1]))
    ).check_processes()
