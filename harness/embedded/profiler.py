"""The torch profiler, behind `POST /start_profile` and `POST /stop_profile`."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Annotated

import msgspec
from aiohttp import web

# `torch.profiler.profile` imports the compiler when it starts, which takes seconds.
from torch.autograd.profiler import profile, record_function

from harness.embedded.config import PositiveInt
from harness.embedded.engine import InferenceEngine, TokenOutput
from harness.embedded.scheduler import SequenceChunk


class StartRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    start_step: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The number of steps to skip."""
    num_steps: PositiveInt | None = None


class StepProfiler:
    """torch records only the thread that starts the profiler, so requests wait for `run_step`."""

    def __init__(
        self, engine: InferenceEngine, directory: Path, wake_engine: Callable[[], None]
    ) -> None:
        self._engine, self._directory, self._wake_engine = engine, directory, wake_engine
        self._commands: deque[tuple[StartRequest | None, Future[None]]] = deque()
        self._request: StartRequest | None = None
        self._profile: profile | None = None
        self._exit_stack = ExitStack()
        self._step_count = 0

    async def handle_request(self, http: web.Request) -> web.Response:
        try:
            request = msgspec.json.decode(await http.read() or b"{}", type=StartRequest)
        except msgspec.DecodeError as error:
            return web.Response(status=400, text=str(error))
        future = self.submit_command(request if http.path == "/start_profile" else None)
        await asyncio.shield(asyncio.wrap_future(future))
        return web.Response()

    def submit_command(self, request: StartRequest | None) -> Future[None]:
        """End the current window, and open that of `request`. This method is thread-safe."""
        future: Future[None] = Future()
        self._commands.append((request, future))
        self._wake_engine()
        return future

    def run_step(self) -> list[TokenOutput] | None:
        """Replaces `InferenceEngine.run_step`."""
        self._update_recording()
        while self._commands:
            request, future = self._commands.popleft()
            self._stop_recording()
            self._request, self._step_count = request, 0
            self._update_recording()
            future.set_result(None)
        outputs = self._engine.run_step()
        self._step_count += outputs is not None
        return outputs

    def _update_recording(self) -> None:
        if (request := self._request) is None:
            return
        if request.num_steps and self._step_count >= request.start_step + request.num_steps:
            self._stop_recording()
        elif self._profile is None and self._step_count >= request.start_step:
            device = "cuda" if self._engine.config.device == "cuda" else None
            self._profile = profile(use_kineto=True, use_device=device)
            self._exit_stack.enter_context(self._profile)
            self._engine.runner.annotate_step = _annotate_step

    def _stop_recording(self) -> None:
        if self._profile:
            self._exit_stack.close()
            self._directory.mkdir(parents=True, exist_ok=True)
            path = self._directory / f"rank-0.{time.time_ns()}.trace.json"
            self._profile.export_chrome_trace(str(path))
        self._request = self._profile = None
        self._engine.runner.annotate_step = nullcontext


def _annotate_step(chunks: list[SequenceChunk]) -> record_function:
    """Use the names of SGLang and TensorRT-LLM."""
    if any(chunk.sequence.remaining_prompt_tokens for chunk in chunks):
        token_count = sum(chunk.width for chunk in chunks)
        return record_function(f"step[EXTEND bs={len(chunks)} toks={token_count}]")
    return record_function(f"step[DECODE bs={len(chunks)}]")
