"""Pair a model with the sampler that follows its weights."""

from typing import cast

from twinkle_mcore.model import TwinkleModel
from twinkle_mcore.model.policy import POLICIES, Policy
from twinkle_mcore.runtime import session
from twinkle_mcore.sampler import Sampler


class CheckpointEngineManager:
    """From now on the sampler takes this model's weights whenever they have changed, whatever the two ids are."""

    def __init__(self, model: TwinkleModel, sampler: Sampler) -> None:
        if not isinstance(model, TwinkleModel) or not isinstance(sampler, Sampler):
            kinds = f"{type(model).__name__} and {type(sampler).__name__}"
            raise TypeError(f"CheckpointEngineManager takes a model and a sampler, not {kinds}.")
        self.model, self.sampler = model, sampler
        # On a Ray driver both are handles, and the sampler's follows the model's.
        self._followed = cast(Policy, model) if session.ray_driver() else POLICIES[model]
        sampler.follow(self._followed, merge=False)

    def sync_weights(self, merge_and_sync: bool = True) -> None:
        """Send what has changed now: merged weights, or with False the base once and after that only the adapter."""
        self.sampler.follow(self._followed, merge=bool(merge_and_sync))
        self.sampler.wake_up()
