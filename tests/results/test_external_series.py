"""The series of external servers."""

import pytest
from nightly import NightlyProject, make_case

from harness.results.index import write_index
from harness.results.series import compute_series_key, parse_hostname
from harness.results.servers import normalize_address


@pytest.fixture
def nightly(tmp_path):
    return NightlyProject(tmp_path)


def run_server(nightly, url, speed=1.0, name="chat", **benchmark):
    case = make_case(name, url=url, benchmark=benchmark)
    return nightly.run_case(speed, case, device=f"server at {parse_hostname(url)}")


def store_legacy_series(nightly, urls):
    """Store results as release 1 did, and return their series key."""
    for url in urls:
        result = run_server(nightly, url)
        series = compute_series_key(result.case, result.engine, result.workload)
        reproduce = f"{result.reproduce} --url {url}"
        nightly.runs[-1].save_result(
            result.replace(series=series, server=None, reproduce=reproduce)
        )
        write_index(nightly.runs[-1])
    return series


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://127.0.0.1:8000/v1/", "localhost:8000"),
        ("[::1]:8000/v1/chat/completions", "localhost:8000"),
        ("http://LOCALHOST/", "localhost:80"),
        ("https://gateway.test/a/v1", "gateway.test:443/a"),
        ("http://[2001:db8::1]:81", "[2001:db8::1]:81"),
        ("http://user:secret@gateway.test", None),
    ],
)
def test_an_address_is_normalized(url, expected):
    assert normalize_address(url) == expected


def test_servers_on_one_host_share_no_series_or_baseline(nightly):
    first, *_ = (run_server(nightly, "http://127.0.0.1:8000") for _ in range(8))
    for url in ("http://127.0.0.1:8001", "http://127.0.0.1:8000/other"):
        other = run_server(nightly, url, speed=0.3)
        assert (other.verdict, other.workload) == ("not_compared", first.workload)
        assert "benchmark.server_name" in other.notes[0]
    same = run_server(nightly, "localhost:8000/v1/", speed=0.3, prompt_seed=7)
    assert (same.series, same.server) == (first.series, "localhost:8000")
    assert same.verdict == "regressed"


def test_a_named_server_keeps_its_series_at_any_address(nightly):
    servers = [("a.test:1", "blue"), ("b.test:2/path", "blue"), ("a.test:1", "green")]
    first, moved, other = (run_server(nightly, url, server_name=name) for url, name in servers)
    assert first.series == moved.series != other.series
    assert moved.server == "blue"


def test_a_legacy_series_is_continued_only_at_its_address(nightly):
    series = store_legacy_series(nightly, ["http://127.0.0.1:8000/v1"] * 8)
    for url in ("127.0.0.1:8001", "127.0.0.1:8002", "127.0.0.1:8000/other"):
        assert run_server(nightly, url, speed=0.3).verdict == "not_compared"
    result = run_server(nightly, "localhost:8000", speed=0.3)
    assert (result.series, result.verdict) == (series, "regressed")


def test_a_legacy_series_with_varying_ports_is_continued_at_any_port(nightly):
    series = store_legacy_series(nightly, ["127.0.0.1:8000", "127.0.0.1:8001"])
    assert run_server(nightly, "127.0.0.1:8002").series == series
    assert run_server(nightly, "127.0.0.1:8002/other").series != series
    assert run_server(nightly, "127.0.0.1:8003", server_name="blue").series == series
    assert run_server(nightly, "127.0.0.1:8003", server_name="green").series != series
    assert run_server(nightly, "127.0.0.1:8004", server_name="blue").series == series
