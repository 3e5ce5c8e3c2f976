"""Measure the CPU time of each file reader, at a usual and a tenfold size.

    python benchmarks/reader_speed.py

The files are synthetic. Datasets are parsed but not tokenized.
"""

import json
import random
import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from harness.results.csv_import import CsvLayout, read_csv_rows
from harness.spec.importing.conversion import convert_file
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings
from harness.workload.dataset_formats import parse_row
from harness.workload.rows import read_json_rows
from harness.workload.traces import read_trace

START_TIME = datetime(2024, 5, 10, tzinfo=UTC)
TEXT = "word " * 100
CONVERSATION = {"conversations": [{"from": role, "value": TEXT} for role in ("human", "gpt") * 3]}


def repeat_json_row(row, count):
    return [json.dumps(row)] * count


def generate_json_array(count):
    return [json.dumps([CONVERSATION] * count)]


def generate_azure_lines(count):
    yield "TIMESTAMP,ContextTokens,GeneratedTokens"
    yield from (f"{START_TIME + timedelta(seconds=i)},{1 + i % 4000},99" for i in range(count))


def generate_burstgpt_lines(count):
    yield "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type"
    yield from (f"{3 * i},ChatGPT,{1 + i % 2000},99,900,API log" for i in range(count))


def generate_history_lines(count):
    yield "started,case,output_tok_s,tpot_ms_p50"
    yield from (f"{START_TIME + timedelta(minutes=i)},c{i % 50},1000.5,3.98" for i in range(count))


def generate_hashed_lines(block_tokens, max_new_blocks, fields, count):
    """Of the requests, 45% continue the prompt of a recent one."""
    rng, recent_ids, next_id = random.Random(0), [[0]], 1
    for index in range(count):
        prefix_ids = rng.choice(recent_ids) if rng.random() < 0.45 else [0]
        ids = [*prefix_ids, *range(next_id, next_id := next_id + rng.randint(1, max_new_blocks))]
        recent_ids = [*recent_ids[-200:], ids]
        lengths = {"input_length": len(ids) * block_tokens, "output_length": 99}
        yield json.dumps({"timestamp": index, **lengths, "hash_ids": ids, **fields})


def generate_script_lines(count):
    yield "vllm serve org/model -tp 2 &"
    yield from (f"vllm bench serve --max-concurrency {1 + i}" for i in range(count))


def generate_serving_tests(count):
    fields = {"qps_list": [1, 2, 4, 8, "inf"], "server_parameters": {"model": "org/model"}}
    return [json.dumps([{"test_name": f"test{i}", **fields} for i in range(count // 5)])]


def count_dataset_rows(path):
    return sum(bool(parse_row(*row, {})) for row in read_json_rows(path, dict, ""))


def count_trace_rows(path):
    benchmark = {"trace": path, "timeouts": {"case_s": 1e9}}
    recipe = Recipe.model_validate({"scenario": {"model": "org/model"}, "benchmark": benchmark})
    return len(read_trace(path, recipe))


def count_history_rows(path):
    return len(read_csv_rows(path, CsvLayout({}, {}, None, False))[0])


def count_recipes(path):
    return len(list(convert_file(path, {}, Settings())))


READERS = (
    ("custom.jsonl", 5000, partial(repeat_json_row, {"prompt": TEXT}), count_dataset_rows),
    ("mt-bench.jsonl", 5000, partial(repeat_json_row, {"turns": [TEXT] * 2}), count_dataset_rows),
    ("sharegpt.json", 5000, generate_json_array, count_dataset_rows),
    ("azure.csv", 20_000, generate_azure_lines, count_trace_rows),
    ("burstgpt.csv", 140_000, generate_burstgpt_lines, count_trace_rows),
    ("mooncake.jsonl", 12_000, partial(generate_hashed_lines, 512, 28, {}), count_trace_rows),
    (
        "bailian.jsonl",
        43_000,
        partial(generate_hashed_lines, 16, 170, {"chat_id": 1}),
        count_trace_rows,
    ),
    ("history.csv", 20_000, generate_history_lines, count_history_rows),
    ("vllm.sh", 50, generate_script_lines, count_recipes),
    ("serving-tests.json", 50, generate_serving_tests, count_recipes),
)


def main():
    for file_name, base_count, generate_lines, count_rows in READERS:
        for count in (base_count, 10 * base_count):
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, file_name)
                with path.open("w") as file:
                    file.writelines(f"{line}\n" for line in generate_lines(count))
                start_s = time.process_time()
                assert count_rows(path) == count
                print(f"{file_name}, {count:,} rows: {time.process_time() - start_s:.2f} s")


if __name__ == "__main__":
    main()
