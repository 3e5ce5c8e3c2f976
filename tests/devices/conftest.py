import pytest
from fake_devices import FakeDrivers


@pytest.fixture
def drivers(monkeypatch, tmp_path):
    return FakeDrivers(monkeypatch, tmp_path)
