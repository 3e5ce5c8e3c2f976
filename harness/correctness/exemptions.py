"""The settings under which the output is not checked, mostly because it is wrong on purpose."""

import json
import re
from collections.abc import Mapping, Sequence

from harness.spec.recipe import Recipe

_ENABLED = r"""["'=:\s]++(?!0(?![.\d])|-1|null|false|[,}\]]|$)"""
"""Follows the name of a setting whose value is not empty, 0, -1, null or false."""
_EXEMPTIONS = {
    "dummy weights": r"load.format\W+dummy",
    "forced speculative acceptance": (
        "(TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS|SGLANG_SIMULATE_ACC_LEN|spec.synth.rates"
        f"|synthetic.acceptance.(length|rates)){_ENABLED}"
    ),
    "simulated expert routing": (
        f"(ENABLE_PERFECT_ROUTER|VLLM_MOE_ROUTING_SIMULATION_STRATEGY){_ENABLED}"
    ),
    "simulated prefill": "DecodeBenchConnector",
}


def find_exemption(
    recipe: Recipe, command: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> str | None:
    """Return why the output is not checked. The server inherits `env`, and runs `command`."""
    if not recipe.output_check.enabled:
        return "output_check.enabled is false"
    if recipe.benchmark.extra_body.get("temperature", 0) is None:
        return "benchmark.extra_body removes the temperature"
    options = recipe.llm_api_options.dump_configured(), recipe.engine_options.get(recipe.engine)
    settings = json.dumps((options, recipe.env, " ".join(command)), default=str).replace("\\", "")
    # Only from their start, because a value may be any text, such as a commit message.
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    for reason, pattern in _EXEMPTIONS.items():
        if re.search(pattern, settings) or any(re.match(pattern, text) for text in variables):
            return reason
    return None
