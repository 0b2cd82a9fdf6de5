"""Checked forms of the facade's arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.layers.recompute import SELECTABLE
from twinkle_mcore.runtime.checks import non_negative, one_of, positive_int

from megatron.core.distributed import DistributedDataParallelConfig  # isort: skip  (imported quietly above)

_DDP_OPTIONS = ("use_distributed_optimizer", "overlap_grad_reduce", "bucket_size")


class _OptimizersClip(float):
    """1.0, unless the optimizer was given its own `clip_grad`."""


DEFAULT_CLIP = _OptimizersClip(1.0)


def ddp_config_from(given: Any, use_distributed_optimizer: bool) -> DistributedDataParallelConfig:
    if isinstance(given, DistributedDataParallelConfig):
        defaults = DistributedDataParallelConfig()
        names = (field.name for field in fields(given))
        given = {name: getattr(given, name) for name in names if getattr(given, name) != getattr(defaults, name)}
    options = {"use_distributed_optimizer": use_distributed_optimizer, "overlap_grad_reduce": True, **(given or {})}
    one_of("grad_reduce_in_fp32", options.pop("grad_reduce_in_fp32", True), (True,))
    for name in options:
        one_of("The ddp_config option", name, _DDP_OPTIONS)
    return DistributedDataParallelConfig(grad_reduce_in_fp32=True, **options)


def check_recompute(
    granularity: str | None, method: str | None, layers: int | None, modules: Sequence[str] | None
) -> None:
    one_of("recompute_granularity", granularity, ("auto", "full", "selective", None))
    one_of("recompute_method", method, ("uniform", "block", None))
    positive_int("recompute_num_layers", 1 if layers is None else layers)
    if modules is not None and granularity != "selective":
        raise ValueError("recompute_modules needs recompute_granularity='selective'.")
    for module in modules or ():
        one_of("recompute_modules", module, SELECTABLE)


def aux_loss_coefficient(given: float | None, architecture: Architecture) -> float:
    """As in transformers, a config asks for its own with `output_router_logits`."""
    config, has_experts = architecture.config, architecture.options.experts is not None
    if given is None:
        asks = has_experts and getattr(config, "output_router_logits", False)
        return getattr(config, "router_aux_loss_coef", 0.0) if asks else 0.0
    if non_negative("router_aux_loss_coef", given) and not has_experts:
        raise ValueError(f"This {config.model_type} model has no experts, so router_aux_loss_coef does not apply.")
    return given


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0, not {temperature!r}.")


def check_clip(max_grad_norm: float | None, norm_type: float) -> None:
    if max_grad_norm is not None and not max_grad_norm >= 0:
        raise ValueError(f"max_grad_norm must be positive, or 0 or None for no clipping, not {max_grad_norm!r}.")
    if not norm_type > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type!r}.")


def check_overrides(optim_params: Mapping[str, Any], optimizer_options: Mapping[str, Any]) -> None:
    allowed = tuple(name for name in ("lr", "betas", "eps", "weight_decay") if name in optimizer_options)
    for name, value in optim_params.items():
        one_of("The optim_params key", name, allowed)
        if name != "betas":
            non_negative(name, value)
        elif not isinstance(value, Sequence) or len([non_negative("A beta", beta, below=1) for beta in value]) != 2:
            raise ValueError(f"betas must be two numbers, not {value!r}.")
