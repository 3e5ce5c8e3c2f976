"""Metrics measured against live servers, for bugs reported in other benchmark tools."""

import asyncio
import csv
import json
import resource
import time
from pathlib import Path

import numpy as np
import pytest
from projects import wait_until
from pytest import approx  # noqa: PT013
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from wire import (
    LAST_CHUNK,
    STREAM_HEADERS,
    encode_chunk,
    encode_token,
    evaluate_records,
    make_recipe,
    make_round,
    run_mock_server,
    send_round,
)

from harness.errors import InputError
from harness.load.records import compute_latencies_ms
from harness.measurement.validation import count_added_tokens
from harness.workload.generator import WorkloadGenerator


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model directory with a byte-level BPE tokenizer trained on Python's json package."""
    model_directory = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train([str(path) for path in Path(json.__file__).parent.glob("*.py")], trainer)
    tokenizer.save(str(model_directory / "tokenizer.json"))
    (model_directory / "config.json").write_text(
        json.dumps({"vocab_size": tokenizer.get_vocab_size()})
    )
    return str(model_directory)


def make_token_counting_handler(model, extra=0):
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")

    async def handle_request(request):
        prompt = request.body["prompt"]
        ids = tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        await request.stream_tokens(prompt=len(ids) + extra)

    return handle_request


def run_throughput_command(cli, url, model, *flags):
    result = cli("throughput", "--url", url, "--model", model, "--isl", 16, "--out", "out", *flags)
    with Path("out/latest/summary.csv").open() as file:
        (row,) = csv.DictReader(file)
    return result, row


def test_text_prompts_keep_their_length(model):
    generator = WorkloadGenerator(
        make_recipe(model, 4000, 16, num_requests=100), accepts_token_ids=False
    )
    with run_mock_server(make_token_counting_handler(model)) as server:
        metrics, errors = evaluate_records(send_round(server.url, generator.build_round(0)))
    assert (metrics["requests_ok"], metrics["isl_min"], metrics["isl_max"]) == (100, 4000, 4000)
    assert not [error for error in errors if "input tokens" in error]


def test_input_length_mismatch_is_reported(model):
    generator = WorkloadGenerator(
        make_recipe(model, 400, 2, num_requests=2), accepts_token_ids=True
    )
    with run_mock_server(
        lambda request: request.stream_tokens(prompt=int(len(request.body["prompt"]) * 1.03))
    ) as server:
        added_tokens = count_added_tokens(send_round(server.url, generator.build_probe()))
        _, errors = evaluate_records(send_round(server.url, generator.build_round(0)), added_tokens)
    assert "such as 412 for" in errors[0]


@pytest.mark.parametrize("accepts_token_ids", [True, False])
@pytest.mark.parametrize(
    ("settings", "bounds"), [({}, (1024, 1024)), ({"isl_range": (9, 11)}, (9, 11))]
)
def test_lengths_are_equal_for_ids_and_text(model, accepts_token_ids, settings, bounds):
    generator = WorkloadGenerator(
        make_recipe(model, 1024, 1, num_requests=30, **settings),
        accepts_token_ids=accepts_token_ids,
    )
    with run_mock_server(make_token_counting_handler(model)) as server:
        metrics, _ = evaluate_records(send_round(server.url, generator.build_round(0)))
    assert (metrics["isl_min"], metrics["isl_max"]) == bounds
    assert metrics["isl_mean"] == approx(np.mean(bounds), abs=0.5)


def test_osl_is_sent_without_a_tokenizer_and_one_token_output_is_invalid(tmp_path):
    async def stream_one_token(request):
        requested_tokens.append(request.body["max_tokens"])
        request.body["max_tokens"] = 1
        await request.stream_tokens()

    requested_tokens = []
    (tmp_path / "config.json").write_text('{"vocab_size": 32000}')
    generator = WorkloadGenerator(
        make_recipe(str(tmp_path), 8, 1024, num_requests=3), accepts_token_ids=True
    )
    with run_mock_server(stream_one_token) as server:
        _, errors = evaluate_records(send_round(server.url, generator.build_round(0)))
    assert requested_tokens == [1024] * 3
    assert "such as 1 for 1024" in errors[0]


@pytest.mark.parametrize("success_count", [0, 3])
def test_empty_responses_fail_the_command(cli, model, success_count):
    async def handle_request(request):
        await (
            request.stream_tokens()
            if request.index < success_count
            else request.write_bytes(STREAM_HEADERS + LAST_CHUNK)
        )

    with run_mock_server(handle_request) as server:
        result, row = run_throughput_command(cli, server.url, model, "--osl", 4, "--concurrency", 2)
    assert result.code != 0
    assert row["status"] == ("invalid" if success_count else "error")
    assert "no tokens" in row["reason"]
    assert (row["ttft_ms_p50"], row["output_tok_s"]) == ("", "")


@pytest.mark.parametrize("sends_pings", [False, True])
def test_slow_stream_finishes_and_stalled_stream_times_out(sends_pings):
    async def handle_request(request):
        if request.body["prompt"][0] == 0:
            return await request.stream_tokens(0.2, 0.2)
        await request.write_bytes(STREAM_HEADERS + encode_token())
        while not request.reader.at_eof():
            await request.write_bytes(encode_chunk(b": ping\n\n") * sends_pings)
            await asyncio.sleep(0.02)
        return None

    with run_mock_server(handle_request) as server:
        records = send_round(server.url, make_round(2, 2, osl=8), timeouts={"stall_s": 0.8})
        wait_until(lambda: server.in_flight == 0, timeout_s=10)  # The stalled one was closed.
    assert records.successful_rows["request"].tolist() == [0]
    assert records.errors == {1: "timeout: no token for 0.8 s (timeouts.stall_s)"}


