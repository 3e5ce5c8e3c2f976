"""A user's project in a temporary directory, configured to use the scripted engine."""

import csv
import io
import os
import shlex
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import scripted_engine
import yaml
from tiny_models import write_tiny_model

# Other plugins only add start-up time.
PLUGIN_OPTIONS = [f"-pno:{name}" for name in ("anyio", "huggingface_hub", "hypothesispytest")]
PYTEST_COMMAND = [sys.executable, "-m", "pytest", *PLUGIN_OPTIONS]
RECIPEBENCH_PATH = str(Path(sys.executable).with_name("recipebench"))


class Project:
    def __init__(self, directory):
        self._processes = []
        # The scripted engine uses no GPU, so a real one stays hidden.
        self._device_env = {"CUDA_VISIBLE_DEVICES": "", "HABANA_VISIBLE_MODULES": ""}
        self.directory = directory
        self.event_log_path = directory / "events.jsonl"
        (directory / "recipes").mkdir(parents=True)
        engine = shlex.join(scripted_engine.COMMAND)
        self.write_file(
            "pytest.ini",
            f"[pytest]\nrecipebench_engines =\n  embedded = {engine}\n  vllm = {engine}\n",
        )
        self.model = write_tiny_model(directory / "model")

    def write_file(self, name, content):
        text = content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
        (self.directory / name).write_text(text)

    def declare_devices(self, devices):
        self._device_env = {}
        with (self.directory / "pytest.ini").open("a") as file:
            file.write(f"recipebench_devices = {devices}\n")

    def write_recipe(self, name, scenario=(), benchmark=(), env=(), **sections):
        shape = {"target_isl": 16, "target_osl": 4, "target_concurrency": 2}
        recipe = {
            "scenario": {"model": str(self.model), **shape, **dict(scenario)},
            "benchmark": {"num_requests": 4, **dict(benchmark)},
            # Slow enough that a busy machine does not make the client the bottleneck.
            "env": {
                "SCRIPTED_NOTES": str(self.event_log_path),
                "SCRIPTED_TPOT_MS": "10",
                **dict(env),
            },
        }
        self.write_file(f"recipes/{name}.yaml", recipe | sections)

    def write_cases(self, count, **sections):
        """Write a list of `count` cases with distinct launch configs, and return their names."""
        names = [f"case{number}" for number in range(count)]
        for name in names:
            self.write_recipe(
                name, **sections | {"env": {"SCRIPTED_NAME": name, **sections.get("env", {})}}
            )
        self.write_file("list.yml", names)
        return names

    def start_process(self, *command, **options):
        process = subprocess.Popen(
            [str(argument) for argument in command],
            **{
                "cwd": self.directory,
                "env": os.environ | self._device_env | {"COLUMNS": "200"},
                **options,
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._processes.append(process)
        return process

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def start_pytest(self, *arguments, test_list="list.yml", **options):
        command = [*PYTEST_COMMAND, "-m", "perf", "--test-list", test_list, *arguments]
        return self.start_process(*command, **options)

    def run_pytest(self, *arguments, **options):
        return wait_for_exit(self.start_pytest(*arguments, **options))

    def run_recipebench(self, *arguments):
        return wait_for_exit(self.start_process(RECIPEBENCH_PATH, *arguments))

    def run_pytest_in_process(self, *arguments, test_list="list.yml", cwd=None):
        """Like `run_pytest`, without the seconds that a new interpreter spends on imports."""
        return self.run_tests_in_process(
            "-m", "perf", "--test-list", test_list, *arguments, cwd=cwd
        )

    def run_tests_in_process(self, *arguments, cwd=None):
        # The faulthandler plugin would reconfigure the handler of the enclosing session.
        command = ["pytest", *PLUGIN_OPTIONS, "-pno:faulthandler", *arguments]
        return self._call_main(pytest.main, command, cwd)

    def run_recipebench_in_process(self, *arguments, cwd=None):
        """Unlike the `cli` fixture, apply the project's environment and set `sys.argv`."""
        from harness.cli.main import main

        return self._call_main(main, ["recipebench", *arguments], cwd)

    def _call_main(self, main, command, cwd=None):
        output = io.StringIO()
        with (
            pytest.MonkeyPatch.context() as patch,
            redirect_stdout(output),
            redirect_stderr(output),
        ):
            patch.chdir(cwd or self.directory)
            patch.setattr(sys, "argv", [str(argument) for argument in command])
            for name, value in (self._device_env | {"COLUMNS": "200"}).items():
                patch.setenv(name, value)
            try:
                exit_status = main(sys.argv[1:])
            except SystemExit as error:
                exit_status = error.code
        assert "Traceback" not in output.getvalue(), output.getvalue()
        return SimpleNamespace(returncode=exit_status or 0, out=output.getvalue())

    def read_summary_rows(self, output_directory="reports"):
        path = self.directory / output_directory / "latest/summary.csv"
        with path.open(encoding="utf-8-sig") as file:
            return {row["case"]: row for row in csv.DictReader(file)}

    def read_statuses(self, output_directory="reports"):
        rows = self.read_summary_rows(output_directory)
        return {case: row["status"] for case, row in rows.items()}

    def read_events(self, event):
        return scripted_engine.read_events(self.event_log_path, event)


def wait_for_exit(process):
    process.out, _ = process.communicate(timeout=240)
    assert "Traceback" not in process.out, process.out
    return process


def wait_until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"The condition was still false after timeout_s={timeout_s}."
        )
        time.sleep(0.02)
    return value
