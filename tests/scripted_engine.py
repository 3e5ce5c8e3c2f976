"""A mock engine with known timing and scripted failures. It starts immediately.

    recipebench_engines =
        embedded = python tests/scripted_engine.py

It takes `--port` and ignores other arguments. It streams /v1/completions and /v1/chat/completions
with token ids and usage, and answers /health, /version and /v1/models. A text prompt counts one
token per word. A request that is not streamed, as in the output check, is answered immediately and
is not counted. These environment variables configure it, and a recipe's `env` can set them:

    SCRIPTED_TTFT_MS     time to the first token (5)
    SCRIPTED_TPOT_MS     time between tokens (1)
    SCRIPTED_CAPACITY    beyond this many requests in flight, TPOT grows in proportion
    SCRIPTED_SLOTS       beyond this many requests in flight, requests queue, and /metrics reports
                         the running requests
    SCRIPTED_SHORT_BY    generate this many tokens fewer than requested
    SCRIPTED_TOKENIZER   a tokenizer.json to count text prompts with
    SCRIPTED_TOKEN       the text of every token that is not streamed (" a")
    SCRIPTED_LOGPROB     its log-probability (-0.5); `reject` or `ignore` the field `logprobs`
    SCRIPTED_STARTUP_S   wait this long before listening
    SCRIPTED_MEMORY_MIB  hold this much memory
    SCRIPTED_SAY         log this at start
    SCRIPTED_SAY_EACH    log this for each request that generates
    SCRIPTED_FAIL        log this and exit with status 1 instead of starting
    SCRIPTED_EXIT_AFTER  exit with status 3 on the request after this many, warm-up included
    SCRIPTED_HANG_AFTER  after this many requests, answer nothing more, not even /health
    SCRIPTED_STALL_AFTER after this many requests, generate nothing more, but answer /health
    SCRIPTED_STUBBORN    `child`: start a grandchild that ignores SIGTERM, renames itself, has its
                         own session and is an orphan; `self`: ignore SIGTERM; `child,self`: both
    SCRIPTED_NOTES       a file to which it appends a JSON line with `event`, `pid`, `time` (the
                         monotonic clock), `devices` (those visible) and `port`. The events are
                         start (with `argv`, `cwd`, `env`), child, ready, request, check (with
                         `body`) and end.

Tests can import `read_events` and `is_alive`, and `COMMAND` to start it.
"""

import asyncio
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

COMMAND = (sys.executable, __file__)


def read_events(path, event=None):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [record for record in map(json.loads, lines) if event in (None, record["event"])]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def get_setting(name, default=None):
    return os.environ.get(f"SCRIPTED_{name}", default)


def get_float_setting(name, default="inf"):
    return float(get_setting(name, default))


def get_port():
    return int(sys.argv[sys.argv.index("--port") + 1])


def log_event(event, **fields):
    if path := get_setting("NOTES"):
        visible_ids = os.environ.get("HABANA_VISIBLE_MODULES") or os.environ.get(
            "CUDA_VISIBLE_DEVICES"
        )
        devices = visible_ids.split(",") if visible_ids else []
        line = {"event": event, "pid": os.getpid(), "time": time.monotonic(), "devices": devices}
        with Path(path).open("ab", buffering=0) as file:
            file.write(json.dumps(line | {"port": get_port()} | fields).encode() + b"\n")


def exit_process(status):
    log_event("end")
    os._exit(status)


def spawn_orphan_process():
    if intermediate_pid := os.fork():
        os.waitpid(intermediate_pid, 0)
        return
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if child_pid := os.fork():
        log_event("child", pid=child_pid)
    else:
        Path("/proc/self/comm").write_text("VLLM::Worker")
        time.sleep(300)  # Longer than any test, but finite in case a test leaks the process.
    os._exit(0)


