"""Write release-1-history.tar.xz and expected/release-1-load-history.csv.

This records how both files were made. Run it only with the interpreter of a checkout of commit
e08d457, never to make a test pass: users have histories in this format.

The history has seven nightly runs of two cases. `accepted` regresses in the sixth run, and the
regression is accepted. The archive keeps the result file sizes that the index records.
"""

import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent
STORED_ROOT = "/srv/nightly-bench"
RECIPE = """\
scenario: {model: ./model, target_isl: 16, target_osl: 4, target_concurrency: 2}
benchmark: {num_requests: 2, seed: %d}
env: {SCRIPTED_TTFT_MS: "20", SCRIPTED_TPOT_MS: "%d"}
"""
PYTEST_INI = """\
[pytest]
recipebench_engines = embedded = ./engine
recipebench_devices = NVIDIA H100 80GB HBM3, 80 GiB, sm90
"""
# Replaces the date, the host name and the CPU name in that commit's modules.
CONFTEST = """\
import datetime, os, socket
from harness.devices import host
from harness.results import draft
from harness.results import store

class FakeDatetime(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.datetime.now(tz).replace(2026, 3, int(os.environ["DAY"]))

draft.datetime = store.datetime = FakeDatetime
socket.gethostname = lambda: "bench-1"
host.cpu_name = lambda: "Example CPU"
"""


def run_python(*arguments, **env):
    return subprocess.run([sys.executable, *arguments], env=os.environ | env).returncode


def write_project(root):
    sys.path.insert(0, str(DIRECTORY.parent))
    from scripted_engine import COMMAND
    from tiny_models import write_tiny_model

    write_tiny_model(root / "model")
    (root / "recipes").mkdir()
    (root / "recipes/steady.yaml").write_text(RECIPE % (0, 10))
    (root / "list.yml").write_text("[steady, accepted]\n")
    (root / "pytest.ini").write_text(PYTEST_INI)
    (root / "conftest.py").write_text(CONFTEST)
    (root / "engine").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    (root / "engine").chmod(0o755)


def write_runs(root):
    subprocess.run(["git", "init", "-q"], check=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for day in range(1, 8):
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", str(day)], check=True)
        (root / "recipes/accepted.yaml").write_text(RECIPE % (1, 10 if day < 6 else 40))
        code = run_python("-m", "pytest", "-m", "perf", "--test-list", "list.yml", DAY=str(day))
        assert code == (day == 6), f"day={day}: unexpected exit code {code}"
        if day == 6:
            command = Path(sys.executable).with_name("recipebench")
            assert not run_python(command, "history", "accept", "--all", "--reason", "Intended")


def write_archive(root):
    (root / "reports/latest").unlink()
    reports = ("report.html", "report.md", "summary.csv")
    with tarfile.open(DIRECTORY / "release-1-history.tar.xz", "w:xz") as archive:
        for name in ("reports", "accepted", "recipes"):
            for path in sorted(filter(Path.is_file, Path(name).rglob("*"))):
                if path.name in reports or "exports" in path.parts:
                    continue
                path.write_bytes(path.read_bytes().replace(bytes(root), STORED_ROOT.encode()))
                member = tarfile.TarInfo(str(path))
                member.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(member, file)


def main():
    from harness.results.history import load_history

    with tempfile.TemporaryDirectory(prefix="night", dir="/tmp") as name:
        assert len(name) == len(STORED_ROOT), "Replacing the path must not change a file's size."
        os.chdir(root := Path(name))
        write_project(root)
        write_runs(root)
        write_archive(root)
        load_history().to_csv(DIRECTORY / "expected/release-1-load-history.csv", index=False)


if __name__ == "__main__":
    main()
