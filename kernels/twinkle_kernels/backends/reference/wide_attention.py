"""`packed_attention` for heads too wide for FlashAttention. As an op of its own, it is picked and checked apart."""

from twinkle_kernels.backends.reference.packed_attention import attend as attend
