"""Measure a model against the reference."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from twinkle_mcore.model import TwinkleModel
from twinkle_mcore.runtime.groups import host_world
from twinkle_mcore.runtime.messages import gather_values
from twinkle_mcore.verify.fixtures import Row
from twinkle_mcore.verify.oracle import Outcome

FP32_TOLERANCE = 1e-4
# In low precision the gradient error may be this many times that of Hugging Face + PEFT in the same precision.
LOW_PRECISION_FACTOR = 2.0


def own_share(model: TwinkleModel, rows: Sequence[Row]) -> list[Row]:
    return list(rows[model.device_mesh.get_slice(len(rows))])


def all_logps(model: TwinkleModel, own: list[Tensor]) -> list[Tensor]:
    """Every data rank's, in the order of the whole batch."""
    by_rank = dict(gather_values((model.device_mesh.data_rank, own), host_world()))
    return [logps for rank in sorted(by_rank) for logps in by_rank[rank]]


def model_outcome(model: TwinkleModel, calls: Sequence[Sequence[Row]], **options: Any) -> Outcome:
    """Run each call on this rank's share of it. The gradients stay in the model."""
    logps = []
    for rows in calls:
        logps += all_logps(model, model.forward_backward(inputs=own_share(model, rows), **options)["logps"])
    return Outcome(logps, model.get_gradients(adapter_name=options.get("adapter_name")))


def _norm(tensors: Sequence[Tensor]) -> float:
    return float(torch.stack([tensor.double().norm() for tensor in tensors]).norm())


def tensor_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Relative errors. A thousandth of the overall norm is added below the line, for tensors that are nearly zero."""
    if actual.keys() != expected.keys():
        raise ValueError(f"Only one side has {sorted(actual.keys() ^ expected.keys())}.")
    floor = 1e-3 * _norm(list(expected.values()))
    errors = {name: _norm([actual[name] - tensor]) / (_norm([tensor]) + floor) for name, tensor in expected.items()}
    return {name: float("inf") if error != error else error for name, error in errors.items()}


def logp_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return tensor_errors({"": torch.cat(list(actual))}, {"": torch.cat(list(expected))})[""]


def outcome_errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    return {
        "log-probs": logp_error(actual.logps, expected.logps),
        **tensor_errors(actual.gradients, expected.gradients),
    }


def overall_gradient_error(actual: Outcome, expected: Outcome) -> float:
    differences = [actual.gradients[name] - gradient for name, gradient in expected.gradients.items()]
    return _norm(differences) / expected.gradient_norm


def worst(errors: Mapping[str, float], count: int = 3) -> list[tuple[str, float]]:
    return sorted(errors.items(), key=lambda item: -item[1])[:count]
