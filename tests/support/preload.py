"""What the process from which ranks are forked has imported."""

import gc
import importlib

import pytest  # noqa: F401

from tests.support.models import FAMILIES
from twinkle_mcore.cli import train_loop  # noqa: F401

for name in {family.removesuffix("_text") for family in FAMILIES}:
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
importlib.import_module("transformers.models.auto.tokenization_auto")
gc.freeze()  # or each rank's collector would copy every page of these modules
