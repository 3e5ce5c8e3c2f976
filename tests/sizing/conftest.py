import json

import pytest
from sized_models import CONFIGS, write_model

from harness.models.hub import read_config
from harness.sizing.structure import load_structures


@pytest.fixture(scope="session")
def structure_cache(tmp_path_factory):
    """A cache directory with the structures of all CONFIGS, built by one subprocess.

    Its working directory has Python files that create the file `executed` if they are imported.
    """
    directory = tmp_path_factory.mktemp("sizes")
    for name in ("novel.py", "torch.py"):
        (directory / name).write_text(f"open({str(directory / 'executed')!r}, 'w')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        patch.chdir(directory)
        models = [str(write_model(directory / name, name)) for name in CONFIGS]
        load_structures(list(map(read_config, models)))
    return directory


@pytest.fixture(autouse=True)
def _use_structure_cache(structure_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(structure_cache))


@pytest.fixture
def model(tmp_path):
    return lambda name, **overrides: str(write_model(tmp_path / name, name, **overrides))


@pytest.fixture
def as_json(cli):
    return lambda *arguments: json.loads(cli(*arguments, "--json").out)
