"""What a sampler may see of a model, and how it finds the one that is being trained."""

import gc
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.model.slots import Slots
from twinkle_mcore.runtime.hub import hub_name


@dataclass(frozen=True, eq=False)
class Policy:
    model_id: str
    folder: Path
    tokenizer_id: str | os.PathLike[str]
    backbone: Backbone
    slots: Slots
    trainable: bool

    def is_named(self, model_id: str, folder: Path) -> bool:
        return hub_name(model_id) == hub_name(self.model_id) or folder.resolve() == self.folder.resolve()


POLICIES: weakref.WeakKeyDictionary[object, Policy] = weakref.WeakKeyDictionary()
"""By model, for as long as the program holds it."""


def trained_policies(model_id: str, folder: Path) -> list[Policy]:
    def matching() -> list[Policy]:
        return [policy for policy in POLICIES.values() if policy.trainable and policy.is_named(model_id, folder)]

    if len(matching()) > 1:
        gc.collect()  # A model that was dropped may linger in a reference cycle.
    return matching()


def several_trainers(count: int, model_id: str) -> RuntimeError:
    return RuntimeError(
        f"{count} trainable models have the id {model_id}. Say which one to sample from with "
        "CheckpointEngineManager(model, sampler), or make the others with requires_grad=False."
    )
