"""Time the generation of exact-length text prompts, compared with `vllm-rs bench serve`.

    python benchmarks/text_prompts.py [--peer path/to/vllm-rs] [--model ID]

Each tool runs in its own process on one core, timed from start to exit. recipebench also writes
the prompts to a file, of which a sample is tokenized afterwards to verify the token count.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from harness.models.hub import fetch_model_file
from harness.models.tokenizer import encode_text, load_tokenizer


def time_command(name: str, command: list[object]) -> float:
    start_s = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    duration_s = time.perf_counter() - start_s
    if status:
        sys.exit(f"{name} failed")
    print(f"{name}: {duration_s:.2f} s, peak memory {usage.ru_maxrss / 1024:.0f} MiB", flush=True)
    return duration_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--check-every", type=int, default=20, metavar="N")
    parser.add_argument("--peer", help="the vllm-rs program")
    args = parser.parse_args()

    tokenizer_file = fetch_model_file(args.model, "tokenizer.json")
    if tokenizer_file is None:
        sys.exit(f"{args.model} has no tokenizer.json")
    model_directory = tokenizer_file.parent
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "prompts.jsonl")
        recipebench_s = time_command("recipebench", [
            Path(sys.executable).with_name("recipebench"), "dataset", "--out", path,
            "--model", "any", "--tokenizer", model_directory, "--set", "benchmark.prompts=text",
            "--isl", args.tokens, "--osl", 1, "--num-requests", args.prompts,
        ])  # fmt: skip
        if args.peer:
            peer_s = time_command("vllm-rs", [
                args.peer, "bench", "serve", "--dry-run", "--model", model_directory,
                "--random-input-len", args.tokens, "--random-output-len", 1,
                "--num-prompts", args.prompts,
            ])  # fmt: skip
            print(f"ratio: {recipebench_s / peer_s:.3f}")
        tokenizer = load_tokenizer(args.model)
        with path.open() as file:
            sample = islice(file, 0, None, args.check_every)
            counts = [len(encode_text(tokenizer, json.loads(line)["prompt"])) for line in sample]
    print(f"exact: {counts.count(args.tokens)} of {len(counts)} checked")


if __name__ == "__main__":
    main()
