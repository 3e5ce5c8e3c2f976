import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_every_dependency_but_torch_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    versions = {canonicalize_name(line.split("==")[0]): line.split("==")[1] for line in lines}
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = (
        config["project"]["dependencies"] + config["project"]["optional-dependencies"]["dev"]
    )
    for requirement in map(Requirement, requirements + config["build-system"]["requires"]):
        if requirement.name != "torch":
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier
