import torch
from torch import Tensor

from twinkle_kernels.backends.cuda.native import launch

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def boundaries(lengths: Tensor) -> Tensor:
    out = lengths.new_empty(len(lengths) + 1, dtype=torch.int32)
    launch("boundaries", lengths, out)
    return out


def positions(boundaries: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    position, segment = (boundaries.new_empty(tokens, dtype=torch.int64) for _ in range(2))
    launch("positions", boundaries, position, segment)
    return position, segment


def pack(padded: Tensor, boundaries: Tensor, tokens: int) -> Tensor:
    out = padded.new_empty(tokens, padded.shape[2])
    launch("pack", padded, boundaries, out)
    return out


def pad(packed: Tensor, boundaries: Tensor, longest: int, fill: float = 0) -> Tensor:
    out = packed.new_empty(len(boundaries) - 1, longest, packed.shape[1])
    fill_bits = torch.full((), fill, dtype=out.dtype, device="cpu").view(_INTEGER_OF_SIZE[out.element_size()])
    launch("pad", packed, boundaries, longest, int(fill_bits), out.flatten(0, 1))
    return out


def gather(x: Tensor, rows: Tensor) -> Tensor:
    out = x.new_empty(len(rows), x.shape[1])
    launch("gather", x, rows, out)
    return out


def scatter(x: Tensor, rows: Tensor, count: int) -> Tensor:
    out = x.new_empty(count, x.shape[1])
    launch("scatter", x, *rows.sort(stable=True), out)
    return out
