"""Assign a result to its series."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.results.history import History, HistoryRecord
from harness.results.result import Result
from harness.results.series import (
    LOOPBACK_HOSTS,
    compute_digest,
    compute_series_key,
    compute_workload_key,
    parse_hostname,
)
from harness.results.servers import normalize_address
from harness.spec.case import Case


def assign_series(result: Result, case: Case, history: History) -> Result:
    """The workload key omits a server's port and path, so that `compare` accepts two servers."""
    reproduced = case.reproduced
    if reproduced and reproduced.is_node_shared is not None:
        result = result.replace(shared_node=reproduced.is_node_shared)
    workload = compute_workload_key(case, result.device, result.shared_node)
    result = result.replace(workload=workload, series=_compute_key(result, case, workload))
    if case.url and (address := normalize_address(case.url)):
        result = result.replace(server=case.recipe.benchmark.server_name or address)
        result = result.replace(series=_select_server_series(result, case, address, history))
    if reproduced and (reproduced.workload, reproduced.engine) == (workload, result.engine):
        return result.replace(series=reproduced.series)
    return result


def _select_server_series(result: Result, case: Case, address: str, history: History) -> str:
    for series in _iterate_legacy_keys(result, case):
        if _continues_legacy_series(history.series.get(series, ()), result.server, address):
            return series
    gpu = case.recipe.scenario.gpu or ""
    workload = compute_workload_key(replace(case, url=None), gpu, result.shared_node)
    return _compute_key(result, case, compute_digest(workload, result.server))


def _iterate_legacy_keys(result: Result, case: Case) -> Iterator[str]:
    """Yield the keys of release 1, which depend on the host's spelling through the device."""
    yield result.series
    if not case.recipe.scenario.gpu and (host := parse_hostname(case.url or "")) in LOOPBACK_HOSTS:
        for device in (result.device.replace(host, alias) for alias in LOOPBACK_HOSTS):
            yield _compute_key(result, case, compute_workload_key(case, device, result.shared_node))


def _continues_legacy_series(
    records: Sequence[HistoryRecord], server: str | None, address: str
) -> bool:
    """Return whether `server`, now at `address`, continues a series whose key has no port or path.

    It needs a stored address, or a stored path if the ports varied. The first
    `benchmark.server_name` that continues the series keeps it.
    """
    current, stored_ports = urlsplit(f"//{address}"), set()
    for stored_server in _iterate_servers(records):
        if stored_server == server:
            return True
        if ":" not in stored_server:  # Only a name has no port.
            return False
        if (stored := urlsplit(f"//{stored_server}")).path == current.path:
            stored_ports.add(stored.port)
        if current.port in stored_ports or len(stored_ports) > 1:
            return True
    return False


def _iterate_servers(records: Sequence[HistoryRecord]) -> Iterator[str]:
    """Yield the newest first. An error is omitted, because its URL may have been mistyped."""
    for record in reversed(records):
        with suppress(InputError):  # A damaged result is reported when it is rendered.
            if record.entry.status in ("ok", "invalid") and (server := record.read_result().server):
                yield server


def _compute_key(result: Result, case: Case, workload: str) -> str:
    return compute_series_key(case.unredacted_id or result.case, result.engine, workload)
