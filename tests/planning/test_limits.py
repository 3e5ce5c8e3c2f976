import pytest
from planned import join_notes, make_test_plan

from harness.errors import InputError


def get_limits(plan):
    return plan.max_batch_size, plan.max_num_tokens, plan.max_seq_len


def test_configured_limits_are_unchanged_and_explicit():
    options = {"max_num_seqs": 12, "max_num_batched_tokens": 300, "max_model_len": 700}
    plan = make_test_plan(engine="vllm", options=options)
    assert get_limits(plan) == (12, 300, 700)
    assert plan.explicit_limit_names == {"max_batch_size", "max_num_tokens", "max_seq_len"}


def test_a_sweep_on_the_embedded_engine_shares_its_limits_and_graphs():
    plans = [make_test_plan(isl=isl, concurrency=n) for isl in (64, 128, 900) for n in (1, 8, 32)]
    assert len({(get_limits(plan), plan.graphs) for plan in plans}) == 1


@pytest.mark.parametrize("engine", ["vllm", "trtllm", "sglang"])
def test_only_the_context_is_explicit_while_the_default_limits_suffice(engine):
    assert make_test_plan(engine=engine, concurrency=256).explicit_limit_names == {"max_seq_len"}


def test_a_limit_is_explicit_if_the_default_may_be_too_low():
    plan = make_test_plan(engine="vllm", concurrency=3000)
    assert {"max_batch_size", "max_num_tokens"} <= plan.explicit_limit_names
    assert 3000 <= plan.max_batch_size <= plan.max_num_tokens
    assert (
        "max_batch_size"
        in make_test_plan(None, engine="vllm", concurrency=200).explicit_limit_names
    )
    assert "max_batch_size" in make_test_plan(None, engine="llamacpp").explicit_limit_names
    speculation = {"speculative_config": {"max_draft_len": 3}}
    assert make_test_plan(engine="sglang", concurrency=64, options=speculation).max_batch_size == 64


def test_a_planned_batch_limit_for_an_open_loop_is_noted():
    assert "At most 64 requests" in join_notes(make_test_plan(benchmark={"rate": 5}))
    assert "At most" not in join_notes(make_test_plan(benchmark={"rate": 5}, engine="vllm"))


def test_the_budget_grows_to_hold_a_prompt_that_is_not_chunked():
    plan = make_test_plan(engine="trtllm", isl=20000)
    assert plan.max_num_tokens >= 20000
    assert "max_num_tokens" in plan.explicit_limit_names
    assert not plan.coverage_errors


@pytest.mark.parametrize(
    ("sequence", "context"), [(100, 1024), (2048, 2048), (2049, 4096), (40000, 40960)]
)
def test_the_default_context_is_a_common_model_context_length(sequence, context):
    assert make_test_plan(isl=sequence - 32).max_seq_len == context


def test_the_default_context_is_capped_at_the_context_limit():
    assert make_test_plan(context_limit=512).max_seq_len == 512


@pytest.mark.parametrize("prompt_format", [{"endpoint": "chat"}, {"prompts": "text"}])
def test_text_prompts_reserve_tokens_for_server_overhead(prompt_format):
    plan = make_test_plan(isl=992, benchmark=prompt_format, buckets={})
    assert plan.max_seq_len > 1024
    assert min(bucket.seq_len for bucket in plan.buckets.prompt) > 992


def test_a_context_too_short_for_a_chat_template_is_noted():
    plan = make_test_plan(benchmark={"endpoint": "chat"}, options={"max_seq_len": 170})
    assert not plan.coverage_errors
    assert "leaves 10 tokens" in join_notes(plan)


def test_a_workload_longer_than_the_context_is_rejected():
    make_test_plan(options={"max_seq_len": 160}).check_coverage()
    with pytest.raises(InputError, match=r"160 tokens, but max_seq_len is 159"):
        make_test_plan(options={"max_seq_len": 159}).check_coverage()


def test_sglang_gets_its_extra_context_tokens():
    assert make_test_plan(engine="sglang", isl=1024, osl=1024).max_seq_len > 2048
    assert make_test_plan(engine="sglang", isl=1020, osl=1).max_seq_len > 1024
    make_test_plan(engine="sglang", options={"max_seq_len": 162}).check_coverage()
    with pytest.raises(InputError, match=r"sglang needs 2 more.*max_seq_len to 162"):
        make_test_plan(engine="sglang", options={"max_seq_len": 161}).check_coverage()


