"""A server that stops generating ends its case; one that is only slow does not."""

import pytest
from wire import make_round, run_mock_server, send_round

from harness.load.hangs import HangDetector

HANG_REASON = "hung: no request got a token for twice benchmark.timeouts.stall_s=0.2"


def record_seconds(detector, second_count, *, has_requests=True):
    for _ in range(second_count):
        detector.record_interval(1, has_requests)
    return detector.is_hung


def test_hang_needs_two_stalls_without_a_token():
    detector = HangDetector(stall_s=10)
    assert not record_seconds(detector, 20)
    detector.record_token(20)
    assert not record_seconds(detector, 20)
    detector.record_token(20)
    assert record_seconds(detector, 1)


@pytest.mark.parametrize(("waited_s", "is_hung"), [(9, False), (10, True)])
def test_idle_time_counts_only_after_a_stall(waited_s, is_hung):
    detector = HangDetector(stall_s=10)
    record_seconds(detector, waited_s)
    assert record_seconds(detector, 100, has_requests=False) == is_hung


def test_server_that_serves_one_of_many_requests_is_not_hung():
    async def handle_request(request):
        await (request.reader.read() if request.index else request.stream_tokens(0, 0.02))

    detector, states = HangDetector(stall_s=0.3), []
    with run_mock_server(handle_request) as server:
        records = send_round(
            server.url,
            make_round(7, 3, osl=80),
            timeouts={"stall_s": 0.3},
            hang_detector=detector,
            check=lambda: states.append(detector.is_hung),
        )
    assert (len(records.successful_rows), len(records.errors)) == (1, 6)
    assert set(states) == {False}


def test_hang_ends_the_case_and_the_next_case_gets_a_new_server(project):
    benchmark = {"timeouts": {"stall_s": 0.2, "case_s": 60}}
    project.write_recipe(
        "chat",
        benchmark=benchmark,
        env={"SCRIPTED_STALL_AFTER": "7"},
        llm_api_options={"max_batch_size": 32},
    )
    overrides_by_name = {
        "repeats": {"num_requests": 2, "repeats": 100},
        "open-loop": {"num_requests": 500, "rate": 20, "warmup": 1},
        "passes": {"num_requests": 2, "timeouts.stall_s": 60},
    }
    entries = [
        {"recipe": "chat", "name": name, "overrides": overrides}
        for name, overrides in overrides_by_name.items()
    ]
    project.write_file("list.yml", entries)
    project.run_pytest_in_process()

    rows = project.read_summary_rows()
    assert project.read_statuses() == {"repeats": "error", "open-loop": "error", "passes": "ok"}
    for name in ("repeats", "open-loop"):
        assert f"The embedded engine {HANG_REASON}" in rows[name]["reason"]
    assert int(rows["repeats"]["requests_failed"]) < 20
    assert len(project.read_events("start")) == 3


def test_tuning_stops_when_an_external_server_hangs(project):
    async def handle_request(request):
        await (request.stream_tokens() if request.index < 6 else request.reader.read())

    project.write_recipe(
        "chat",
        benchmark={"num_requests": 100, "slo": {"e2e_ms": 999}, "timeouts": {"stall_s": 0.2}},
    )
    with run_mock_server(handle_request) as server:
        project.run_recipebench_in_process("tune", "--recipe", "chat", "--url", server.url)
    (row,) = project.read_summary_rows().values()
    assert f"The server {HANG_REASON}" in row["reason"]
