"""The metric that a model with experts adds to each adapter."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinkle_mcore.metric import Metric


class ExpertMetric(Metric):
    """A load is an expert's tokens over the mean of its layer, so 1 is even."""

    def reset(self) -> None:
        self._tokens: Any = None
        self._loss = self._count = 0.0

    def accumulate(self, inputs: Sequence[Mapping[str, Any]], outputs: Mapping[str, Any], **call: Any) -> None:
        self._tokens = outputs["expert_load"] + (0 if self._tokens is None else self._tokens)
        if "aux_loss" in outputs and call["loss_count"]:
            self._loss += outputs["aux_loss"] * call["loss_count"]
            self._count += call["loss_count"]

    def calculate(self) -> dict[str, float]:
        if self._tokens is None:
            return {}
        loads = self._tokens / self._tokens.double().mean(1, keepdim=True)
        values = {
            "expert_load_max": float(loads.max()),
            "expert_load_min": float(loads.min()),
            "idle_experts": int((self._tokens == 0).sum()),
        }
        return values | ({"aux_loss": self._loss / self._count} if self._count else {})
