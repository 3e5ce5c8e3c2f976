"""`python -m harness.embedded --port PORT --config engine.json`"""

import argparse
import gc
import socket
import sys
from pathlib import Path

import msgspec
import torch

from harness.embedded.codec import TextCodec
from harness.embedded.config import EngineConfig
from harness.embedded.engine import InferenceEngine
from harness.embedded.resources import choose_thread_count
from harness.embedded.server import CompletionServer
from harness.engines.adapter import LOOPBACK_HOST
from harness.errors import InputError, RecipeBenchError
from harness.files import read_text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m harness.embedded")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--trace-directory", type=Path, help="enable POST /start_profile")
    arguments = parser.parse_args()
    try:
        config = msgspec.json.decode(read_text(arguments.config, limit_mib=16), type=EngineConfig)
    except msgspec.DecodeError as error:
        raise InputError(f"{arguments.config}: {error}.") from None

    torch.set_num_threads(choose_thread_count(config))
    engine, codec = InferenceEngine(config), TextCodec(config.model)
    server = CompletionServer(engine, codec, arguments.trace_directory)
    # A full garbage collection of torch's objects would stall a step for about 100 ms.
    gc.freeze()
    listener = socket.create_server((LOOPBACK_HOST, arguments.port))
    print(f"Listening at http://{LOOPBACK_HOST}:{arguments.port}", flush=True)
    print(msgspec.json.encode(server.engine.get_runtime_info()).decode(), flush=True)
    server.serve_forever(listener)


if __name__ == "__main__":
    try:
        main()
    except (RecipeBenchError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
