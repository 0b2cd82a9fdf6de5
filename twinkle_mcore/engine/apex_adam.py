"""AdamW with the kernel of apex's FusedAdam.

FusedAdam itself counts steps per group and has options of its own. Keeping torch's class keeps torch's state, so a
checkpoint moves between machines with and without apex.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from twinkle_mcore.layers.libraries import is_trusted, sample

_CHUNK_ELEMENTS = 65536  # apex's own choice
_DECOUPLED_DECAY = _BIAS_CORRECTION = 1
_TOLERANCE = 1e-4


def apex_has_options(options: Mapping[str, Any]) -> bool:
    lacking = any(options.get(name) for name in ("amsgrad", "maximize", "capturable", "differentiable"))
    return not lacking and options.get("decoupled_weight_decay", True)


class ApexAdamW(torch.optim.AdamW):
    """For contiguous fp32 tensors on one device."""

    def step(self, closure: Any = None) -> Any:
        # A checkpoint, or a step's overrides, may have changed the options since this was built.
        if closure is not None or not all(map(apex_has_options, self.param_groups)):
            return super().step(closure)
        for group in self.param_groups:
            by_step: dict[int, list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_step[self._count_step(parameter)].append(parameter)
            for step, parameters in by_step.items():
                self._update(parameters, step, group)
        return None

    def _count_step(self, parameter: Tensor) -> int:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        return int(state["step"].add_(1))

    def _update(self, parameters: list[Tensor], step: int, group: Mapping[str, Any]) -> None:
        import amp_C

        moments = ([self.state[parameter][name] for parameter in parameters] for name in ("exp_avg", "exp_avg_sq"))
        amp_C.multi_tensor_adam(
            _CHUNK_ELEMENTS,
            parameters[0].new_zeros(1, dtype=torch.int32),  # the flag that would skip the update
            [[parameter.grad for parameter in parameters], parameters, *moments],
            *map(float, (group["lr"], *group["betas"], group["eps"])),
            step,
            _DECOUPLED_DECAY,
            _BIAS_CORRECTION,
            float(group["weight_decay"]),
        )


@functools.cache
def apex_adam_works(device: torch.device) -> bool:
    return is_trusted("apex's fused Adam", "amp_C", _trial, device, _TOLERANCE)


def _trial(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    actual, exact = _trained(ApexAdamW, device), _trained(torch.optim.AdamW, torch.device("cpu"))
    return zip(actual, exact, strict=True)


def _trained(factory: type[torch.optim.AdamW], device: torch.device) -> list[Tensor]:
    """Every option is large enough to show, and one tensor spans two chunks."""
    weights = [sample("weight", size).to(device) for size in (_CHUNK_ELEMENTS + 3, 7)]
    optimizer = factory(weights, lr=0.5, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2)
    for step in range(3):
        for weight in weights:
            weight.grad = sample(f"gradient {step}", len(weight)).to(device)
        optimizer.step()
    return [*weights, *(value for weight in weights for value in optimizer.state[weight].values())]
