"""What every metric has, and those that suit any loss."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from twinkle_mcore.data_format import IGNORE_INDEX


class Metric:
    """`accumulate` sees this rank's samples. The keywords `loss_sum`, `loss_count`, `tokens`, `flops` cover all."""

    require_predictions = False
    gather: Callable[[Any], list[Any]] = staticmethod(lambda value: [value])  # the model sets it: one per data rank

    def __init__(self) -> None:
        self.reset()

    def accumulate(self, inputs: Sequence[Mapping[str, Any]], outputs: Mapping[str, Any], **call: Any) -> None:
        raise NotImplementedError

    def record_step(self, *, grad_norm: float, learning_rate: float, skipped: bool, step: int) -> None:
        """Called after each optimizer step, for training metrics."""

    def calculate(self) -> dict[str, float]:
        raise NotImplementedError

    def reset(self) -> None:
        pass

    def gather_results(self, own: Sequence[Any]) -> list[Any]:
        """Every data rank's list, joined. For use in `calculate`, which all ranks call."""
        return [item for items in self.gather(list(own)) for item in items]


class LossMetric(Metric):
    def reset(self) -> None:
        self._sum = self._count = 0.0
        self._grad_norm: float | None = None

    def accumulate(self, inputs: Sequence[Mapping[str, Any]], outputs: Mapping[str, Any], **call: Any) -> None:
        if call.get("loss_count", 1):
            self._sum += float(call.get("loss_sum", outputs["loss"]))
            self._count += call.get("loss_count", 1)

    def record_step(self, *, grad_norm: float, learning_rate: float, skipped: bool, step: int) -> None:
        self._grad_norm = grad_norm

    def calculate(self) -> dict[str, float]:
        values = {"loss": self._sum / self._count} if self._count else {}
        return values if self._grad_norm is None else values | {"grad_norm": self._grad_norm}


class TrainMetric(Metric):
    """`speed` is optimizer steps a second, and times are in seconds."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._learning_rate, self._step = 0.0, 0
        super().__init__()

    def reset(self) -> None:
        self._since = time.perf_counter()
        self._tokens = self._shared = self._flops = self._steps = self._skipped = 0

    def accumulate(self, inputs: Sequence[Mapping[str, Any]], outputs: Mapping[str, Any], **call: Any) -> None:
        self._tokens += call.get("tokens", 0)
        self._shared += call.get("shared_tokens", 0)
        self._flops += call.get("flops", 0)
        self._learning_rate = call.get("learning_rate", self._learning_rate)

    def record_step(self, *, grad_norm: float, learning_rate: float, skipped: bool, step: int) -> None:
        self._learning_rate, self._step = learning_rate, step
        self._steps += 1
        self._skipped += skipped

    def calculate(self) -> dict[str, float]:
        if not (self._tokens or self._steps):
            return {}
        now = time.perf_counter()
        return {
            "learning rate": self._learning_rate,
            "iters": self._step,
            "skipped steps": self._skipped,
            "total time elapse": now - self._started,
            "speed": self._steps / (now - self._since),
            "tokens": self._tokens,
            "shared tokens": self._shared,
            "tokens/s": self._tokens / (now - self._since),
            "flops/s": self._flops / (now - self._since),
        }


class Accuracy(Metric):
    """How often the most likely token is the label."""

    require_predictions = True

    def reset(self) -> None:
        self._correct = self._total = 0

    def accumulate(self, inputs: Sequence[Mapping[str, Any]], outputs: Mapping[str, Any], **call: Any) -> None:
        for row, predictions in zip(inputs, outputs["predictions"], strict=True):
            if (scored := predictions != IGNORE_INDEX).any():
                self._correct += int((predictions == torch.as_tensor(row["labels"]).cpu())[scored].sum())
                self._total += int(scored.sum())

    def calculate(self) -> dict[str, float]:
        correct, total = map(sum, zip(*self.gather((self._correct, self._total)), strict=True))
        return {"accuracy": correct / total, "correct_tokens": correct, "total_tokens": total} if total else {}
