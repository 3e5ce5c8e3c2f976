"""`recipebench shapes`: hardware recommendations for a model."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from harness.cli.common import JsonOption, load_valid_recipes, open_history, print_table
from harness.cli.fit import (
    MODEL_HELP,
    KvDtypeOption,
    MaxModelLenOption,
    QuantizationOption,
    UtilizationOption,
    collect_deployment_overrides,
    resolve_model_name,
)
from harness.errors import InputError
from harness.spec.section import MAX_CONCURRENCY, MAX_TOKENS
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    from harness.orchestration.recommendations import Recommendation

_DEPLOYMENT_CONFIG_FILE = "deployment_config.json"


def run_command(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    isl: Annotated[int | None, Option(min=1, max=MAX_TOKENS, help="Input tokens.")] = None,
    osl: Annotated[int | None, Option(min=1, max=MAX_TOKENS, help="Output tokens.")] = None,
    concurrency: Annotated[
        int | None, Option(min=1, max=MAX_CONCURRENCY, help="Concurrent requests. Default: 1.")
    ] = None,
    max_model_len: MaxModelLenOption = None,
    gpu: Annotated[str | None, Option(help="Only shapes with this GPU.")] = None,
    gpu_memory_utilization: UtilizationOption = None,
    quantization: QuantizationOption = None,
    kv_cache_dtype: KvDtypeOption = None,
    catalogue: Annotated[
        Path | None, Option(metavar="FILE", help="Custom shapes, or Oracle's shape index.")
    ] = None,
    deployment_config: Annotated[
        Path | None, Option(metavar="FILE", help="Pre-defined flags for each shape.")
    ] = None,
    estimate: Annotated[
        bool, Option("--estimate", help="Ignore recipes and the model's deployment config.")
    ] = False,
    history: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Throughput results, besides reports/.")
    ] = None,
    write: Annotated[
        Path | None, Option(metavar="FILE", help="Write the first shape as a recipe.")
    ] = None,
    shape: Annotated[str | None, Option(metavar="NAME", help="Only this shape.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Recommend hardware for a model, smallest first, with the engine's flags.

    The exit status is 1 if nothing fits.

    Example: recipebench shapes Qwen/Qwen3-32B --isl 4096 --osl 512 --concurrency 32
    """
    from harness.orchestration import recommendations
    from harness.orchestration.oracle_format import to_oracle_format
    from harness.sizing.catalog import read_catalog, read_deployment_config
    from harness.sizing.shapes import BUILTIN_SHAPES, sort_shapes

    if (isl is None) != (osl is None):
        raise InputError("--isl and --osl require each other. Pass both, or --max-model-len.")
    settings = Settings.from_cwd()
    model_name = resolve_model_name(model, settings)
    load = recommendations.TargetLoad(isl, osl, concurrency or 1) if isl and osl else None
    overrides = collect_deployment_overrides(
        utilization=gpu_memory_utilization,
        max_model_len=max_model_len,
        quantization=quantization,
        kv_dtype=kv_cache_dtype,
    )
    shapes = sort_shapes(read_catalog(catalogue) if catalogue else BUILTIN_SHAPES)
    # Recipes and deployment configs set these options themselves.
    estimate = estimate or bool(overrides)
    if deployment_config and estimate:
        raise InputError("--deployment-config conflicts with --estimate and with engine options.")
    if not estimate and (default_path := Path(model_name) / _DEPLOYMENT_CONFIG_FILE).is_file():
        deployment_config = deployment_config or default_path

    shortfall, notes = None, list[str]()
    if deployment_config:
        presets = read_deployment_config(deployment_config)
        results = recommendations.recommend_from_config(presets, shapes)
        results = recommendations.filter_shapes(results, shape, gpu)
    else:
        cases = [] if estimate else list(load_valid_recipes(settings))
        shapes = recommendations.filter_shapes(shapes, shape, gpu)
        results, shortfall, notes = recommendations.recommend_shapes(
            model_name, shapes, cases, load, concurrency or 1, overrides, settings
        )
        results = results if catalogue else recommendations.drop_oversized_shapes(results)

    runs = open_history(DEFAULT_OUTPUT_DIRECTORY, history)
    throughputs = [
        recommendations.find_throughput(runs, model_name, result.shape, load) for result in results
    ]
    redacted_results = [result.redact_secrets() for result in results]
    if as_json:
        entries = list(map(to_oracle_format, redacted_results, throughputs))
        report = {"display_name": model, "recommendations": entries, "troubleshoot": shortfall}
        print(json.dumps(report, indent=2))
    elif results:
        print_table(list(map(_format_row, redacted_results, throughputs)), text_column_count=6)
    if any("trust-remote-code" in result.params for result in results):
        notes.append(recommendations.REMOTE_CODE_WARNING)
    for note in notes:
        print(f"Note: {note}", file=sys.stderr if as_json else sys.stdout)
    if not results:
        print(shortfall, file=sys.stderr)
        raise Exit(1)
    if write:
        omission_note = recommendations.write_recipe(write, results[0], model_name, load, settings)
        print(f"Wrote {write} for {results[0].name}. {omission_note}".rstrip(), file=sys.stderr)


def _format_row(result: "Recommendation", throughput: dict[str, Any] | None) -> dict[str, str]:
    template = "{output_tok_s:,.0f} tok/s ({engine}, {isl}/{osl} x {concurrency})"
    return {
        "Shape": result.name,
        "Context": f"{result.max_model_len or '-'}",
        "Requests": f"{result.concurrency or '-'}",
        "Measured": template.format(**throughput) if throughput else "-",
        "Source": result.source,
        "Flags": " ".join([*map("=".join, result.env.items()), result.params]),
    }
