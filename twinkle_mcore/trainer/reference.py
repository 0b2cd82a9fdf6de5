"""The policy that a run began with."""

from typing import Any

from torch import Tensor

from twinkle_mcore.model import TwinkleModel


class Reference:
    """A frozen copy if there is one, or else the trained model with its adapter off."""

    def __init__(self, model: TwinkleModel, frozen_copy: TwinkleModel | None) -> None:
        self._model, self._disable_lora = frozen_copy or model, frozen_copy is None

    def logps(self, rows: Any, temperature: float = 1.0) -> list[Tensor]:
        scored = self._model.forward_only(
            inputs=rows, temperature=temperature, labels_shifted=True, disable_lora=self._disable_lora
        )
        return scored["logps"]
