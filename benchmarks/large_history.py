"""Time the gate on a year of nightly runs: python benchmarks/large_history.py DIRECTORY

The history is generated in DIRECTORY if that does not exist, and reused afterwards.
"""

import argparse
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from harness.devices.machine import Machine
from harness.results.evaluation import evaluate_gate, evaluate_result
from harness.results.history import History
from harness.results.index import write_index
from harness.results.metrics import METRICS
from harness.results.result import EngineInfo, Result, RunInfo
from harness.results.store import RESULT_FILE, RUN_FILE, Run
from harness.spec.case import Case
from harness.spec.recipe import Recipe

MACHINE = Machine("nightly-1", "synthetic", 16, 2**37)
FIRST_RUN_TIME = datetime(2025, 1, 1, tzinfo=UTC)


def make_case(case_index):
    model, concurrency = f"synthetic/model-{case_index // 8}", 2 ** (case_index % 8)
    scenario = {
        "model": model,
        "target_isl": 1024,
        "target_osl": 256,
        "target_concurrency": concurrency,
    }
    recipe = Recipe.model_validate({"scenario": scenario, "engine": "vllm"})
    return Case(f"model-{case_index // 8}-c{concurrency}", recipe)


def generate_metrics(case_index, run_index, rng):
    """Return every metric, with 1.5% noise. Every fifth case gets 8% faster at some run."""
    has_speedup = case_index % 5 == 0 and run_index > 60 + case_index
    speed = rng.lognormal(0, 0.015) * (1.08 if has_speedup else 1)
    concurrency = 2 ** (case_index % 8)
    tpot_ms = (5 + case_index // 8 + concurrency / 10) / speed
    metrics = dict.fromkeys(METRICS, 20 * tpot_ms)
    metrics |= {name: tpot_ms for name in METRICS if name.startswith(("tpot", "chunk_gap"))}
    throughput = concurrency * 1000 / tpot_ms
    return metrics | {
        "requests_ok": 128,
        "requests_failed": 0,
        "output_tok_s": throughput,
        "gpu_tok_s": throughput,
        "total_tok_s": 5 * throughput,
        "user_tok_s": 1000 / tpot_ms,
    }


def make_result(case):
    return Result(
        case=case.id,
        engine="vllm",
        device="Synthetic GPU",
        status="ok",
        started=FIRST_RUN_TIME,
        machine=MACHINE,
        recipe=case.recipe.dump_resolved(),
    )


def make_history(directory, run_count=365, case_count=200):
    """Write the run directories, and return the last run."""
    rng = np.random.default_rng(0)
    cases = map(make_case, range(case_count))
    templates = [evaluate_result(make_result(case), case, History()) for case in cases]
    for run_index in range(run_count):
        started = FIRST_RUN_TIME + timedelta(days=run_index)
        run_id = f"{started:%Y%m%d-%H%M%S}-{run_index:06x}"
        run = Run(Path(directory) / run_id)
        run.directory.mkdir(parents=True)
        commit = rng.bytes(20).hex()
        info = RunInfo(id=run_id, started=started, command="synthetic", version="0", commit=commit)
        (run.directory / RUN_FILE).write_text(info.model_dump_json())
        for case_index, template in enumerate(templates):
            result = template.replace(
                started=started + timedelta(seconds=case_index),
                metrics=generate_metrics(case_index, run_index, rng),
                verdict="unchanged" if run_index else "not_compared",
                findings=(),
                engine_info=EngineInfo(version=f"0.{run_index // 30}.0", command="vllm serve"),
            )
            # Run.save_result syncs each file to disk, which would take minutes here.
            case_directory = run.get_case_directory(result.case)
            case_directory.mkdir(parents=True)
            (case_directory / RESULT_FILE).write_text(result.model_dump_json(by_alias=True))
        write_index(run)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--runs", type=int, default=365)
    parser.add_argument("--cases", type=int, default=200)
    arguments = parser.parse_args()
    if not arguments.directory.exists():
        make_history(arguments.directory, arguments.runs, arguments.cases)

    rng = np.random.default_rng(1)
    cases = [make_case(case_index) for case_index in range(arguments.cases)]
    start_s = time.perf_counter()
    history = History.from_directories(arguments.directory, [], arguments.directory)
    loaded_s = time.perf_counter()
    failed_count = 0
    for case_index, case in enumerate(cases):
        history.find_measured_memory_gib(case.recipe, "Synthetic GPU")
        metrics = generate_metrics(case_index, arguments.runs, rng)
        result = make_result(case).replace(metrics=metrics, rounds=(metrics,))
        while evaluate_gate(result, case, history).needs_more_samples:
            metrics = generate_metrics(case_index, arguments.runs, rng)
            result = result.replace(rounds=(*result.rounds, metrics))
        failed_count += evaluate_result(result, case, history).failed
    evaluated_s = time.perf_counter()
    write_index(history.records[-1].run)
    end_s = time.perf_counter()
    print(f"{len(history.records):,} results; {failed_count} of {len(cases)} cases failed")
    print(
        f"load {loaded_s - start_s:.2f} s, evaluate {evaluated_s - loaded_s:.2f} s, "
        f"index {end_s - evaluated_s:.2f} s, total {end_s - start_s:.2f} s"
    )


if __name__ == "__main__":
    main()
