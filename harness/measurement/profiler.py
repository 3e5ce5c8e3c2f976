"""Run the engine's torch profiler during a round, and keep its traces."""

import gzip
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from harness.engines.adapter import DIRECTORY_PLACEHOLDER, TRACE_DIRECTORY, ProfilerConfig
from harness.engines.endpoint import REQUEST_ERRORS
from harness.engines.server import ManagedServer
from harness.errors import EngineError
from harness.files import replace_atomically
from harness.load.records import Records
from harness.measurement.observers import ObserverReport
from harness.results.result import MetricValues

PROFILER_TIMEOUT_S = 900
"""An engine does nothing else while it writes a trace, which can take minutes."""
TRACE_PATTERN = "*.json.gz"
_MAX_RESPONSE_LENGTH = 300


class ProfilerObserver:
    def __init__(self, server: ManagedServer, config: ProfilerConfig) -> None:
        self._server, self._config = server, config
        self._directory = Path(self._fill_placeholder(TRACE_DIRECTORY))
        self._stop_response = ""

    @contextmanager
    def observe_round(self) -> Iterator[None]:
        self._directory.mkdir(exist_ok=True)  # A container would create it as another user.
        body = {key: self._fill_placeholder(v) for key, v in self._config.start_body.items()}
        status, response = self._send_request("/start_profile", body)
        if status != 200:
            raise EngineError(
                f"The {self._server.adapter.name} engine answered POST /start_profile with "
                f"{response}. Use a build that has this route and a working torch profiler."
            )
        yield
        # SGLang returns an error if the window has already ended, so only the traces count.
        _, self._stop_response = self._send_request("/stop_profile", {})

    def build_report(self, rounds: Sequence[Records], metrics: MetricValues) -> ObserverReport:
        paths = [*self._directory.glob("*.json"), *self._directory.glob(TRACE_PATTERN)]
        if not paths:
            raise EngineError(
                f"The {self._server.adapter.name} engine wrote no trace, and answered POST "
                f"/stop_profile with {self._stop_response}. Check its log. A container needs "
                f"-v {DIRECTORY_PLACEHOLDER}:{DIRECTORY_PLACEHOLDER} in its command prefix."
            )
        writers = {f"{p.name.removesuffix('.gz')}.gz": partial(_copy_trace, p) for p in paths}
        return ObserverReport(file_writers=writers)

    def _fill_placeholder(self, value: Any) -> Any:
        directory = str(self._server.process_tree.working_directory)
        return value.replace(DIRECTORY_PLACEHOLDER, directory) if isinstance(value, str) else value

    def _send_request(self, path: str, body: Mapping[str, Any]) -> tuple[int, str]:
        """Return the status, and a description of the response for messages."""
        server, data = self._server, json.dumps(body).encode()
        try:
            status, response = server.endpoint.send_request(path, PROFILER_TIMEOUT_S, data)
        except REQUEST_ERRORS as error:
            problem = f"did not answer POST {path} ({error})"
            raise EngineError(server.describe_failure(problem)) from None
        text = server.redactor.redact(response.decode(errors="replace"))
        return status, f"status {status} {text[:_MAX_RESPONSE_LENGTH]}".strip()


def _copy_trace(source: Path, target: Path) -> None:
    with replace_atomically(target) as temporary_path:
        if source.suffix == ".gz":
            shutil.copyfile(source, temporary_path)
            return
        with source.open("rb") as file, gzip.open(temporary_path, "wb", 1) as compressed_file:
            shutil.copyfileobj(file, compressed_file)
