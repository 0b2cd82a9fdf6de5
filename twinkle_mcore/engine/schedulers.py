"""Learning-rate schedulers by name."""

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from twinkle_mcore.module.scheduler import CosineWarmupScheduler, LinearWarmupScheduler, OptimizerParamScheduler
from twinkle_mcore.runtime.components import find_class

_KNOWN = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"} | {
    "CosineWarmupScheduler": CosineWarmupScheduler,
    "LinearWarmupScheduler": LinearWarmupScheduler,
    "OptimizerParamScheduler": OptimizerParamScheduler,
    "default": OptimizerParamScheduler,
}


class _Follower:
    """A scheduler that was built on the caller's own optimizer, whose rate ours then copies."""

    def __init__(self, optimizer: Optimizer, leader: lr_scheduler.LRScheduler) -> None:
        self._optimizer, self._leader = optimizer, leader
        self._copy_rate()

    def _copy_rate(self) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self._leader.get_last_lr()[0]

    def step(self, *args: Any, **kwargs: Any) -> None:
        vars(self._leader.optimizer)["_opt_called"] = True  # ours took the step in its place
        self._leader.step(*args, **kwargs)
        self._copy_rate()

    def state_dict(self) -> dict[str, Any]:
        return self._leader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._leader.load_state_dict(state)
        self._leader.optimizer.param_groups[0]["lr"] = self._leader.get_last_lr()[0]
        self._copy_rate()


@dataclass(frozen=True)
class SchedulerRecipe:
    choice: Any
    options: dict[str, Any]

    @classmethod
    def of(cls, choice: Any, options: dict[str, Any]) -> "SchedulerRecipe":
        if isinstance(choice, lr_scheduler.LRScheduler) and options:
            raise TypeError(f"The scheduler is already built, so it cannot take {', '.join(sorted(options))}.")
        return cls(find_class(choice, _KNOWN, "scheduler"), options)

    @property
    def name(self) -> str:
        return getattr(self.choice, "__name__", type(self.choice).__name__)

    def build(self, optimizer: Optimizer, min_lr: float) -> Any:
        for group in optimizer.param_groups:
            group["lr"] = group.pop("initial_lr", group["lr"])  # undo an earlier scheduler
        if isinstance(self.choice, lr_scheduler.LRScheduler):
            return _Follower(optimizer, self.choice)
        inherited = {"min_lr": min_lr} if self.choice is OptimizerParamScheduler else {}
        return self.choice(optimizer, **inherited | self.options)
