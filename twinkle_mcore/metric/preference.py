"""The rewards that a preference loss implies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.loss.alignment import layouts_of, numbers_by_label
from twinkle_mcore.loss.preference import DPOLoss, PreferenceLoss, check_pairs, reference_in
from twinkle_mcore.metric.means import MeanMetric
from twinkle_mcore.runtime.checks import positive


class DPOMetric(MeanMetric):
    """A sample's reward is beta times its log-prob less the reference's. `beta` defaults to that of the loss."""

    def __init__(self, beta: float | None = None, ignore_index: int = IGNORE_INDEX) -> None:
        self.beta, self.ignore_index = None if beta is None else positive("beta", beta), ignore_index
        super().__init__()

    def accumulate(self, inputs: Sequence[Mapping[str, Any]], outputs: Mapping[str, Any], **call: Any) -> None:
        loss = own if isinstance(own := call.get("loss_function"), PreferenceLoss) else DPOLoss()
        layouts = call.get("layouts") or layouts_of(inputs, self.ignore_index)
        check_pairs(len(layouts))
        scores = numbers_by_label("logps", outputs["logps"], layouts, finite=False)
        if reference := reference_in(call, len(layouts)):
            scores = list(map(np.subtract, scores, numbers_by_label(*reference, layouts, totals=True)))
        counts = np.array([layout.labels for layout in layouts]).reshape(-1, 2)
        rewards = (self.beta or loss.beta) * np.array([values.sum(dtype=float) for values in scores]).reshape(-1, 2)
        chosen, rejected = (rewards / counts.clip(1) if loss.rewards_are_means else rewards)[counts.all(1)].T
        values = {"chosen": chosen, "rejected": rejected, "margins": chosen - rejected, "accuracies": chosen > rejected}
        self.add({f"rewards/{name}": pairs for name, pairs in values.items()})
