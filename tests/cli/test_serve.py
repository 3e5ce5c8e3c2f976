import json
import shlex
import signal
import socket
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from scripted_engine import COMMAND, read_events
from scripted_launch import list_running_pids
from tiny_models import write_tiny_model

from harness.engines.endpoint import Endpoint
from harness.engines.ownership import find_free_port
from harness.sizing import prediction


@pytest.fixture
def event_log(tmp_path, monkeypatch):
    ini = f"[pytest]\nrecipebench_engines = embedded = {shlex.join(COMMAND)}\n"
    (tmp_path / "pytest.ini").write_text(ini)
    write_tiny_model(tmp_path / "model", max_position_embeddings=4096)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SCRIPTED_NOTES", str(tmp_path / "events.jsonl"))
    return tmp_path / "events.jsonl"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_serve_prints_its_url_streams_the_log_and_stops_cleanly(
    event_log, monkeypatch, signal_number
):
    monkeypatch.setenv("HF_TOKEN", "secret-value")
    monkeypatch.setenv("SCRIPTED_SAY", "Logging in with secret-value")
    port = find_free_port()
    with subprocess.Popen(
        [Path(sys.executable).with_name("recipebench"), "serve", "--model=model", f"--port={port}"],
        cwd=event_log.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # If the tests run as a shell's background job, they inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert url == f"http://127.0.0.1:{port}"
            Endpoint(url, "model").fetch_body("/later", timeout_s=30)
            log = "".join(takewhile(lambda line: "/later" not in line, process.stderr))
        finally:
            process.send_signal(signal_number)
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0
    assert "Logging in with ***" in log
    assert list_running_pids(event_log) == []


def test_serve_fails_with_the_cause_when_the_engine_does(cli, event_log, monkeypatch):
    monkeypatch.setenv("SCRIPTED_FAIL", "error: unrecognized arguments: --fast")
    outcome = cli("serve", "--model", "model")
    assert (outcome.code, outcome.out) == (2, "")
    assert "an unknown flag" in outcome.err


def test_serve_refuses_a_case_that_a_run_skips_for_memory(cli, event_log, tmp_path, monkeypatch):
    # The exact size would need a subprocess that imports transformers.
    monkeypatch.setattr(prediction, "compute_model_size", prediction.estimate_model_size)
    # The KV cache of one request alone needs 1 TiB.
    dimensions = {"num_hidden_layers": 64, "num_key_value_heads": 4, "head_dim": 128}
    write_tiny_model(tmp_path / "long", max_position_embeddings=2**24, **dimensions)
    flags = ("--model", "long", "--isl", 2**23, "--osl", 8, "--concurrency", 1)
    outcome = cli("serve", *flags)
    assert (outcome.code, outcome.out) == (2, "")

    cli("throughput", *flags)
    (path,) = tmp_path.glob("reports/latest/cases/*/result.json")
    result = json.loads(path.read_text())
    assert result["status"] == "skipped"
    assert result["plan"]["max_seq_len"]
    assert "GiB" in result["reason"]
    assert " ".join(result["reason"].split()) in " ".join(outcome.err.split())
    assert read_events(event_log) == []


def test_serve_refuses_a_port_in_use(cli, event_log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        outcome = cli("serve", "--model", "model", "--port", listener.getsockname()[1])
    assert outcome.code == 2
    assert "Address already in use" in outcome.err
    assert read_events(event_log) == []
