from twinkle_kernels.backends.torch_efficient.packed_attention import attend as attend
