import pytest

from twinkle_mcore.model.policy import POLICIES


@pytest.fixture(autouse=True)
def _no_earlier_trainers():
    """Other tests' fixtures hold models of the same folders, which a sampler would follow."""
    POLICIES.clear()
