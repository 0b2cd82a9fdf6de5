"""What the loop asks of a way to learn."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from twinkle_mcore.dataloader import DataLoader


class Task(ABC):
    """Training and evaluating are collective, and return `loss` and what else is logged, the same on every rank."""

    logged: ClassVar[dict[str, str]] = {}
    """The model's metrics that only this task has, and their names in metrics.jsonl."""
    advice_if_all_skipped = "Try another precision."

    @abstractmethod
    def heaviest_lengths(self, loader: DataLoader) -> list[int]:
        """Of the samples in the largest batch that the loader could make."""

    @abstractmethod
    def add_gradients(self, batch: Any, step: int) -> dict[str, float]:
        """If it adds none, the step is skipped. Anything random must follow from `step`, so that a run can resume."""

    @abstractmethod
    def evaluate(self) -> dict[str, float]: ...
