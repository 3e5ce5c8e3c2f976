"""Find the regressions that `history accept` can accept."""

from collections.abc import Sequence

from harness.results.history import History, HistoryRecord


def find_open_regressions(history: History) -> list[HistoryRecord]:
    """Return at most one record per variant. An experiment that ran only once has none."""
    regressions = []
    for key, records in history.variants.items():
        latest = select_latest_records(records, history.git_state.branch)
        record = next((r for r in latest if r.entry.verdict == "regressed"), None)
        acceptance = history.acceptances.get(key)
        if record and not (acceptance and acceptance.run == record.run.info.id):
            regressions += [record] if len(records) > 1 or not record.entry.experiment else []
    return regressions


def select_latest_records(
    records: Sequence[HistoryRecord], branch: str | None
) -> list[HistoryRecord]:
    """Return the latest record of `branch`, then of the default branch, then of any branch."""
    newest_first = records[::-1]
    candidates = (
        next((r for r in newest_first if branch and r.run.git_state.branch == branch), None),
        next((record for record in newest_first if not record.run.git_label), None),
        records[-1],
    )
    return [record for record in candidates if record]
