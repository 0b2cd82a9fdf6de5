"""Supervised fine-tuning and distillation as tasks for the loop, and scoring a model on labelled rows."""

import heapq
import math
from typing import Any

from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.model import TwinkleModel
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.trainer.task import Task

_EVAL_ROWS_PER_RANK = 64  # the engine cuts them into micro-batches
_LARGEST_EXPONENT = 700


def shuffled_batches(dataset: Any, batch_size: int, mesh: DeviceMesh | None = None) -> DataLoader:
    """No last batch is dropped, so every mesh trains on the same rows."""
    return DataLoader(dataset, batch_size=batch_size, min_batch_size=1, shuffle=True, device_mesh=mesh)


class Supervised(Task):
    def __init__(self, model: TwinkleModel, held_out: Any = None) -> None:
        self._model, self._held_out = model, held_out
        model.add_metric("Accuracy", is_training=False)

    def heaviest_lengths(self, loader: DataLoader) -> list[int]:
        return heapq.nlargest(loader.batch_size, loader.dataset.lengths().tolist())

    def add_gradients(self, batch: Any, step: int) -> dict[str, float]:
        return {"loss": self._model.forward_backward(inputs=batch, labels_shifted=True)["loss"]}

    def evaluate(self) -> dict[str, float]:
        """Means over the labelled tokens of every held-out row."""
        model, mesh = self._model, self._model.device_mesh
        size = _EVAL_ROWS_PER_RANK * mesh.data_world_size
        for batch in DataLoader(self._held_out, batch_size=size, min_batch_size=1, device_mesh=mesh):
            model.forward_only(inputs=batch, labels_shifted=True)
        metrics = model.calculate_metric(is_training=False)
        if "loss" not in metrics:
            raise ValueError("The evaluation data has no labelled token.")
        loss = metrics["loss"]
        return {
            "loss": loss,
            "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss),
            "accuracy": metrics["accuracy"],
            "tokens": metrics["total_tokens"],
        }


class Distillation(Supervised):
    """Match a teacher's distribution at each labelled token."""

    def __init__(self, model: TwinkleModel, held_out: Any, **loss_settings: Any) -> None:
        super().__init__(model, held_out)
        model.set_loss("GKDLoss", **loss_settings)

    def evaluate(self) -> dict[str, float]:
        return {name: value for name, value in super().evaluate().items() if name != "perplexity"}