class Server:
    def __init__(self):
        self.request_count = 0
        self.in_flight = 0
        self.slots = asyncio.Semaphore(int(get_setting("SLOTS", 2**30)))
        self.count_tokens = lambda text: len(text.split())
        if path := get_setting("TOKENIZER"):
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(path)
            self.count_tokens = lambda text: len(tokenizer.encode(text, add_special_tokens=False))

    async def serve(self):
        server = await asyncio.start_server(
            self.handle_connection, "127.0.0.1", get_port(), backlog=4096
        )
        log_event("ready")
        print(f"Listening on port {get_port()}", flush=True)
        await server.serve_forever()

    async def handle_connection(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
                headers = dict(line.lower().split(":", 1) for line in lines if line)
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await self.handle_request(request_line.split()[1], body, writer)
        writer.close()

    talk = handle_connection  # External wrappers use this name, as they do `serve` and `generate`.

    async def handle_request(self, path, body, writer):
        is_completion = path.endswith("/completions")
        if is_completion and json.loads(body).get("stream") is False:
            return await self.generate(json.loads(body), "chat" in path, writer)
        self.request_count += is_completion
        if self.request_count > get_float_setting("EXIT_AFTER"):
            print("RuntimeError: the scripted engine crashed", flush=True)
            exit_process(3)
        if is_completion:
            log_event("request")
        is_stalled = is_completion and self.request_count > get_float_setting("STALL_AFTER")
        if is_stalled or self.request_count > get_float_setting("HANG_AFTER"):
            await asyncio.Event().wait()
        if is_completion:
            return await self.generate(json.loads(body), "chat" in path, writer)
        response = PAGES.get(path)
        status, text = (
            ("404 Not Found", "{}") if response is None else ("200 OK", json.dumps(response))
        )
        if path == "/metrics" and get_setting("SLOTS"):
            status, text = "200 OK", f"recipebench:requests_running {self.in_flight}\n"
        elif response is None:
            print(f"{path} {status}", flush=True)
        return await send_response(writer, status, text)

    async def generate(self, request, is_chat, writer):
        def send_event(data):
            event = f"data: {data}\n\n"
            writer.write(f"{len(event):x}\r\n{event}\r\n".encode())

        if request.get("stream") is False:
            return await send_response(writer, *build_completion(request))
        if line := get_setting("SAY_EACH"):
            print(line, flush=True)
        prompt = (
            " ".join(message["content"] for message in request["messages"])
            if is_chat
            else request["prompt"]
        )
        prompt_tokens = self.count_tokens(prompt) if isinstance(prompt, str) else len(prompt)
        max_tokens = request.get("max_tokens") or request["max_completion_tokens"]
        output_tokens = max(1, max_tokens - int(get_setting("SHORT_BY", 0)))
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
        )
        async with self.slots:
            self.in_flight += 1
            try:
                due_s = time.monotonic() + get_float_setting("TTFT_MS", 5) / 1000
                for index in range(1, output_tokens + 1):
                    await asyncio.sleep(due_s - time.monotonic())
                    choice = {"delta": {"content": " a"}} if is_chat else {"text": " a"}
                    finish_reason = "length" if index == output_tokens else None
                    choice |= {"index": 0, "token_ids": [1], "finish_reason": finish_reason}
                    send_event(json.dumps({"choices": [choice]}))
                    await writer.drain()
                    slowdown = max(1, self.in_flight / get_float_setting("CAPACITY"))
                    due_s += get_float_setting("TPOT_MS", 1) * slowdown / 1000
            finally:
                self.in_flight -= 1
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
        send_event(
            json.dumps(
                {"choices": [], "usage": usage | {"total_tokens": prompt_tokens + output_tokens}}
            )
        )
        send_event("[DONE]")
        writer.write(b"0\r\n\r\n")
        return await writer.drain()


async def send_response(writer, status, text):
    writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    await writer.drain()


def build_completion(request):
    """Return the status and the body."""
    log_event("check", body=request)
    token, logprob = get_setting("TOKEN", " a"), get_setting("LOGPROB", "-0.5")
    count = request.get("max_tokens") or request["max_completion_tokens"]
    choice = {"text": token * count}
    if "logprobs" in request and logprob == "reject":
        return "400 Bad Request", json.dumps({"message": "logprobs is not supported"})
    if "logprobs" in request and logprob != "ignore":
        top = [{"token": token, "logprob": float(logprob)}, {"token": " b", "logprob": -5}]
        choice["logprobs"] = {"content": [top[0] | {"top_logprobs": top}] * count}
    return "200 OK", json.dumps({"choices": [choice]})


PAGES = {
    "/health": {},
    "/version": {"version": "scripted"},
    "/v1/models": {"object": "list", "data": [{"id": "scripted", "owned_by": "recipebench"}]},
}


def main():
    if "--version" in sys.argv:
        print("0.0.0")
        return
    sigterm_ignorers = get_setting("STUBBORN", "")
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN if "self" in sigterm_ignorers else lambda *_: exit_process(0)
    )
    if "child" in sigterm_ignorers:
        spawn_orphan_process()
    logged_env = {
        name: value for name, value in os.environ.items() if name.startswith(_LOGGED_ENV_PREFIXES)
    }
    log_event("start", argv=sys.argv[1:], cwd=str(Path.cwd()), env=logged_env)
    print(get_setting("SAY", "Starting"), flush=True)
    if message := get_setting("FAIL"):
        print(message, file=sys.stderr, flush=True)
        exit_process(1)
    server = Server()
    server.allocated_memory = b"x" * int(get_float_setting("MEMORY_MIB", 0) * 2**20)
    time.sleep(get_float_setting("STARTUP_S", 0))
    asyncio.run(server.serve())


_LOGGED_ENV_PREFIXES = ("SCRIPTED_", "CUDA_", "HABANA_", "no_proxy")

if __name__ == "__main__":
    main()
