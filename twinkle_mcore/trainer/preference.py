"""Learning from preference pairs, as a task for the loop."""

import heapq
from collections.abc import Callable
from statistics import fmean
from typing import Any, ClassVar

from twinkle_mcore.data_format import PAIR_SIDES
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.loss import CPOLoss, DPOLoss, Loss, ORPOLoss, SimPOLoss
from twinkle_mcore.model import TwinkleModel
from twinkle_mcore.runtime.groups import host_world
from twinkle_mcore.runtime.messages import gather_values
from twinkle_mcore.trainer.reference import Reference
from twinkle_mcore.trainer.task import Task

_WITHOUT_REFERENCE: dict[str, Callable[[float], Loss]] = {"simpo": SimPOLoss, "cpo": CPOLoss, "orpo": ORPOLoss}


class Preference(Task):
    logged: ClassVar = {
        "rewards/chosen": "chosen_reward",
        "rewards/rejected": "rejected_reward",
        "rewards/margins": "margin",
        "rewards/accuracies": "accuracy",
    }

    def __init__(
        self,
        model: TwinkleModel,
        held_out: DataLoader | None,
        reference: Callable[[], Reference],
        *,
        loss_type: str,
        beta: float,
    ) -> None:
        self._model, self._held_out = model, held_out
        free = _WITHOUT_REFERENCE.get(loss_type)
        model.set_loss(free(beta) if free else DPOLoss(beta, loss_type=loss_type))
        self._reference = None if free else reference()

    def heaviest_lengths(self, loader: DataLoader) -> list[int]:
        lengths = (len(row[side]["input_ids"]) for row in loader.dataset for side in PAIR_SIDES)
        return heapq.nlargest(len(PAIR_SIDES) * loader.batch_size, lengths)

    def add_gradients(self, batch: Any, step: int) -> dict[str, float]:
        return {"loss": self._model.forward_backward(**self._call(batch))["loss"]}

    def evaluate(self) -> dict[str, float]:
        """A loss of two terms counts each call as one, so the batches are weighted here."""
        losses, sizes = [], []
        for batch in self._held_out or ():
            losses.append(self._model.forward_only(**self._call(batch))["loss"])
            sizes.append(sum(gather_values(len(batch), host_world())))
        metrics = self._model.calculate_metric(is_training=False)
        return {"loss": fmean(losses, sizes), **{ours: metrics[theirs] for theirs, ours in self.logged.items()}}

    def _call(self, batch: Any) -> dict[str, Any]:
        keywords = {"ref_logps": self._reference.logps(batch)} if self._reference else {}
        return {"inputs": batch, "labels_shifted": True, **keywords}
