import pytest

from tierline.engine.speculation.estimates import Prices, StepCosts


@pytest.fixture
def free_drafts(monkeypatch):
    """Every guess is run, so that no test depends on how long steps take."""
    monkeypatch.setattr(StepCosts, "prices", lambda _, count: Prices(count, 1e15, 1, 1e15))
