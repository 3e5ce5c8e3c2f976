"""The entry point. Every pytest run in the environment loads it, so it imports nothing heavy."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from harness.plugin.fixture import RecipeBench
    from harness.plugin.session import RunSession

START_TIME_KEY = pytest.StashKey[float]()
START_TIME_INPUT = "recipebench_start_time"
RUN_DIRECTORY_KEY = "recipebench_run_directory"
"""In an xdist worker's input and output."""
SESSION_PLUGIN = "recipebench-session"

_INI_OPTIONS = {
    "engines": "lines of 'engine = command prefix', or 'name = command' for a custom engine",
    "recipes": "additional recipe directories",
    "models": "lines of 'alias = hub id or directory'",
    "devices": "devices to assume instead of detecting them, such as '8 x H100, 80 GiB'",
    "memory": "lines of 'engine = size or multiplier' that override predicted memory",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("recipebench", "LLM performance tests").addoption

    def add_repeatable(name: str, metavar: str, help_text: str) -> None:
        add(name, metavar=metavar, action="append", default=[], help=help_text)

    add("--test-list", metavar="LIST", help="Run this list: a path, or a name in test_lists/.")
    add("--perf-out", metavar="DIR", default="reports", help="The output directory (reports).")
    add("--perf-url", metavar="URL", help="Measure this server instead of starting any.")
    add_repeatable("--perf-set", "KEY=VALUE", "Override a recipe field: benchmark.repeats=3.")
    add_repeatable("--perf-fact", "NAME=VALUE", "Set a fact for conditions: stage=post_merge.")
    add("--perf-waives", metavar="FILE", help="A file of tests marked SKIP or XFAIL.")
    add_repeatable("--perf-history", "DIR", "Also compare with the runs in this directory.")
    add("--perf-strict", action="store_true", help="Fail a case that was not compared.")
    add("--perf-shard", metavar="I/N", help="Run the Ith of N shards of the list, such as 1/4.")
    add("--perf-budget", metavar="MINUTES", type=float, help="End the run after this long.")
    for side in ("baseline", "candidate"):
        help_text = f"Compare two builds in paired runs: the {side}'s command prefix or URL."
        add(f"--perf-{side}", metavar="COMMAND", help=help_text)
        add_repeatable(f"--perf-{side}-set", "KEY=VALUE", f"Override a field for the {side} only.")
    add("--perf-max-pairs", metavar="N", type=int, help="The most pairs of a case (12).")
    resume_help = "Measure the remaining cases of an unfinished run (default: tonight's, if any)."
    add(
        "--perf-resume", metavar="RUN", nargs="?", type=Path, const=Path("latest"), help=resume_help
    )
    for name, help_text in _INI_OPTIONS.items():
        parser.addini(f"recipebench_{name}", help_text, type="linelist")


def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> None:
    # Unrelated projects define --engine too, so it is registered only when it can apply.
    if any(arg.partition("=")[0] in ("--test-list", "--help", "-h") for arg in args):
        help_text = "Run every case on this engine, such as vllm."
        group = parser.getgroup("recipebench")
        group.addoption("--engine", dest="perf_engine", metavar="NAME", help=help_text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "perf: a case of a recipebench test list")
    worker_input = getattr(config, "workerinput", {})
    config.stash[START_TIME_KEY] = worker_input.get(START_TIME_INPUT, time.time())
    if config.getoption("test_list") is not None:
        from harness.plugin.list_session import register_list_session

        register_list_session(config)
    elif is_paired_session(config):
        raise pytest.UsageError("--perf-baseline and --perf-candidate require --test-list.")


def is_paired_session(config: pytest.Config) -> bool:
    names = "perf_baseline", "perf_baseline_set", "perf_candidate", "perf_candidate_set"
    return any(config.getoption(name) not in (None, []) for name in names)


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    lacks_list = config.getoption("markexpr") == "perf" and config.getoption("test_list") is None
    hint = "recipebench's cases come from a list: add --test-list, such as llm_perf_recipe_db.yml."
    return [hint] if lacks_list and not items else []


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput[START_TIME_INPUT] = node.config.stash[START_TIME_KEY]
    if node.config.getoption("perf_resume"):  # A worker would find the run locked by another.
        from harness.console import log_to_stderr

        with log_to_stderr():
            run = _get_session(node.config).open_context().run
        node.workerinput[RUN_DIRECTORY_KEY] = str(run.directory)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Without a list, the controller learns only now that a worker's fixture has started a run."""
    if directory := getattr(node, "workeroutput", {}).get(RUN_DIRECTORY_KEY):
        _get_session(node.config).open_context(Path(directory))


@pytest.fixture
def recipebench(request: pytest.FixtureRequest) -> "RecipeBench":
    """`recipebench.measure_recipe(recipe, **overrides)` measures a case in this session's run."""
    from harness.plugin.fixture import RecipeBench

    return RecipeBench(_get_session(request.config), request.node)


def _get_session(config: pytest.Config) -> "RunSession":
    from harness.plugin.session import RunSession

    if (session := config.pluginmanager.get_plugin(SESSION_PLUGIN)) is None:
        config.pluginmanager.register(session := RunSession(config), SESSION_PLUGIN)
    return session
