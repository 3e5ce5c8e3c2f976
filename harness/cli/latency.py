"""`recipebench latency`"""

from harness.cli.run_commands import build_measure_command

run_command = build_measure_command(
    "latency",
    """Measure an engine one request at a time, unless --concurrency is set.

    Example: recipebench latency --recipe smollm2-cpu --num-requests 8
    """,
)
