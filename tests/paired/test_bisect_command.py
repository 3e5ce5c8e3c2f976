"""The `bisect` command in a regression's reason."""

import pytest

from harness.results.bisect_command import _format_range, _Provenance
from harness.results.result import EngineInfo

PLACEHOLDER = "--command 'sh <checkout>/serve.sh'"


@pytest.mark.parametrize(
    ("good", "bad", "expected_options"),
    [
        (("1", None, "a" * 40), ("1", None, "b" * 40), f"--good {'a' * 12} --bad {'b' * 12}"),
        (("1", "aaaaaaa", "a" * 40), ("1", "bbbbbbb", "b" * 40), "--good aaaaaaa --bad bbbbbbb"),
        (
            ("1", "ccccccc", "a" * 40),
            ("2", "ddddddd", "b" * 40),
            f"--repo REPOSITORY --good ccccccc --bad ddddddd {PLACEHOLDER}",
        ),
        (
            ("1.0", None, "a" * 40),
            ("1.2", None, "b" * 40),
            "--versions 1.0,1.2 --command 'envs/<commit>/bin/ENGINE'",
        ),
        (
            ("1", None, None),
            ("1", None, None),
            f"--repo REPOSITORY --good GOOD --bad BAD {PLACEHOLDER}",
        ),
    ],
)
def test_range_comes_from_what_changed(good, bad, expected_options):
    ends = (
        _Provenance(EngineInfo(version=version, commit=commit), run_commit)
        for version, commit, run_commit in (good, bad)
    )
    assert _format_range(*ends) == expected_options
