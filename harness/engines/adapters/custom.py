"""Any OpenAI-compatible server, whose whole command is a line of `recipebench_engines`."""

from harness.engines.adapter import EngineAdapter, LaunchConfig, LaunchTarget, StatusFetcher
from harness.engines.translation import (
    Flags,
    UnsupportedOptionError,
    apply_rules,
    format_arguments,
    parse_native_flags,
)
from harness.planning.capabilities import EngineCapabilities
from harness.planning.plan import Plan

_MODEL_PLACEHOLDER = "<model>"
_GPU_COUNT_PLACEHOLDER = "<num_gpus>"


class CustomAdapter(EngineAdapter):
    capabilities = EngineCapabilities(applies_plan=False)
    default_command = ()
    install_hint = "Check its command in recipebench_engines."
    reads_model_name = True

    def __init__(self, name: str) -> None:
        self.name = name

    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        recipe, (executable, *template) = plan.recipe, target.command_prefix

        def check_gpu_count(_: int) -> Flags:
            has_placeholder = any(_GPU_COUNT_PLACEHOLDER in argument for argument in template)
            # Without the option, the count comes from scenario.num_gpus, which a lease enforces.
            if recipe.llm_api_options.tensor_parallel_size and not has_placeholder:
                raise UnsupportedOptionError(f"its command has no {_GPU_COUNT_PLACEHOLDER}")
            return {}

        rules = {"tensor_parallel_size": check_gpu_count}
        flags, notes = apply_rules(plan, target.accelerator, rules, parse_native_flags(plan))
        template = [text.replace(_GPU_COUNT_PLACEHOLDER, str(recipe.num_gpus)) for text in template]
        arguments = [text.replace(_MODEL_PLACEHOLDER, recipe.scenario.model) for text in template]
        command = (executable, *arguments, *format_arguments(plan, flags))
        return LaunchConfig(self.name, command, recipe.num_gpus, notes=tuple(notes))

    def is_healthy(self, fetch_status: StatusFetcher) -> bool:
        """Use the first route that exists. The first request reports a rejected API key."""
        statuses = map(fetch_status, ("/health", "/v1/models"))
        return next((status for status in statuses if status != 404), 200) in (200, 401, 403)
