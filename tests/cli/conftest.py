import sys

import pytest


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path_factory):
    """The real library, kept from the network and from the user's home folder."""
    home = str(tmp_path_factory.mktemp("wandb"))
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    for name, value in (settings | dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), home)).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
