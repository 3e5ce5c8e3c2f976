"""The output check of a case: untimed requests after its rounds, to the same server."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from harness.correctness import comparison, exemptions, identity
from harness.correctness.client import CheckClient
from harness.correctness.prompts import Prompt, PromptLimits, select_prompts
from harness.correctness.responses import Response
from harness.engines.adapter import ReportedConfig
from harness.errors import InputError
from harness.load.encoding import ApiKind
from harness.measurement.measurement import Measurement
from harness.models.hub import read_text_config
from harness.models.references import get_model_reference, get_tokenizer_reference
from harness.models.tokenizer import read_chat_template
from harness.planning.engine_flags import PlanInputs
from harness.planning.plan import Plan
from harness.preparation import ExternalCase, ManagedCase, PreparedCase
from harness.results.result import OutputCheck, Outputs
from harness.spec.recipe import Recipe

CONTEXT_TOO_SHORT = "the context is too short for the check's prompts"
_MIN_CONTEXT_TOKENS = 256
"""Assumed of a server that reports no limit."""
_SPECIAL_TOKEN_COUNT = 4
"""A server adds these to text, and a case that sends token ids has not counted them."""
_MIN_CHARACTERS_PER_TOKEN = 3


class CheckResponses(NamedTuple):
    responses: Sequence[Response] = ()
    max_divergence: float = 0
    skip_reason: str = ""
    duration_s: float | None = None

    def evaluate_against(self, reference: Outputs) -> OutputCheck:
        if self.skip_reason:
            return OutputCheck(reason=self.skip_reason)
        check = comparison.evaluate_responses(self.responses, reference, self.max_divergence)
        return check.replace(duration_s=self.duration_s)


def send_check_requests(measurement: Measurement, prepared_case: PreparedCase) -> CheckResponses:
    """`measurement` has a valid sample."""
    assert measurement.sample
    server, recipe = measurement.server, prepared_case.case.recipe
    if reason := find_exemption(prepared_case):
        return CheckResponses(skip_reason=reason)
    metrics, start_s = measurement.sample.metrics, time.monotonic()
    limits = compute_prompt_limits(
        prepared_case,
        server.reported_config,
        concurrency=int(metrics["concurrency_max"]),
        request_count=int(metrics["requests_ok"]),
        added_tokens=measurement.added_tokens,
    )
    if not (prompts := list_prompts(prepared_case, limits)):
        return CheckResponses(skip_reason=CONTEXT_TOO_SHORT)
    client = CheckClient(server, limits, recipe.benchmark.timeouts.stall_s, measurement.check_abort)
    responses = client.collect_responses(prompts)
    server.check_processes()
    is_managed = isinstance(prepared_case, ManagedCase)
    config = read_text_config(get_model_reference(recipe)) if is_managed else {}
    max_divergence = identity.select_max_divergence(get_plan_inputs(prepared_case), config)
    return CheckResponses(responses, max_divergence, duration_s=time.monotonic() - start_s)


def find_exemption(prepared_case: PreparedCase) -> str | None:
    recipe = get_plan_inputs(prepared_case).recipe
    if isinstance(prepared_case, ExternalCase):
        return exemptions.find_exemption(recipe)
    config = prepared_case.launch_config
    return exemptions.find_exemption(recipe, config.command, {**os.environ, **config.env})


def get_plan_inputs(prepared_case: PreparedCase) -> PlanInputs:
    if isinstance(prepared_case, ManagedCase):
        return prepared_case.plan
    return PlanInputs(prepared_case.case.recipe, prepared_case.server.adapter.capabilities)


def get_engine_name(prepared_case: PreparedCase) -> str:
    if isinstance(prepared_case, ManagedCase):
        return prepared_case.case.recipe.engine
    return prepared_case.server.adapter.name


def compute_model_key(prepared_case: PreparedCase) -> str:
    inputs, url = get_plan_inputs(prepared_case), prepared_case.case.url
    return identity.compute_model_key(inputs, get_engine_name(prepared_case), url)


def describe_weight_difference(sides: Iterable[PreparedCase | None]) -> str:
    """Return why two sides may have different outputs, or "" if they must not."""
    first, second = (identity.describe_weights(get_plan_inputs(side)) for side in sides if side)
    return next(
        (f"the sides differ in {name}" for name in first if first[name] != second[name]), ""
    )


def list_prompts(prepared_case: PreparedCase, limits: PromptLimits) -> list[Prompt]:
    def count_tokens(text: str) -> int:
        return prepared_case.workload.count_tokens(text) or len(text) // _MIN_CHARACTERS_PER_TOKEN

    recipe = prepared_case.case.recipe
    return select_prompts(limits, count_tokens, _select_api(recipe), recipe.output_check.prompts)


def compute_prompt_limits(
    prepared_case: PreparedCase,
    reported_config: ReportedConfig,
    *,
    concurrency: int,
    request_count: int,
    added_tokens: int,
) -> PromptLimits:
    """Stay within the planned shapes, so that the server compiles nothing for the check."""
    lengths, reported = prepared_case.workload.distributions, reported_config.properties
    plan = prepared_case.plan if isinstance(prepared_case, ManagedCase) else None
    plan = plan if plan and plan.capabilities.applies_plan else None
    default_context = max(lengths.max_sequence_length + added_tokens, _MIN_CONTEXT_TOKENS)
    context = reported.get("max_seq_len") or (plan.max_seq_len if plan else default_context)
    context = min(context, reported.get("kv_cache_tokens") or context)
    chunk = reported.get("max_num_tokens") or (plan.max_num_tokens if plan else None)
    overhead, max_input = added_tokens + _SPECIAL_TOKEN_COUNT, None
    if plan and plan.buckets:
        context = min(context, max(bucket.seq_len for bucket in plan.buckets.decode))
        chunk = max(bucket.seq_len for bucket in plan.buckets.prompt)
    if chunk and not _can_split_prompts(plan):
        max_input = max(
            chunk - concurrency - overhead, lengths.isl.max_length - _SPECIAL_TOKEN_COUNT
        )
    return PromptLimits(
        concurrency=concurrency,
        request_count=request_count,
        mean_input_tokens=lengths.isl.mean,
        context_tokens=context - overhead,
        chunk_tokens=chunk,
        max_input_tokens=max_input,
    )


def _can_split_prompts(plan: Plan | None) -> bool:
    """On Gaudi, a chunk of another prompt length would need a bucket for its context."""
    is_gaudi = plan and plan.buckets and plan.buckets.gaudi_prompt_buckets
    return bool(plan and plan.uses_chunked_prefill and not is_gaudi)


def _select_api(recipe: Recipe) -> ApiKind:
    """A chat template that inserts the date would change the prompts every day."""
    if recipe.benchmark.endpoint == "chat":
        with suppress(InputError):
            if "strftime_now" in str(read_chat_template(get_tokenizer_reference(recipe))):
                return "completions"
    return recipe.benchmark.endpoint
