"""Measure the output check's divergence for harmless changes and for faults, on real SmolLM2.

    python benchmarks/output_check_margin.py DIRECTORY [--half tuning|held-out]

Each trial is one server start, whose responses are cached in DIRECTORY. It is compared with a
start of the same engine and precision without the change. Within each list, trials alternate
between the half on which the limits were chosen and the held-out half.
"""

import argparse
import pickle
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.api import build_api_case
from harness.correctness.identity import COARSE_MAX_DIVERGENCE
from harness.correctness.responses import Response
from harness.devices.inventory import detect_machine
from harness.measurement.output_check import CheckResponses
from harness.results.result import Output
from harness.results.store import make_slug
from harness.run_context import RunContext, RunOptions
from harness.sampling import measure_sample
from harness.spec.case import Build
from harness.spec.settings import Settings

FAULTY_ENGINE = Build(
    (sys.executable, str(Path(__file__).with_name("faulty_engine.py").absolute()))
)
EPSILON_KEY = "llama.attention.layer_norm_rms_epsilon"
Overrides = dict[str, Any]


def set_options(**options: Any) -> Overrides:
    return {f"llm_api_options.{name}": value for name, value in options.items()}


def set_flag(name: str, value: Any, engine: str = "llamacpp") -> Overrides:
    return {f"engine_options.{engine}.{name}": value}


def set_concurrency(count: int) -> Overrides:
    return {"concurrency": count, "num_requests": count} | set_options(max_batch_size=count)


def set_faults(*names: str) -> dict[str, Overrides]:
    return {name: {"env.FAULT": name} for name in names}


SETUPS = {
    "embedded float32": set_options(dtype="float32"),
    "embedded bfloat16": set_options(dtype="bfloat16"),
    "llama.cpp bfloat16": {"engine": "llamacpp"},
    "llama.cpp q8_0": {"engine": "llamacpp"} | set_options(quantization="q8_0"),
    "llama.cpp q4_0": {"engine": "llamacpp"} | set_options(quantization="q4_0"),
}
COARSE_SETUPS = {
    "embedded simulated FP8": set_options(dtype="float32")
    | {"env.SIMULATE_FP8": 1, "output_check.max_divergence": COARSE_MAX_DIVERGENCE},
    "llama.cpp q4_0 KV cache": {
        "engine": "llamacpp",
        "llm_api_options.kv_cache_config.dtype": "q4_0",
    },
}
COMMON_CHANGES = {
    "restart": {},
    "batch size 1": set_options(max_batch_size=1),
    "batch size 3": set_options(max_batch_size=3),
    "chunk size 32": set_options(max_num_tokens=32),
    "chunk size 96": set_options(max_num_tokens=96),
    "concurrency 2": set_concurrency(2),
    "concurrency 24": set_concurrency(24),
}
EMBEDDED_CHANGES = COMMON_CHANGES | {
    "one thread": set_flag("threads", 1, "embedded"),
    "fitted buckets": {"buckets.strategy": "fitted", "isl": 128},
    "two buckets": {"buckets.max_count": 2, "isl": 128},
    "no graphs": set_options(cuda_graph_config=None),
}
LLAMACPP_CHANGES = COMMON_CHANGES | {
    "one thread": set_flag("threads", 1),
    "flash attention on": set_flag("flash-attn", "on"),
    "flash attention off": set_flag("flash-attn", "off"),
    "unified KV cache": set_flag("kv-unified", True),
    "prefix cache": set_options(**{"kv_cache_config.enable_block_reuse": True}),
    "no weight repacking": set_flag("repack", False),
}
COARSE_CHANGES = {
    name: COMMON_CHANGES[name]
    for name in (
        "batch size 1",
        "batch size 3",
        "chunk size 32",
        "chunk size 96",
        "concurrency 24",
        "concurrency 2",
    )
}
EMBEDDED_FAULTS = set_faults(
    *("rope_base_10000", "rope_base_1000000", "norm_epsilon_1e-1", "norm_epsilon_1e-2"),
    *("skipped_layer", "skipped_late_layer", "constant_logit", "constant_sampler"),
    *("batched_cache", "large_batch_cache", "sliding_window", "nan_logit"),
) | {"dropped_chunk": {"env.FAULT": "dropped_chunk"} | set_options(max_num_tokens=64)}
LLAMACPP_FAULTS = {
    "RoPE base 10000": set_flag("rope-freq-base", 10000),
    "RoPE scale 0.5": set_flag("rope-freq-scale", 0.5),
    "norm epsilon 1e-2": set_flag("override-kv", f"{EPSILON_KEY}=float:0.01"),
}
SMALL_FAULTS = set_faults(
    "rope_base_50000", "rope_base_90000", *(f"norm_epsilon_1e-{power}" for power in (3, 4, 6))
)
"""To show the limit of detection. The model has a RoPE base of 100000 and an epsilon of 1e-5."""