def test_a_prompt_over_the_budget_is_rejected_only_if_it_is_not_chunked():
    make_test_plan(options={"max_num_tokens": 100}).check_coverage()
    for plan in (
        make_test_plan(options={"max_num_tokens": 100, "enable_chunked_prefill": False}),
        make_test_plan(options={"max_num_tokens": 100}, engine="trtllm"),
    ):
        with pytest.raises(InputError, match="max_num_tokens to 135"):
            plan.check_coverage()


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "embedded"])
def test_the_default_budget_admits_an_unchunked_prompt_beside_running_requests(engine):
    options = {"enable_chunked_prefill": False, "max_seq_len": 8200}
    plan = make_test_plan(engine=engine, isl=8192, osl=8, concurrency=32, options=options)
    assert (plan.explicit_limits["max_num_tokens"], plan.notes) == (16384, ())


@pytest.mark.parametrize(("budget", "running_count"), [(8192, 1), (8222, 31), (8223, None)])
def test_a_budget_that_blocks_unchunked_prompts_is_noted(budget, running_count):
    plan = make_test_plan(
        engine="trtllm", isl=8192, concurrency=32, options={"max_num_tokens": budget}
    )
    expected_note = (
        f"With unchunked prompts of 8192 tokens, max_num_tokens {budget} lets {running_count} of "
        "32 concurrent requests run. Raise llm_api_options.max_num_tokens to 8223."
    )
    assert list(plan.notes) == ([expected_note] if running_count else [])


def test_trtllm_runs_one_batch_for_each_pipeline_stage():
    options = {"pipeline_parallel_size": 2, "max_batch_size": 32}
    assert not make_test_plan(engine="trtllm", concurrency=64, options=options).notes
    assert "64 of 65" in join_notes(
        make_test_plan(engine="trtllm", concurrency=65, options=options)
    )


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_pinned_limits_reproduce_a_pipeline_parallel_plan(engine):
    options = {"pipeline_parallel_size": 2}
    plan = make_test_plan(engine=engine, options=options | {"max_batch_size": 32})
    assert get_limits(
        make_test_plan(engine=engine, options=options | plan.limit_options)
    ) == get_limits(plan)


def test_vllms_batch_limit_is_clamped_to_its_budget():
    plan = make_test_plan(engine="vllm", options={"max_batch_size": 2048, "max_num_tokens": 1088})
    assert get_limits(plan)[:2] == (1088, 1088)
    assert "lowered from 2048 to 1088" in join_notes(plan)
    flags = {"vllm": {"max-num-seqs": 2048}}
    plan = make_test_plan(engine="vllm", options={"max_num_tokens": 1088}, engine_options=flags)
    with pytest.raises(InputError, match=r"Lower engine_options\.vllm\.max-num-seqs to 1088"):
        plan.check_coverage()


def test_vllms_context_must_fit_an_unchunked_budget():
    options = {"enable_chunked_prefill": False, "max_num_tokens": 600}
    plan = make_test_plan(engine="vllm", options=options)
    assert (plan.max_seq_len, plan.coverage_errors) == (600, ())
    with pytest.raises(InputError, match=r"at least max_seq_len 2304.*max_num_tokens to 2304"):
        make_test_plan(engine="vllm", options=options | {"max_seq_len": 2304}).check_coverage()


def test_attention_data_parallelism_divides_the_batch_among_ranks():
    options = {"tensor_parallel_size": 8, "enable_attention_dp": True, "max_batch_size": 8}
    assert not make_test_plan(engine="trtllm", concurrency=64, options=options).notes
    assert "8 of 9" in join_notes(make_test_plan(engine="trtllm", concurrency=65, options=options))


def test_draft_tokens_count_against_the_budget():
    options = {"speculative_config": {"max_draft_len": 3}, "max_num_tokens": 130}
    plan = make_test_plan(engine="trtllm", options=options | {"max_batch_size": 64})
    assert plan.graphs.sizes[-1] == 32


@pytest.mark.parametrize(
    ("draft_count", "message"),
    [("many", "non-negative integer"), (-1, "non-negative integer"), (200, "at least 201")],
)
def test_invalid_draft_token_counts_are_rejected(draft_count, message):
    options = {"speculative_config": {"max_draft_len": draft_count}, "max_num_tokens": 130}
    with pytest.raises(InputError, match=message):
        make_test_plan(engine="trtllm", options=options)
