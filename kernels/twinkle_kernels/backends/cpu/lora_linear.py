from torch import Tensor

from twinkle_kernels.backends.cpu.native import dense_rows, launch
from twinkle_kernels.backends.reference import lora_linear as reference
from twinkle_kernels.backends.reference.lora_linear import Mask

# Above this rank a product is bound by arithmetic, not memory, so torch runs it unless there is a mask to fuse.
MAX_THIN_RANK = 64
# Up to this many tokens, torch would spend much of its time on rearranging a tall basis.
FEW_TOKENS = 128


def project(wide: Tensor, basis: Tensor, scale: float, mask: Mask) -> Tensor:
    tokens, rank = wide.shape[0], basis.shape[0]
    if mask is None and rank > MAX_THIN_RANK and tokens > FEW_TOKENS:
        return reference.project(wide, basis, scale, mask)
    low = wide.new_empty(tokens, rank)
    launch("lora_project", dense_rows(wide), dense_rows(basis), scale, mask, low)
    return low


def add_expanded(wide: Tensor, low: Tensor, basis: Tensor, mask: Mask) -> None:
    if mask is None and len(basis) > MAX_THIN_RANK:
        reference.add_expanded(wide, low, basis, mask)
    else:
        launch("lora_expand", dense_rows(low), dense_rows(basis), mask, wide)


def correlate(low: Tensor, wide: Tensor, mask: Mask) -> Tensor:
    if mask is None and low.shape[1] > MAX_THIN_RANK:
        return reference.correlate(low, wide, mask)
    basis = wide.new_empty(low.shape[1], wide.shape[1])
    launch("lora_correlate", dense_rows(low), dense_rows(wide), mask, basis)
    return basis
