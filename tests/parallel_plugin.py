"""The pytest-xdist scheduling of `make test`, which loads this module with `-p`.

Each file runs on one worker, so its module-scoped fixtures are created once. Tests with the
`timing` marker are scheduled last, and no other test runs concurrently with one of them.
"""

import fcntl
from pathlib import Path

import psutil
import pytest
from xdist import is_xdist_worker
from xdist.scheduler import LoadGroupScheduling

MAX_WORKER_COUNT = 6
TIMING_GROUP = "timing"
# The files in each of these directories share an expensive session-scoped fixture.
SINGLE_WORKER_DIRECTORIES = ("tests/sizing/",)
# These start first, in this order, so that no worker runs a long file after the others finish.
SLOWEST_PATHS = (
    "tests/sizing/",
    "tests/reporting/test_dashboard.py",
    "tests/engines/test_real_engines.py",
    "tests/orchestration/test_slurm.py",
    "tests/plugin/",
    "tests/orchestration/",
    "tests/embedded/",
    "tests/gpu/",
    "tests/engines/",
    "tests/load/",
)


class FileScheduling(LoadGroupScheduling):
    def _split_scope(self, nodeid):
        if nodeid.endswith(f"@{TIMING_GROUP}"):
            return TIMING_GROUP
        for directory in SINGLE_WORKER_DIRECTORIES:
            if nodeid.startswith(directory):
                return directory
        return nodeid.partition("::")[0]


def get_sort_key(item):
    indexes = (index for index, path in enumerate(SLOWEST_PATHS) if item.nodeid.startswith(path))
    return bool(item.get_closest_marker("timing")), next(indexes, len(SLOWEST_PATHS))


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers():
    """One more worker than CPUs, because many tests wait for a subprocess or a timeout."""
    return min(len(psutil.Process().cpu_affinity()) + 1, MAX_WORKER_COUNT)


def pytest_xdist_make_scheduler(config, log):
    return FileScheduling(config, log)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("timing"):
            item.add_marker(pytest.mark.xdist_group(TIMING_GROUP))
    result = yield
    items.sort(key=get_sort_key)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hold a lock from setup to teardown: exclusive for a `timing` test, otherwise shared."""
    if not is_xdist_worker(item.session):
        return (yield)
    lock_path = Path(item.config.option.basetemp).with_name("timing.lock")
    with lock_path.open("a") as lock_file:
        fcntl.flock(
            lock_file, fcntl.LOCK_EX if item.get_closest_marker("timing") else fcntl.LOCK_SH
        )
        try:
            return (yield)
        finally:
            # Closing the file would not release the lock while a forked child has the descriptor.
            fcntl.flock(lock_file, fcntl.LOCK_UN)
