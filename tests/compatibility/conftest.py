import json
import os
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    """Remove the variables that select devices, or that the setup key masks as credentials."""
    for name in list(os.environ):
        if name.endswith(("_VISIBLE_DEVICES", "_VISIBLE_MODULES", "_TOKEN", "_KEY")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))  # A run has no commit.
    # pytest-benchmark disables itself in a pytest subprocess that inherits this variable.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


@pytest.fixture
def run_json(cli, tmp_path):
    """Return a function that parses a command's `--json` output, without the project's path."""

    def run_command(*arguments, expected_code=0):
        process = cli(*arguments, "--json")
        assert process.code == expected_code, process.err
        return json.loads(process.out.replace(str(tmp_path), "<project>"))

    return run_command


@pytest.fixture
def release_runs(project):
    """Extract the history of commit e08d457 into the project, and return its run directories.

    The project declares the device of that history, so series keys are the same on any machine.
    """
    project.declare_devices("NVIDIA H100 80GB HBM3, 80 GiB, sm90")
    with tarfile.open(Path(__file__).with_name("release-1-history.tar.xz")) as archive:
        archive.extractall(project.directory, filter="data")
    return sorted((project.directory / "reports").iterdir())