class Trial(NamedTuple):
    kind: str
    setup: str
    name: str
    overrides: Overrides


def list_trials(half: str | None) -> Iterator[Trial]:
    for kind, setups, embedded, llamacpp in (
        ("harmless", SETUPS, EMBEDDED_CHANGES, LLAMACPP_CHANGES),
        ("fault", SETUPS, EMBEDDED_FAULTS, LLAMACPP_FAULTS),
        ("small fault", ["embedded float32"], SMALL_FAULTS, {}),
        ("harmless, coarse", COARSE_SETUPS, COARSE_CHANGES, COARSE_CHANGES),
        ("fault, coarse", COARSE_SETUPS, EMBEDDED_FAULTS, LLAMACPP_FAULTS),
    ):
        trials = [
            Trial(kind, setup, name, overrides)
            for setup in setups
            for name, overrides in (embedded if "embedded" in setup else llamacpp).items()
        ]
        yield from trials[half == "held-out" :: 2] if half else trials


def collect_responses(trial: Trial, directory: Path) -> CheckResponses:
    path = directory / f"{make_slug(f'{trial.kind} {trial.setup} {trial.name}')}.pickle"
    if not path.exists():
        settings, workload = (
            Settings.from_cwd(),
            {"isl": 16, "osl": 2, "num_requests": 8, "warmup": 0},
        )
        overrides = workload | (SETUPS | COARSE_SETUPS)[trial.setup] | trial.overrides
        case = build_api_case("smollm2-cpu", overrides, settings, url=None, name=None)
        case = (
            replace(case, build=FAULTY_ENGINE)
            if any(key.startswith("env.") for key in overrides)
            else case
        )
        options = RunOptions("output_check_margin.py", directory / "runs", is_gated=False)
        with RunContext(options, settings, detect_machine(settings.devices)) as context:
            prepared_case = context.prepare_case(case)
            state = measure_sample(context, prepared_case, directory / "logs", checks_output=True)
        if state.error:
            raise state.error
        path.write_bytes(pickle.dumps(state.check_responses))
    responses: CheckResponses = pickle.loads(path.read_bytes())
    return responses


def remove_logprobs(response: Response) -> Response:
    assert response.output
    return Response(response.prompt, Output(text=response.output.text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--half", choices=("tuning", "held-out"))
    arguments = parser.parse_args()
    directory = arguments.directory.absolute()
    print("| Kind | Setup | Change | Divergence | Limit | Check | Text only |")
    for trial in list_trials(arguments.half):
        baseline = collect_responses(Trial("reference", trial.setup, "", {}), directory)
        reference = baseline.evaluate_against({}).outputs
        sent = collect_responses(trial, directory)
        check = sent.evaluate_against(reference)
        texts = sent._replace(responses=list(map(remove_logprobs, sent.responses)))
        divergence = "" if check.divergence is None else f"{check.divergence:.4f}"
        statuses = check.status, texts.evaluate_against(reference).status
        print("", *trial[:3], divergence, sent.max_divergence, *statuses, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
