from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinkle_kernels.backends.cpu.native import dense_rows, launch
from twinkle_kernels.segments import SegmentTree

type Family = list[tuple[int, int, int, int]]  # see DeltaSegment in csrc/cpu/kernels.h


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, families: list[Family], final: Tensor | None, *inputs: Any) -> Tensor:
        q, _, v, *_ = inputs
        out = v.new_empty(v.shape)
        launch("delta_forward", families, q.shape[1], *map(dense_rows, inputs), out, final)
        ctx.save_for_backward(*inputs)
        ctx.families = families
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [x.new_empty(x.shape) for x in inputs[:5]]
        launch("delta_backward", ctx.families, inputs[0].shape[1], *map(dense_rows, (*inputs, grad_out)), *grads)
        return None, None, *grads, None


def _families(tree: SegmentTree) -> list[Family]:
    """Each root with its descendants, longest first, so that the threads finish together."""
    families: list[Family] = []
    places: list[tuple[Family, int]] = []
    for segment, (start, length, parent) in enumerate(zip(tree.starts, tree.lengths, tree.parents, strict=True)):
        if parent is None:
            families.append([])
        family, above = (families[-1], -1) if parent is None else places[parent]
        places.append((family, len(family)))
        family.append((segment, start, start + length, above))
    return sorted(families, key=lambda family: sum(start - end for _, start, end, _ in family))


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    tree: SegmentTree,
    initial: Tensor | None,
    keep_final: bool,
) -> tuple[Tensor, Tensor | None]:
    final = beta.new_empty(len(tree), v.shape[1], q.shape[2], v.shape[2]) if keep_final else None
    return _DeltaRule.apply(tree.derived(_families), final, q, k, v, log_decay, beta, initial), final
