import torch
from torch import Tensor

from twinkle_kernels.backends.cpu.native import dense_rows, launch


def convolve(rows: Tensor, taps: Tensor, sources: Tensor, activate: bool, grad: Tensor | None) -> Tensor:
    out = rows.new_empty(len(sources), rows.shape[1])
    launch("convolve", dense_rows(rows), taps, sources, activate, dense_rows(grad), out)
    return out


def correlate(grad_sums: Tensor, rows: Tensor, sources: Tensor) -> Tensor:
    by_thread = rows.new_zeros(torch.get_num_threads(), sources.shape[1], rows.shape[1], dtype=torch.float32)
    launch("correlate_taps", grad_sums, dense_rows(rows), sources, by_thread)
    return by_thread.sum(0)