@pytest.mark.parametrize("concurrency", [256, 2000])
@pytest.mark.timing
def test_concurrency_is_not_capped_by_the_pool_or_soft_file_limit(metronome, concurrency):
    url, limits = metronome(1000, 1), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        metrics, _ = evaluate_records(send_round(url, make_round(concurrency, concurrency, osl=1)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (metrics["requests_ok"], metrics["concurrency_max"]) == (concurrency, concurrency)
    assert 1 <= metrics["duration_s"] < 2


def test_hard_file_limit_rejects_the_round_before_sending(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with (
        run_mock_server() as server,
        pytest.raises(InputError, match=r"concurrency of 2000.*ulimit -Hn"),
    ):
        send_round(server.url, make_round(2000, 2000))
    assert not server.requests


@pytest.mark.parametrize("rate", [None, 200])
@pytest.mark.timing
def test_client_stall_is_reported_as_a_client_bottleneck(metronome, rate):
    stall_times_s = iter([0.2])
    request_round = (
        make_round(140, None, due_s=lambda n: n / rate) if rate else make_round(80, 8, osl=1)
    )
    records = send_round(
        metronome(40, 2), request_round, check=lambda: time.sleep(next(stall_times_s, 0))
    )
    metrics, (error,) = evaluate_records(records)
    assert error.startswith("The client was the limit")
    assert metrics["loop_lag_ms_max"] > 190
    if rate:
        assert metrics["send_delay_ms_max"] > 190
        assert metrics["offered_request_s"] == approx(200)
        assert metrics["sent_request_s"] == approx(200, rel=0.3)


def test_prompt_generation_and_tokenization_are_not_timed():
    def count_tokens(_):
        counted_s.append(time.monotonic())
        return 1

    generated_s, counted_s = [], []
    request_round = make_round(5, due_s=lambda _: generated_s.append(time.monotonic()))
    with run_mock_server(
        lambda request: request.write_bytes(
            STREAM_HEADERS + encode_token(finish_reason="length") + LAST_CHUNK
        )
    ) as server:
        send_round(server.url, request_round, count_tokens=count_tokens)
    assert (len(generated_s), len(counted_s)) == (5, 5)
    assert max(generated_s) < server.requests[0].arrived_s
    assert min(counted_s) > server.requests[-1].arrived_s


@pytest.mark.timing
def test_wait_for_a_concurrency_slot_counts_from_the_scheduled_time(metronome):
    records = send_round(metronome(500, 1), make_round(8, 1, osl=1, due_s=lambda n: n / 10))
    metrics, errors = evaluate_records(records, slo={"e2e_ms": 1100})
    latencies = [metrics[f"{name}_ms_mean"] for name in ("e2e", "wait", "scheduled_e2e")]
    assert latencies == approx([500, 1400, 1900], rel=0.05)
    assert compute_latencies_ms(records.rows)["scheduled_e2e_ms"].max() == approx(3300, rel=0.05)
    assert (metrics["slo_attainment"], errors) == (2 / 8, [])


def test_closed_loop_has_no_schedule_metrics():
    with run_mock_server() as server:
        metrics, _ = evaluate_records(send_round(server.url, make_round(3)))
    assert metrics["requests_ok"] == 3
    assert not [name for name in metrics if name.startswith(("wait", "scheduled", "offered"))]


def test_sweep_misses_the_prefix_cache_and_a_hit_is_invalid(model):
    async def stream_with_prefix_cache(request):
        prompt = tuple(request.body["prompt"])
        prefixes = {prompt[:length] for length in range(1, len(prompt) + 1)}
        cached = len(prefixes & cache)
        cache.update(prefixes)
        await request.stream_tokens(prompt_tokens_details={"cached_tokens": cached})

    cache = set()
    with run_mock_server(stream_with_prefix_cache) as server:
        for concurrency in (1, 4, 16):
            recipe = make_recipe(model, 128, 1, concurrency, num_requests=16, repeats=3)
            generator = WorkloadGenerator(recipe, accepts_token_ids=True)
            for repeat in range(3):
                metrics, errors = evaluate_records(
                    send_round(server.url, generator.build_round(repeat))
                )
                assert metrics["cache_hit_rate"] < 0.01
                assert not [error for error in errors if "cache" in error]
        metrics, errors = evaluate_records(send_round(server.url, generator.build_round(0)))
    assert metrics["cache_hit_rate"] == 1
    assert "prefix cache" in errors[0]


@pytest.mark.timing
def test_warmup_absorbs_the_cold_start_and_is_excluded_from_metrics(cli, model):
    async def simulate_cold_start(request):
        await asyncio.sleep(0.1)
        if server.in_flight == 4 and not stalled_indices:
            stalled_indices.append(request.index)
            await asyncio.sleep(1)
        await request.stream_tokens()

    stalled_indices = []
    with run_mock_server(simulate_cold_start) as server:
        flags = "--osl", 2, "--concurrency", 4, "--num-requests", 8
        _, row = run_throughput_command(cli, server.url, model, *flags)
    prompts = [tuple(r.body["prompt"]) for r in server.requests if r.body["stream"]]
    assert (server.max_in_flight, len(set(prompts))) == (4, len(prompts))
    assert stalled_indices[0] < len(prompts) - 8
    assert (row["requests_ok"], row["output_tokens"]) == ("8", "16")
    assert float(row["ttft_ms_p99"]) < 1000
