from torch import Tensor

from twinkle_kernels.backends.cpu.native import dense_rows, launch


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch("rope", dense_rows(x), dense_rows(cos), dense_rows(sin), direction, out)
    return out
