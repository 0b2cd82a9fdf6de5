import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_is_imported():
    """Or each collection would walk the libraries' millions of objects."""
    gc.collect()
    gc.freeze()
