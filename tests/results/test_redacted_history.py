"""Redaction must not affect comparisons with stored runs."""

import re

import pytest
from nightly import NightlyProject, make_case

from harness.devices.machine import Machine
from harness.redaction.values import redact_recipe
from harness.result_builder import CaseState, build_result
from harness.results.evaluation import evaluate_result
from harness.results.history import History
from harness.results.series import compute_setup_key
from harness.spec.lists import ListOptions, read_list
from harness.spec.settings import Settings


# Stored histories have these keys. They were computed at commit e08d457: never update them.
@pytest.mark.parametrize(
    ("overrides", "series", "setup"),
    [
        ("{}", "51ccd5832acdba21", "f7c68e987cfadb66"),
        ("{env.MY_MODE: fast, env.REDIS_PASS: 12345678}", "b1b56bb31e30b231", "aa1a27932811140c"),
        (
            "{env.HF_TOKEN: abcdefgh, env.COPY: x-abcdefgh-inherited-token-client-key}",
            "015f51ff2d8343da",
            "b68bfb6bd50f9448",
        ),
        ("{env.PROXY: 'http://me:pw@host/?a=b'}", "45cf437be4e64665", "b8067d829cebc56b"),
        (
            "{engine_options.vllm: {api-key: [one, two], seed_key: 7, "
            "hf_overrides: {eos_token: x}}}",
            "0b1433bcc49080e1",
            "3c844e9d02835769",
        ),
        (
            "{llm_api_options: {moe_config: {backend: CUTLASS}, env_overrides: {A: b}}}",
            "29ad1b4a93201cf5",
            "13108b14cec3456b",
        ),
    ],
)
@pytest.mark.parametrize("public_names", ["[]", "[MY_MODE, HF_TOKEN, A]"])
def test_series_and_setup_keys_are_stable(
    tmp_path, monkeypatch, overrides, series, setup, public_names
):
    monkeypatch.setenv("HF_TOKEN", "inherited-token")
    monkeypatch.setenv("RECIPEBENCH_API_KEY", "client-key")
    scenario = "{model: acme/tiny, target_isl: 8, target_osl: 8, target_concurrency: 1}"
    (tmp_path / "a.yaml").write_text(f"scenario: {scenario}\npublic_names: {public_names}")
    (tmp_path / "list.yml").write_text(f"- {{recipe: a, overrides: {overrides}}}")
    (case,) = read_list(tmp_path / "list.yml", Settings(tmp_path), ListOptions())
    result = build_result(CaseState(case, Machine("host", "CPU", 1, 1)))
    result = evaluate_result(result.replace(device="NVIDIA H100"), case, History())
    assert (result.series, result.setup, result.experiment) == (series, setup, False)


def test_an_older_plain_value_equals_its_digest_and_a_new_value_is_a_change(tmp_path):
    nightly = NightlyProject(tmp_path)

    def get_changes(mode, **sections):
        case = make_case(env={"MY_MODE": mode}, **sections)
        return nightly.run_case(
            case=case, recipe=redact_recipe(case.recipe.dump_resolved())
        ).changes

    nightly.run_case(case=(older_case := make_case(env={"MY_MODE": "fast"})))
    assert nightly.open_history().records[0].entry.setup == compute_setup_key(older_case.recipe)
    assert get_changes("fast") == ()
    assert get_changes("fast", public_names=["MY_MODE"]) == ()
    (change,) = get_changes("slow")
    assert re.fullmatch(r"env\.MY_MODE: \*\*\*\w{4} -> \*\*\*\w{4}", change)
