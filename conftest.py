"""Fixtures shared by all test directories."""

import os
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def reference_data():
    """Other projects' files, which are not part of this repository."""
    directory = os.environ.get("RECIPEBENCH_REFERENCE_DATA")
    if not directory:
        pytest.skip("RECIPEBENCH_REFERENCE_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def find_program():
    """Return a lookup for external programs. `.ci/run` installs them all, and allows no skip."""

    def find_executable(name):
        end_test = pytest.fail if os.environ.get("RECIPEBENCH_REQUIRE_PROGRAMS") else pytest.skip
        return shutil.which(name) or end_test(f"{name} is not installed")

    return find_executable


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Return a function that runs `recipebench` in this process, in `tmp_path`."""
    from harness.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=out, err=err)

    return run_cli


@pytest.fixture
def project(tmp_path, monkeypatch):
    from projects import Project

    # Under `make test`, this variable would disable pytest-benchmark in the project's sessions.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    with closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture
def _ignore_client_lag(monkeypatch):
    """For in-process runs that check no timing: other test workers can stall the client."""
    monkeypatch.setattr("harness.measurement.validation.describe_timing_error", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _isolate_device_locks(tmp_path_factory):
    """Tests lease fake devices, and must not queue behind a real run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECIPEBENCH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(autouse=True)
def _skip_gpu_test_without_cuda(request):
    if request.node.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
