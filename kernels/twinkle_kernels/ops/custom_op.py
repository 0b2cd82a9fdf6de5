"""Gives each op two ways in: a plain call for eager code, and a `torch.library` custom op for `torch.compile`.

A custom op costs far more per call than a function, so eager code never goes through one.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.dispatch import pick_backend

# A custom op may return neither None nor one of its inputs. An empty tensor of this dtype stands for both.
_ABSENT = torch.uint8


class Pass:
    """A forward or backward computation `run(backend, first_tensor, ...)`, registered as `twinkle_kernels::<name>`.

    `run` returns a tensor, or a tuple in which some may be None. `fake` returns the same, unfilled, without a back end.
    """

    def __init__(self, op: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.op, self.run = op, run
        name, _, signature = schema.partition("(")

        def implementation(*args: Any) -> Any:
            return _fill_absent(run(pick_backend(op, args[0]), *args), args[0])

        self.custom_op = torch.library.custom_op(
            f"twinkle_kernels::{name}", implementation, mutates_args=(), schema=f"({signature}"
        )
        self.custom_op.register_fake(lambda *args: _fill_absent(fake(*args), args[0]))

    def __call__(self, backend: ModuleType | None, *args: Any) -> Any:
        """Without a back end, calls the custom op, which picks one when it runs."""
        return _restore_absent(self.custom_op(*args)) if backend is None else self.run(backend, *args)


def eager_backend(op: str, tensor: Tensor) -> ModuleType | None:
    return None if torch.compiler.is_compiling() else pick_backend(op, tensor)


def differentiable(
    forward: Pass, save: Callable[[Any, Sequence[Any], Any], None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Joins a pass to `save(ctx, inputs, outputs)` and `backward(ctx, *grads)`, whose passes take `ctx.backend`."""

    def eager_forward(ctx: Any, *inputs: Any) -> Any:
        backend = ctx.backend = pick_backend(forward.op, inputs[0])
        outputs = forward.run(backend, *inputs)
        save(ctx, inputs, outputs)
        return outputs

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.backend = None
        save(ctx, inputs, _restore_absent(output))

    forward.custom_op.register_autograd(backward, setup_context=setup_context)
    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(once_differentiable(backward))}
    # The class's name is what profiles and `grad_fn` show.
    eager: Any = type(forward.op.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(None, *inputs)
        if torch.is_inference_mode_enabled():  # For a few tokens, an autograd node costs as much as the op.
            return forward.run(pick_backend(forward.op, inputs[0]), *inputs)
        return eager.apply(*inputs)

    return call


def _fill_absent(outputs: Any, first: Tensor) -> Any:
    """Also makes the outputs contiguous, as the fakes promise."""
    if isinstance(outputs, Tensor):
        return outputs.contiguous()
    return tuple(
        first.new_empty(0, dtype=_ABSENT) if out is None or out is first else _apart(out, first) for out in outputs
    )


def _apart(out: Tensor, first: Tensor) -> Tensor:
    is_view = out.untyped_storage() is first.untyped_storage()
    return out.clone(memory_format=torch.contiguous_format) if is_view else out.contiguous()


def _restore_absent(outputs: Any) -> Any:
    return outputs if isinstance(outputs, Tensor) else tuple(None if out.dtype == _ABSENT else out for out in outputs)


def empty_if(needed: bool, like: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    """A fake gradient."""
    return like.new_empty(like.shape, dtype=dtype) if needed and like is not None else None
