"""The optimizer and the schedule of a run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twinkle_mcore.model import TwinkleModel


def default_learning_rate(lora: bool, from_labels: bool = True) -> float:
    """Preferences and rewards need smaller steps than labels do."""
    if not from_labels:
        return 1e-5 if lora else 1e-6
    return 2e-4 if lora else 1e-5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    learning_rate: float
    schedule: str = "cosine"
    warmup: float = 0.05  # a share of the steps if below 1, or their number
    min_lr: float = 0.0
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0

    def apply(self, model: "TwinkleModel", steps: int) -> None:
        model.set_optimizer("AdamW", lr=self.learning_rate, weight_decay=self.weight_decay)
        model.set_lr_scheduler(
            "OptimizerParamScheduler",
            lr_decay_steps=steps,
            lr_warmup_steps=int(self.warmup * steps if self.warmup < 1 else self.warmup),
            lr_decay_style=self.schedule,
            min_lr=self.min_lr,
        )
