"""The public ops: argument checks and autograd. The arithmetic is in `twinkle_kernels.backends`."""
