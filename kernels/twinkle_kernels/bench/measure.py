"""Measures one contender on one case."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinkle_kernels.bench.cases import CASES, COMPILED, FLOOR, OURS, Case, Compute, Draw
from twinkle_kernels.bench.meters import extra_bytes, median_seconds
from twinkle_kernels.bench.sizes import SIZES
from twinkle_kernels.dispatch import explain

PASSES = ("forward", "forward+backward")


class Problem(NamedTuple):
    op: str
    size: str
    device: torch.device
    dtype: torch.dtype

    def case(self) -> Case:
        """The same values every time, in tensors that no contender has overwritten."""
        torch.manual_seed(0)
        return CASES[self.op](SIZES[self.size], Draw(self.device, self.dtype))

    def outline(self) -> Case:
        """The case's shape and contenders, with inputs that take no memory."""
        return CASES[self.op](SIZES[self.size], Draw(torch.device("meta"), self.dtype))


class _Passes:
    def __init__(self, compute: Compute, inputs: list[Tensor], dtype: torch.dtype) -> None:
        self._compute, self._inputs, self._dtype = compute, inputs, dtype
        self._leaves = [tensor for tensor in inputs if tensor.requires_grad]
        self._detached = [tensor.detach() for tensor in inputs]
        self._upstream: list[Tensor] = []

    def forward(self) -> list[Tensor]:
        # Detached, as some peers form the gradient whenever an input asks for one.
        return self._outputs(self._detached)

    def forward_and_backward(self) -> list[Tensor]:
        outputs = self._outputs(self._inputs)
        if not self._upstream:
            torch.manual_seed(1)
            self._upstream = [self._gradient_for(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, self._leaves, self._upstream)
        return [*(output.detach() for output in outputs), *gradients]

    def _outputs(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = self._compute(*inputs)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def _gradient_for(self, output: Tensor) -> Tensor:
        if output.dim() < 2:  # Losses are summed, as some peers can return only their sum.
            return torch.ones_like(output)
        return torch.randn(output.shape, device=output.device, dtype=self._dtype).to(output.dtype)


@functools.lru_cache(maxsize=1)
def _truth(problem: Problem) -> list[Tensor]:
    """The outputs and then the gradients, in fp32 from the same rounded inputs."""
    case = problem.case()
    inputs = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in case.inputs]
    return _Passes(case.exact or case.eager, inputs, problem.dtype).forward_and_backward()


def _error(results: Sequence[Tensor], truths: Sequence[Tensor]) -> float:
    """The largest relative error in norm; NaN if any is."""
    errors = []
    for result, truth in zip(results, truths, strict=False):
        truth = truth if result.dim() else truth.sum()
        errors.append((result.float() - truth).norm() / truth.norm())
    return torch.stack(errors).max().item()


def measure(problem: Problem, contender: str, seconds: float) -> dict[str, Any]:
    """Maps each of `PASSES` to its `ms`, `extra_mib` and `error`. For ours it also names the back end."""
    measured: dict[str, Any] = {}
    if contender == OURS:
        verdicts = explain(problem.outline().module or problem.op, problem.device, problem.dtype)
        measured["backend"] = next(verdict.backend for verdict in verdicts if verdict.chosen)
    for name, run in zip(PASSES, (_Passes.forward, _Passes.forward_and_backward), strict=True):
        case = problem.case()
        compute = case.contenders()[contender]
        if contender == COMPILED:
            torch.compiler.reset()
            compute = torch.compile(compute, dynamic=False)
        call = functools.partial(run, _Passes(compute, case.inputs, problem.dtype))
        results = call()
        error = None if contender == FLOOR else _error(results, _truth(problem))
        del results
        extra = extra_bytes(call, problem.device)
        measured[name] = {
            "ms": 1000 * median_seconds(call, problem.device, seconds),
            "extra_mib": None if extra is None or contender == FLOOR else extra / 2**20,
            "error": error,
        }
        del case, compute, call
    return measured
