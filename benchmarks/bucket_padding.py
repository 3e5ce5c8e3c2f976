"""Prompt padding of `fitted` buckets against as many powers of two, and the planning time.

Usage: python benchmarks/bucket_padding.py [TRACE ...]
"""

import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

from harness.engines.registry import get_adapter
from harness.planning.bucket_optimizer import compute_padding_fraction
from harness.planning.plan import GAUDI_BLOCK_SIZE
from harness.planning.planner import build_plan
from harness.spec.recipe import Recipe
from harness.spec.settings import Settings
from harness.workload.lengths import compute_length_distributions


def make_recipe(isl, benchmark, concurrency=32, **sections):
    scenario = {"target_isl": isl, "target_osl": 256, "target_concurrency": concurrency}
    return Recipe.model_validate(
        {"scenario": {"model": "any", **scenario}, "benchmark": benchmark, **sections}
    )


def make_plan(recipe, lengths, accelerator):
    capabilities = get_adapter(recipe.engine, Settings()).capabilities
    return build_plan(recipe, lengths, capabilities, accelerator)


def format_overhead(padding_fraction):
    """Format the padding tokens per unpadded token."""
    return f"{padding_fraction / (1 - padding_fraction):.1%}"


def compare_padding(name, isl, benchmark):
    lengths = compute_length_distributions(make_recipe(isl, benchmark))
    # Only the powers of two that some prompt uses are counted, and no prompt is chunked.
    sizes = {max(GAUDI_BLOCK_SIZE, 1 << int(n - 1).bit_length()) for n in lengths.isl.lengths}
    options = {"max_num_tokens": max(sizes), "max_batch_size": 1}
    recipe = make_recipe(isl, benchmark, buckets={"max_count": len(sizes)}, llm_api_options=options)
    fractions = [compute_padding_fraction(lengths.isl, tuple(sorted(sizes)))]
    for accelerator in ("cuda", "hpu"):
        fractions.append(make_plan(recipe, lengths, accelerator).expected_padding.prompt)
    print(f"| {name} | {len(sizes)} | {' | '.join(map(format_overhead, fractions))} |")


def time_planning(isl, concurrency):
    recipe = make_recipe(isl, {"isl_stdev": isl / 5, "osl_stdev": 50}, concurrency, buckets={})
    lengths = compute_length_distributions(recipe)
    for accelerator in ("cuda", "hpu"):
        times_s = timeit.repeat(partial(make_plan, recipe, lengths, accelerator), number=1)
        print(
            f"Planning ISL {isl} at concurrency {concurrency} for {accelerator}: "
            f"{statistics.median(times_s) * 1000:.0f} ms"
        )


if __name__ == "__main__":
    print("| Prompt lengths | Buckets | Powers of two | `fitted` | `fitted` on Gaudi |")
    print("|---|---|---|---|---|")
    compare_padding("normal(1024, 200)", 1024, {"isl_stdev": 200})
    compare_padding("uniform 100 to 8000", None, {"isl_range": [100, 8000]})
    for trace in map(Path, sys.argv[1:]):
        compare_padding(trace.name, None, {"trace": trace})
    print()
    time_planning(1024, 32)
    time_planning(131072, 4096)
