"""The products of a mixture of experts. Slots are sorted by expert, and a span is a run of them that is taken at once.

Here a span is one expert's slots, so that on a CPU its activations stay in cache from the gather to the last matmul.
On a device this costs one wait for the counts.
"""

from itertools import pairwise

import torch
from torch import Tensor

from twinkle_kernels.dispatch import pick_backend

# oneDNN generates code for each new row count, so on a CPU a span runs on into slots that later spans overwrite.
_CPU_ROW_MULTIPLE = 32


class Span:
    """`matrices` and `bases` have one entry per expert. A method with `whole` returns it, or one that replaces it."""

    def __init__(self, expert: int, start: int, count: int, rows: int) -> None:
        self.slots = slice(start, start + rows)
        self._expert, self._count = expert, count

    def product(self, x: Tensor, matrices: Tensor) -> Tensor:
        return x @ matrices[self._expert]

    def put_product(self, whole: Tensor, x: Tensor, matrices: Tensor) -> Tensor:
        torch.mm(x, matrices[self._expert], out=whole[self.slots])
        return whole

    def put(self, whole: Tensor, values: Tensor) -> Tensor:
        whole[self.slots] = values
        return whole

    def project(self, wide: Tensor, bases: Tensor, scale: float) -> Tensor:
        """`scale * wide @ basis.T`, for bases [experts, rank, width]."""
        return pick_backend("lora_linear", wide).project(wide, bases[self._expert], scale, None)

    def add_expanded(self, wide: Tensor, low: Tensor, bases: Tensor) -> None:
        pick_backend("lora_linear", wide).add_expanded(wide, low, bases[self._expert], None)

    def put_correlation(self, whole: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Each expert's `left.T @ right` over its own slots."""
        left, right = left[: self._count], right[: self._count]
        if self._count:
            whole[self._expert] = pick_backend("lora_linear", right).correlate(left, right, None)
        else:
            whole[self._expert] = 0
        return whole


def spans(ends: Tensor, *widths: int) -> list[Span]:
    """`ends` [experts] are the cumulative slot counts; `widths` are all the matrices' sides but LoRA's ranks."""
    bounds = [0, *ends.tolist()]
    multiple = _CPU_ROW_MULTIPLE if ends.device.type == "cpu" else 1
    return [
        Span(expert, start, end - start, min(-((start - end) // multiple) * multiple, bounds[-1] - start))
        for expert, (start, end) in enumerate(pairwise(bounds))
    ]
