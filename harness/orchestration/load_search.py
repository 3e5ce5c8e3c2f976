"""Find the highest passing load by exponential search and geometric bisection."""

import math
from collections.abc import Callable
from itertools import chain, repeat

MIN_LOAD_FRACTION = 0.95
"""The result is at least this fraction of the highest load that may pass."""
# After any step, bisection converges within nine measurements in total. Together the steps reach
# 600 times `initial_load`. The first is small, because the recipe's load is often near the limit.
_STEP_FACTORS = (4, 16, 4.5, 2.1)
_MIN_RATE = 0.01


def find_max_passing_load(
    is_passing: Callable[[float], bool],
    is_confirmed: Callable[[float], bool],
    initial_load: float,
    max_load: float,
    is_integer: bool,
) -> float | None:
    """Return None if even the minimum load fails. A load that `is_confirmed` rejects has failed."""
    min_load = 1 if is_integer else min(_MIN_RATE, initial_load)
    factors = chain(_STEP_FACTORS, repeat(4))
    passing_load, failing_load, load = 0.0, math.inf, min(initial_load, max_load)
    while True:
        if is_passing(load):
            passing_load = load
        else:
            failing_load = load
        sufficient_load = min(max_load, MIN_LOAD_FRACTION * (failing_load - is_integer))
        if passing_load and passing_load >= sufficient_load:
            if is_confirmed(passing_load):
                return passing_load
            # The limit is probably close, so the first downward steps are small.
            passing_load, failing_load = 0, passing_load
            factors = chain([1.04, 1.1, 1.25], repeat(2))
        if failing_load <= min_load:
            return None
        if not passing_load:
            load = min(failing_load / next(factors), failing_load - is_integer)
        elif failing_load == math.inf:
            load = passing_load * next(factors)
        else:
            load = math.sqrt(passing_load * failing_load)
        load = min(max(round(load) if is_integer else float(f"{load:.3g}"), min_load), max_load)
