import pytest


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("RANVIER_API_KEY", raising=False)
