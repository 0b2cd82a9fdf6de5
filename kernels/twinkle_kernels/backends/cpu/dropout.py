from torch import Tensor

from twinkle_kernels.backends.cpu.native import dense_rows, launch


def drop(x: Tensor, probability: float, seed: int) -> Tensor:
    out = x.new_empty(x.shape)
    launch("dropout", dense_rows(x), None, probability, seed, out)
    return out


def add_dropped(total: Tensor, x: Tensor, probability: float, seed: int) -> None:
    launch("dropout", dense_rows(x), total, probability, seed, total)
