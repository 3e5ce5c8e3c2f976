"""The checks and decisions that precede a server start, for runs, `plan` and `serve` alike."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from harness.devices.inventory import infer_device_kind
from harness.devices.machine import Machine
from harness.engines.adapter import LaunchConfig
from harness.engines.external import attach_server
from harness.engines.launch import build_launch_config
from harness.engines.mismatches import find_config_mismatches
from harness.engines.registry import get_adapter
from harness.engines.server import Server
from harness.errors import CaseSkippedError, InputError
from harness.input_validation import validate_recipe
from harness.models.hub import read_context_length
from harness.models.references import get_model_reference
from harness.planning.plan import Plan
from harness.planning.planner import build_plan
from harness.results.history import History
from harness.sizing.overrides import MemorySize
from harness.sizing.prediction import predict_memory_size
from harness.spec.benchmark import MAX_RESTARTS
from harness.spec.case import Case
from harness.spec.gpus import normalize_gpu_name
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings
from harness.workload.context_limit import ContextLimit
from harness.workload.generator import WorkloadGenerator, generate_prompt_seed, should_send_text
from harness.workload.lengths import check_case_lengths, read_context_limit
from harness.workload.schedule import check_schedule


@dataclass(frozen=True)
class _BaseCase:
    case: Case
    accepts_token_ids: bool
    default_prompt_seed: int | None = field(default=None, kw_only=True)
    sample_count: int = field(default=1 + MAX_RESTARTS, kw_only=True)

    @cached_property
    def workload(self) -> WorkloadGenerator:
        """Lazy, because it loads the tokenizer and dataset, and pending cases are prepared too."""
        return WorkloadGenerator(
            self.case.recipe,
            accepts_token_ids=self.accepts_token_ids,
            default_prompt_seed=self.default_prompt_seed,
            sample_count=self.sample_count,
        )


@dataclass(frozen=True)
class ManagedCase(_BaseCase):
    plan: Plan
    launch_config: LaunchConfig


@dataclass(frozen=True)
class ExternalCase(_BaseCase):
    server: Server


PreparedCase = ManagedCase | ExternalCase


def plan_case(
    case: Case, settings: Settings, accelerator: str | None, context_limit: int | None = None
) -> Plan:
    recipe = case.recipe
    validate_recipe(recipe, settings)
    capabilities = get_adapter(recipe.engine, settings).capabilities
    should_send_text(recipe, capabilities.accepts_token_ids, ())  # Rejects `prompts: ids`.
    limit = ContextLimit(context_limit, recipe.scenario.model) if context_limit else None
    if recipe.benchmark.dataset and not limit:
        with suppress(InputError):  # An offline plan works without the model's config.
            limit = read_context_limit(recipe)
    distributions = check_case_lengths(case, limit)
    check_schedule(recipe)
    return build_plan(recipe, distributions, capabilities, accelerator, context_limit=context_limit)


def prepare_case_offline(case: Case, settings: Settings, accelerator: str | None) -> ManagedCase:
    """Prepare without the model, engine or machine. The plan's coverage errors are not raised."""
    plan = plan_case(case, settings, accelerator)
    config = build_launch_config(plan, settings, accelerator, case.build, probe=False)
    return ManagedCase(case, plan.capabilities.accepts_token_ids, plan, config)


def prepare_managed_case(case: Case, settings: Settings, machine: Machine) -> ManagedCase:
    """Raise CaseSkippedError if the machine has other GPUs, or too few."""
    recipe = case.recipe
    _require_hardware(recipe, machine)
    context_limit = read_context_length(get_model_reference(recipe))
    plan = plan_case(case, settings, machine.accelerator, context_limit)
    plan.check_coverage()
    config = build_launch_config(plan, settings, machine.accelerator, case.build)
    return ManagedCase(case, plan.capabilities.accepts_token_ids, plan, config)


def check_case_memory(
    prepared_case: ManagedCase, settings: Settings, machine: Machine, history: History
) -> MemorySize | None:
    """Return the predicted size, or raise CaseSkippedError. Too slow to run for pending cases."""
    config, recipe = prepared_case.launch_config, prepared_case.case.recipe
    device = machine.describe_hardware(config.num_gpus)
    measured_gib = history.find_measured_memory_gib(recipe, device)
    return predict_memory_size(prepared_case.plan, machine, settings, measured_gib, config.version)


def prepare_external_case(case: Case, url: str) -> ExternalCase:
    server = attach_server(url, case.recipe)
    check_case_lengths(case, None)
    check_schedule(case.recipe)
    accepts_token_ids = server.adapter.capabilities.accepts_token_ids
    return ExternalCase(case, accepts_token_ids, server, default_prompt_seed=generate_prompt_seed())


def collect_notes(prepared_case: PreparedCase, server: Server | None = None) -> tuple[str, ...]:
    """Return the notes of planning, of option translation and of the started `server`."""
    if isinstance(prepared_case, ExternalCase):
        return prepared_case.server.notes
    notes = (*prepared_case.plan.notes, *prepared_case.launch_config.notes)
    if server is None:
        return notes
    mismatches = find_config_mismatches(prepared_case.plan, server.reported_config)
    return (*notes, *mismatches, *server.notes)


def select_accelerator(
    recipe: Recipe, settings: Settings, local_accelerator: str | None = None
) -> str | None:
    """Return the device kind to plan `recipe` for offline, or None for the CPU."""
    if recipe.scenario.gpu:
        return infer_device_kind(recipe.scenario.gpu)
    capabilities = get_adapter(recipe.engine, settings).capabilities
    if local_accelerator or not capabilities.targets_gpus:
        return local_accelerator
    return "hpu" if recipe.buckets and capabilities.supports_gaudi else "cuda"


def _require_hardware(recipe: Recipe, machine: Machine) -> None:
    gpu, hardware = recipe.scenario.gpu, machine.describe_hardware(len(machine.devices))
    gpu_names = {normalize_gpu_name(device.name) for device in machine.devices}
    if gpu and normalize_gpu_name(gpu) not in gpu_names:
        raise CaseSkippedError(f"The recipe is for {gpu}, and this machine has {hardware}.")
    if recipe.num_gpus > max(1, len(machine.devices)):
        raise CaseSkippedError(
            f"The recipe needs {recipe.num_gpus} GPUs, and this machine has {hardware}."
        )
