"""Create a case's reference outputs with transformers, without starting its engine."""

import logging
import math
from datetime import UTC, datetime

from harness.correctness.identity import has_low_bit_conversion
from harness.correctness.prompts import COMPARED_TOKEN_COUNT, Prompt
from harness.correctness.references import AcceptedOutputs
from harness.correctness.responses import TOP_LOGPROB_COUNT, build_token
from harness.engines.adapter import ReportedConfig
from harness.errors import InputError
from harness.measurement import output_check
from harness.models.generation import ReferenceModel
from harness.models.references import get_model_reference
from harness.planning.step_model import get_prompt_overhead
from harness.preparation import ExternalCase, PreparedCase
from harness.results.result import Output
from harness.spec.benchmark import DEFAULT_REQUEST_COUNT

logger = logging.getLogger(__name__)


def find_skip_reason(prepared_case: PreparedCase) -> str | None:
    if has_low_bit_conversion(output_check.get_plan_inputs(prepared_case)):
        return "transformers would compute unquantized outputs, so its first run sets the reference"
    return output_check.find_exemption(prepared_case)


def generate_reference(prepared_cases: list[PreparedCase], device: str) -> AcceptedOutputs:
    """Generate the output of every prompt of `prepared_cases`, which have one model key."""
    first = prepared_cases[0]
    recipe = output_check.get_plan_inputs(first).recipe
    prompts = {prompt.id: prompt for case in prepared_cases for prompt in _predict_prompts(case)}
    if not prompts:
        raise InputError(f"{first.case.id}: {output_check.CONTEXT_TOO_SHORT}.")
    options, name = recipe.llm_api_options, recipe.scenario.model
    logger.info("Generating %d outputs of %s on %s.", len(prompts), name, device)
    # float32 is the most exact, and on many CPUs also the fastest.
    dtype = "float32" if device == "cpu" else "auto"
    model = ReferenceModel(get_model_reference(recipe), dtype, device, options.trust_remote_code)
    outputs = {prompt_id: _generate_output(model, prompt) for prompt_id, prompt in prompts.items()}
    return AcceptedOutputs(
        model=name,
        engine=output_check.get_engine_name(first),
        reason=f"Generated with {model.name}.",
        model_key=output_check.compute_model_key(first),
        created=datetime.now(UTC),
        outputs={prompt_id: output for prompt_id, output in outputs.items() if output.tokens},
    )


def _predict_prompts(prepared_case: PreparedCase) -> list[Prompt]:
    """A prompt that a run selects and this does not gets its reference from that run."""
    recipe = prepared_case.case.recipe
    server = prepared_case.server if isinstance(prepared_case, ExternalCase) else None
    limits = output_check.compute_prompt_limits(
        prepared_case,
        server.reported_config if server else ReportedConfig(),
        concurrency=recipe.concurrency or DEFAULT_REQUEST_COUNT,
        request_count=prepared_case.workload.build_round(0).request_count or DEFAULT_REQUEST_COUNT,
        added_tokens=get_prompt_overhead(output_check.get_plan_inputs(prepared_case)),
    )
    return output_check.list_prompts(prepared_case, limits)


def _generate_output(model: ReferenceModel, prompt: Prompt) -> Output:
    positions = model.generate_tokens(
        prompt.text,
        is_chat=prompt.api == "chat",
        token_count=COMPARED_TOKEN_COUNT,
        alternative_count=TOP_LOGPROB_COUNT,
    )
    tokens = []
    for token, alternatives in positions:
        if not all(math.isfinite(logprob) for _, logprob in alternatives):
            raise InputError(f"{model.name} returned log-probabilities that are not finite.")
        tokens.append(build_token(token, alternatives))
    return Output(text="".join(t.text for t in tokens), tokens=tuple(tokens), source=model.name)
