"""The `bisect` command that a regression's reason offers."""

import shlex
from typing import NamedTuple, Self

from harness.results.history import History, HistoryRecord
from harness.results.result import EngineInfo, Result
from harness.spec.case import Case

_COMMAND_OPTION = "--command 'sh <checkout>/serve.sh'"


class _Provenance(NamedTuple):
    engine: EngineInfo = EngineInfo()
    run_commit: str | None = None

    @classmethod
    def from_record(cls, record: HistoryRecord, history: History) -> Self:
        result = history.find_readable_result([record])
        return cls(result.engine_info if result else EngineInfo(), record.run.info.commit)


def format_bisect_command(
    result: Result,
    case: Case,
    last_good: HistoryRecord | None,
    first_bad: HistoryRecord | None,
    history: History,
) -> str | None:
    """Return None if there is no build to search. Upper-case words stand for what is unknown."""
    good = _Provenance.from_record(last_good, history) if last_good else _Provenance()
    bad = _Provenance(result.engine_info, history.git_state.commit)
    bad = _Provenance.from_record(first_bad, history) if first_bad else bad
    if case.url or (good.engine.commit and good.engine.commit == bad.engine.commit):
        return None
    return f"recipebench bisect {case.recipe_arguments} {_format_range(good, bad)}"


def _format_range(good: _Provenance, bad: _Provenance) -> str:
    if good.engine.commit and bad.engine.commit:
        ends = shlex.join(["--good", good.engine.commit, "--bad", bad.engine.commit])
        is_project_commit = (bad.run_commit or "").startswith(bad.engine.commit)
        return ends if is_project_commit else f"--repo REPOSITORY {ends} {_COMMAND_OPTION}"
    if good.engine.version and bad.engine.version and good.engine.version != bad.engine.version:
        versions = shlex.quote(f"{good.engine.version},{bad.engine.version}")
        return f"--versions {versions} --command 'envs/<commit>/bin/ENGINE'"
    if good.run_commit and bad.run_commit and good.run_commit != bad.run_commit:
        return shlex.join(["--good", good.run_commit[:12], "--bad", bad.run_commit[:12]])
    return f"--repo REPOSITORY --good GOOD --bad BAD {_COMMAND_OPTION}"
