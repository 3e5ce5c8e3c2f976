"""A project whose nightly runs have synthetic metrics, evaluated and stored like real ones."""

from datetime import UTC, datetime, timedelta

from harness.devices.machine import Machine
from harness.results.evaluation import evaluate_gate, evaluate_result
from harness.results.git import GitState
from harness.results.history import History
from harness.results.index import write_index
from harness.results.result import Result, RunInfo
from harness.results.store import RUN_FILE, Run
from harness.spec.case import Case
from harness.spec.recipe import Recipe

FIRST_RUN_TIME = datetime(2026, 3, 1, tzinfo=UTC)
NOISE_FACTORS = (1.0, 1.004, 0.995, 1.002, 0.997, 1.005, 0.999)


def make_case(
    name="chat", *, model="acme/tiny", isl=128, url=None, source_locations=None, **sections
):
    scenario = {"model": model, "target_isl": isl, "target_osl": 16, "target_concurrency": 4}
    recipe = Recipe.model_validate({"scenario": scenario, "engine": "vllm", **sections})
    return Case(name, recipe, source_locations=source_locations or {}, url=url)


def make_metrics(speed):
    return {"output_tok_s": 1000 * speed, "tpot_ms_p50": 4 / speed, "ttft_ms_p50": 50 / speed}


class NightlyProject:
    def __init__(self, root):
        self.root, self.output_directory, self.runs = root, root / "reports", []

    def open_history(self, *history_paths):
        return History.from_directories(self.output_directory, history_paths, self.root)

    def run_case(
        self,
        speed=1.0,
        case=None,
        *,
        remeasured_speeds=None,
        strict=False,
        host="bench-1",
        git_state=None,
        **fields,
    ):
        """Store a run of one case. `remeasured_speeds` are the speeds of its extra rounds."""
        run_index, case = len(self.runs), case or make_case()
        started = FIRST_RUN_TIME + timedelta(days=run_index)
        speeds = iter(remeasured_speeds or [])
        default_fields = {
            "case": case.id,
            "engine": case.recipe.engine,
            "device": "NVIDIA H100",
            "status": "ok",
            "metrics": make_metrics(speed * NOISE_FACTORS[run_index % len(NOISE_FACTORS)]),
            "started": started,
            "machine": Machine(host, "EPYC", 16, 2**37),
            "recipe": case.recipe.dump_resolved(),
            "reproduce": "recipebench throughput --recipe chat",
        }
        git_state = (git_state or GitState())._replace(commit=f"c{run_index}")
        result = Result(**default_fields | fields)
        history = self.open_history().replace_git_state(git_state)
        default_rounds = (result.metrics,) * case.recipe.benchmark.repeats
        result = result.replace(rounds=result.rounds or default_rounds)
        while result.status == "ok" and evaluate_gate(result, case, history).needs_more_samples:
            result = result.replace(rounds=(*result.rounds, make_metrics(next(speeds, speed))))
        result = evaluate_result(result, case, history, is_strict=strict)
        info = RunInfo(
            id=f"night-{run_index}",
            started=started,
            command="",
            version="0",
            **git_state._asdict(),
        )
        run = Run(self.output_directory / info.id)
        run.save_result(result)
        (run.directory / RUN_FILE).write_text(info.model_dump_json())
        write_index(run)
        self.runs.append(run)
        return result

    def run_series(self, run_count=8, speed=1.0, case=None, **fields):
        return [self.run_case(speed, case, **fields) for _ in range(run_count)]
