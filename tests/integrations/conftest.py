import gc

import pytest


@pytest.fixture(autouse=True)
def _without_full_collections(monkeypatch):
    """The trainers collect garbage in each call, which takes longer than these tests' training."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
