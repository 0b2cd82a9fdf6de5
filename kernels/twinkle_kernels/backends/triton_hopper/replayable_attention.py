from twinkle_kernels.backends.triton_hopper.packed_attention import BLOCKS
from twinkle_kernels.backends.triton_hopper.packed_attention import attend as attend

WIDEST_REPLAYED = max(BLOCKS)
