import logging

import datasets
import pytest

from tests.data.helpers import CHATML, write_tokenizer
from twinkle_mcore.runtime import hub
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.template import Template


@pytest.fixture(scope="session")
def chatml_folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("chatml"), CHATML, eos="<|im_end|>")


@pytest.fixture(scope="session")
def chatml(chatml_folder):
    return Template(chatml_folder)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return tmp_path / "datasets" / "twinkle_mcore"


@pytest.fixture
def new_process():
    """Forget what the hubs said: before the test, after it, and when called."""

    def forget():
        for function in (hub._resolve_remote, hub._ask_hugging_face, hub.download_modelscope_dataset):
            function.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def log():
    """The messages that the package logs during the test."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = get_logger()
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
