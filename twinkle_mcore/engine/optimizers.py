"""Optimizers by name. They are torch's, and run on the fp32 pieces that a rank owns."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from twinkle_mcore.engine.apex_adam import ApexAdamW, apex_adam_works, apex_has_options
from twinkle_mcore.runtime.components import find_class

_MEGATRON_NAMES = ("default", "MegatronOptimizer", "Adam")
_MEGATRON_DEFAULTS = {
    "lr": 1e-4,
    "min_lr": 0.0,
    "weight_decay": 0.01,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_eps": 1e-8,
    "clip_grad": 1.0,
}
_KNOWN = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
} | dict.fromkeys(_MEGATRON_NAMES, torch.optim.AdamW)
_NEED_MATRICES = ("Adafactor", "Muon")
_UNSUPPORTED = {"LBFGS": "it re-runs the model inside a step", "SparseAdam": "the gradients are dense"}


def _options_of(optimizer: Optimizer) -> dict[str, Any]:
    """An instance is a pattern for one on this model's own parameters, so its groups must agree."""
    names = optimizer.defaults.keys() & inspect.signature(type(optimizer)).parameters.keys()
    first, *others = optimizer.param_groups
    if differing := sorted(name for name in names if any(group[name] != first[name] for group in others)):
        raise ValueError(
            f"The optimizer's parameter groups differ in {', '.join(differing)}, which cannot be carried over. "
            "Pass one set of options; biases and norms are spared weight decay anyway."
        )
    return {name: first[name] for name in sorted(names) if first[name] is not None}


@dataclass(frozen=True)
class OptimizerRecipe:
    factory: Callable[..., Optimizer]
    options: dict[str, Any]
    clip_grad: float | None = None  # applied when a step comes without a clip call
    min_lr: float = 0.0

    @classmethod
    def of(cls, choice: Any, options: dict[str, Any]) -> "OptimizerRecipe":
        if isinstance(choice, Optimizer):
            choice, options = type(choice), _options_of(choice) | options
        if isinstance(choice, str) and choice in _MEGATRON_NAMES:
            return cls._megatron_adam(options)
        recipe = cls(find_class(choice, _KNOWN, "optimizer"), options)
        if recipe.name in _UNSUPPORTED:
            raise ValueError(f"{recipe.name} is not supported: {_UNSUPPORTED[recipe.name]}.")
        return recipe

    @classmethod
    def _megatron_adam(cls, options: dict[str, Any]) -> "OptimizerRecipe":
        if unknown := set(options) - {*_MEGATRON_DEFAULTS, "betas", "eps"}:
            known = ", ".join(_MEGATRON_DEFAULTS)
            raise TypeError(f"The default optimizer has no option {', '.join(sorted(unknown))}. It takes {known}.")
        values = _MEGATRON_DEFAULTS | options
        adam = {
            "lr": values["lr"],
            "betas": values.get("betas", (values["adam_beta1"], values["adam_beta2"])),
            "eps": values.get("eps", values["adam_eps"]),
            "weight_decay": values["weight_decay"],
        }
        return cls(torch.optim.AdamW, adam, values["clip_grad"], values["min_lr"])

    @property
    def name(self) -> str:
        return getattr(self.factory, "__name__", type(self.factory).__name__)

    @property
    def needs_whole_matrices(self) -> bool:
        return self.name in _NEED_MATRICES

    def build(self, decayed: Sequence[Tensor], undecayed: Sequence[Tensor], device: torch.device) -> Optimizer:
        options = dict(self.options)
        groups: list[dict[str, Any]] = [{"params": list(decayed)}, {"params": list(undecayed)}]
        if "weight_decay" in inspect.signature(self.factory).parameters:
            options.setdefault("weight_decay", 0.01)
            groups[1]["weight_decay"] = 0.0
        is_adam = self.factory in (torch.optim.Adam, torch.optim.AdamW)
        if is_adam and device.type in ("cpu", "cuda") and not {"fused", "foreach"} & set(options):
            if self.factory is torch.optim.AdamW and apex_has_options(options) and apex_adam_works(device):
                return ApexAdamW(groups, **options)
            options["fused"] = True
        return self.factory(groups, **options)
