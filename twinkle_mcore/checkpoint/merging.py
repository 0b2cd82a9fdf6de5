"""Add an adapter to a copy of a base tensor."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from twinkle_mcore.bridge.lora_config import PEFT_PREFIX, Target
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.tiles import whole_box

_MERGED_AT_ONCE = 1 << 18  # elements; the fp32 arithmetic then stays in cache


def merged(
    name: str, base: Tensor, first_row: int, trained: Mapping[str, Tensor], targets: Mapping[str, Target]
) -> Tensor:
    """`base` is the rows of the tensor `name` from `first_row` on, and `trained` holds an adapter's fp32 tensors."""
    rows, columns = whole_box(base.shape)[2:]
    if name not in targets:
        whole = trained.get(PEFT_PREFIX + name)
        return base if whole is None else whole.reshape(-1, columns)[first_row : first_row + rows]
    target, result, band = targets[name], base.new_empty(rows, columns), max(1, _MERGED_AT_ONCE // columns)
    done, matrix = 0, base.reshape(rows, columns)
    for left, right in _factors(target, trained[target.a], trained[target.b], first_row, first_row + rows):
        for factor in left.split(band):
            own = slice(done, done := done + len(factor))
            result[own] = torch.addmm(matrix[own].float(), factor, right, alpha=target.scale)
    return result.view(base.shape)


def _factors(target: Target, a: Tensor, b: Tensor, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs whose products, one below the other, are those rows of the update."""
    if target.kind is Kind.EMBEDDING:
        a, b = b.T, a.T
    height = len(b)
    a, b = a.unflatten(0, (-1, target.rank)), b.reshape(height, target.rank, -1)
    for expert in range(start // height, -(-stop // height)):
        yield b[max(0, start - expert * height) : stop - expert * height, :, expert], a[expert]
