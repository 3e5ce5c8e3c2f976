"""`recipebench throughput`"""

from harness.cli.run_commands import build_measure_command

run_command = build_measure_command(
    "throughput",
    """Measure an engine at the recipe's concurrency.

    Example: recipebench throughput --recipe smollm2-cpu --concurrency 1,4,8
    """,
)
