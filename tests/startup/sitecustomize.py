"""Reduce garbage collection in every Python process of `make test`, which sets PYTHONPATH.

With the default threshold, collections during imports and at exit take a quarter of the CPU time
of a process that imports transformers. `harness.cli.main` applies the same settings.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
