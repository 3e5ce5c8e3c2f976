"""Run directories with synthetic results, for the report tests."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

from harness.devices.machine import Machine
from harness.results.evaluation import evaluate_result
from harness.results.history import History
from harness.results.result import Result, RunInfo
from harness.results.store import REQUESTS_FILE, RUN_FILE, TELEMETRY_FILE, Run
from harness.spec.case import Case
from harness.spec.recipe import Recipe

FIRST_RUN_TIME = datetime(2026, 3, 1, 2, 30, tzinfo=UTC)
DEFAULT_METRICS = {
    "requests_ok": 128,
    "requests_failed": 0,
    "input_tokens": 131072,
    "output_tokens": 32768,
    "duration_s": 16.0,
    "request_s": 8.0,
    "output_tok_s": 2048.0,
    "total_tok_s": 10240.0,
    "user_tok_s": 80.0,
    **{
        f"{name}_{statistic}": median * factor
        for name, median in {
            "ttft_ms": 200,
            "tpot_ms": 12,
            "chunk_gap_ms": 11,
            "e2e_ms": 3300,
        }.items()
        for statistic, factor in {"mean": 1.25, "p50": 1, "p90": 1.5, "p99": 2}.items()
    },
}


def make_recipe(model="acme/tiny", concurrency=32, engine="vllm", **benchmark):
    scenario = {"model": model, "target_isl": 1024, "target_osl": 256}
    scenario["target_concurrency"] = concurrency
    return Recipe.model_validate({"scenario": scenario, "engine": engine, "benchmark": benchmark})


def make_result(case="tiny-c32", recipe=None, history=None, **fields):
    """Return a result that the gate has evaluated, with `fields` overriding its fields."""
    recipe = recipe or make_recipe()
    status = fields.get("status", "ok")
    defaults = {
        "case": case,
        "engine": recipe.engine,
        "device": "NVIDIA H100",
        "status": status,
        "failed": status in ("invalid", "error"),
        "metrics": DEFAULT_METRICS if status in ("ok", "invalid") else {},
        "started": FIRST_RUN_TIME,
        "machine": Machine("bench-1", "EPYC", 16, 2**37),
        "recipe": recipe.dump_resolved(),
        "reproduce": "recipebench throughput --recipe tiny",
    }
    evaluated = evaluate_result(
        Result(**defaults | fields), Case(case, recipe), history or History()
    )
    return Result(**dict(evaluated) | fields)


def store_run(output_directory, results, day=0):
    started = FIRST_RUN_TIME + timedelta(days=day)
    info = RunInfo(
        id=f"{started:%Y%m%d-%H%M%S}-abcdef",
        started=started,
        command="pytest -m perf",
        version="0.1.0",
        commit=f"{day:04d}" * 10,
    )
    run = Run(output_directory / info.id)
    run.directory.mkdir(parents=True)
    (run.directory / RUN_FILE).write_text(info.model_dump_json())
    for index, result in enumerate(results):
        run.save_result(result.replace(started=started + timedelta(seconds=index)))
    return run


def write_requests(case_directory, sent_s, ttft_s, decode_s, ok=True, round_index=0):
    first_s = np.where(ok, np.add(sent_s, ttft_s), np.nan)
    columns = {
        "round": round_index,
        "ok": ok,
        "sent_s": sent_s,
        "first_token_s": first_s,
        "ended_s": np.add(sent_s, ttft_s) + decode_s,
        "ttft_ms": 1e3 * (first_s - sent_s),
        "tpot_ms": np.where(ok, np.divide(decode_s, 0.255), np.nan),
        "e2e_ms": 1e3 * (first_s + decode_s - sent_s),
    }
    pd.DataFrame(columns).to_parquet(case_directory / REQUESTS_FILE)


def write_telemetry(case_directory, devices=("GPU-0",), record_count=60, **readings):
    rng = np.random.default_rng(0)
    row_count = record_count * len(devices)
    columns = {
        "time_s": np.repeat(np.arange(record_count) / 4, len(devices)),
        "device": list(devices) * record_count,
        "utilization": rng.uniform(0.9, 1, row_count),
        "memory_gib": 71.5,
        "power_w": rng.normal(600, 15, row_count),
        "sm_clock_mhz": 1980.0,
        "throttle": "",
        "temperature_c": np.linspace(45, 68, row_count),
    }
    pd.DataFrame(columns | readings).to_parquet(case_directory / TELEMETRY_FILE)
