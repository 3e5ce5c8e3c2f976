import socket
import subprocess
import time
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def metronome_program(find_program, tmp_path_factory):
    binary = tmp_path_factory.mktemp("metronome") / "metronome"
    source = Path(__file__).parents[2] / "benchmarks/metronome.c"
    subprocess.run([find_program("cc"), "-O1", "-o", binary, source], check=True)
    return binary


@pytest.fixture
def metronome(metronome_program):
    """Return a function that starts a fixed-latency server process and returns its URL."""
    servers = []

    def start_server(ttft_ms, gap_ms):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        servers.append(subprocess.Popen([metronome_program, *map(str, (port, ttft_ms, gap_ms))]))
        while servers[-1].poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return f"http://127.0.0.1:{port}"
            time.sleep(0.01)
        raise AssertionError("the metronome did not start")

    yield start_server
    for server in servers:
        server.kill()
        server.wait()
