"""Take the code paths of a Hopper GPU on a CPU. Its kernels are not run, so every value is meaningless."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from twinkle_kernels import dispatch

_GPU_BACKENDS = ("triton", "triton_hopper", "torch_grouped")


@contextlib.contextmanager
def gpu_paths(on_launch: Callable[[str], None]) -> Iterator[None]:
    """`on_launch` is told of each Triton kernel. The delta rule is a library's on a GPU, and stands as one kernel."""
    from transformers.models.qwen3_5 import modeling_qwen3_5
    from triton.runtime import KernelInterface

    def bind_grid(kernel: Any, _grid: Any) -> Callable[..., None]:
        return lambda *_, **__: on_launch(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")

    def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return _DeltaRule.apply(on_launch, q, k, v, g, beta), None

    with contextlib.ExitStack() as stack:
        for name in _GPU_BACKENDS:
            package = importlib.import_module(f"twinkle_kernels.backends.{name}")
            trusted = {"unavailable": lambda *_: None, "CHECK_FIRST": False, "ONLY_IF_FORCED_ON": ()}
            stack.enter_context(patch.multiple(package, **trusted))
        stack.enter_context(patch("twinkle_kernels.backends.cpu.PRIORITY", 1))
        stack.enter_context(patch("twinkle_kernels.backends.cpu.gated_delta_rule.scan", delta_rule))
        stack.enter_context(patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", delta_rule))
        stack.enter_context(patch("twinkle_kernels.ops.linear_logprobs._is_free_to_read", lambda _: False))
        stack.enter_context(patch.object(KernelInterface, "__getitem__", bind_grid))
        stack.callback(dispatch.forget_choices)
        dispatch.forget_choices()
        yield


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_launch: Callable[[str], None], *inputs: Tensor) -> Tensor:
        ctx.on_launch = on_launch
        ctx.save_for_backward(*inputs)
        on_launch("delta_rule")
        return inputs[2].new_empty(inputs[2].shape)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        ctx.on_launch("delta_rule_backward")
        return None, *(x.new_empty(x.shape) for x in ctx.saved_tensors)
