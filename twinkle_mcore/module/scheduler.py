"""Learning-rate schedules."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from twinkle_mcore.runtime.checks import one_of


class _WarmupScheduler(LRScheduler):
    """Rises from zero over the warm-up, then follows `decay` from the optimizer's rate."""

    def __init__(self, optimizer: Optimizer, num_warmup_steps: int, num_training_steps: int) -> None:
        if num_warmup_steps < 0 or num_training_steps < 1:
            raise ValueError("A schedule needs at least 1 training step, and its warm-up cannot be negative.")
        self.num_warmup_steps, self.num_training_steps = num_warmup_steps, num_training_steps
        super().__init__(optimizer)

    def decay(self, progress: float) -> float:
        raise NotImplementedError

    def factor(self) -> float:
        step, warmup = self.last_epoch, self.num_warmup_steps
        if step < warmup:
            return step / warmup
        return max(0.0, self.decay((step - warmup) / max(1, self.num_training_steps - warmup)))

    def get_lr(self) -> list:
        return [rate * self.factor() for rate in self.base_lrs]

    def state_dict(self) -> dict:
        """Only the position, so that a resumed run may be given a longer schedule."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate


class LinearWarmupScheduler(_WarmupScheduler):
    def decay(self, progress: float) -> float:
        return 1 - progress


class CosineWarmupScheduler(_WarmupScheduler):
    def __init__(
        self, optimizer: Optimizer, num_warmup_steps: int, num_training_steps: int, num_cycles: float = 0.5
    ) -> None:
        self.num_cycles = num_cycles
        super().__init__(optimizer, num_warmup_steps, num_training_steps)

    def decay(self, progress: float) -> float:
        return (1 + math.cos(2 * math.pi * self.num_cycles * progress)) / 2


class OptimizerParamScheduler(_WarmupScheduler):
    """Megatron's schedule: up to `max_lr` (by default the optimizer's rate), then down to `min_lr` and no further."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_decay_steps: int,
        max_lr: float | None = None,
        min_lr: float = 0.0,
        lr_warmup_steps: int = 0,
        lr_decay_style: str = "cosine",
    ) -> None:
        one_of("lr_decay_style", lr_decay_style, ("cosine", "linear", "constant", "inverse-square-root"))
        self.max_lr, self.min_lr, self.style = max_lr, min_lr, lr_decay_style
        super().__init__(optimizer, lr_warmup_steps, lr_decay_steps)

    def decay(self, progress: float) -> float:
        return 1 - progress if self.style == "linear" else (1 + math.cos(math.pi * progress)) / 2

    def get_lr(self) -> list:
        return [self._rate(float(rate) if self.max_lr is None else self.max_lr) for rate in self.base_lrs]

    def _rate(self, peak: float) -> float:
        if self.last_epoch < self.num_warmup_steps:
            return peak * self.factor()
        if self.style == "constant":
            return peak
        if self.last_epoch > self.num_training_steps:
            return self.min_lr
        if self.style == "inverse-square-root":
            return max(self.min_lr, peak * math.sqrt(max(self.num_warmup_steps, 1) / max(self.last_epoch, 1)))
        return self.min_lr + (peak - self.min_lr) * self.factor()
