"""Compiles the Triton back end for a GPU that is not there, and prints one JSON record for each compilation.

The ops are called on meta tensors through the real launchers and Triton's own cache, so the records are what that GPU
would compile. Run it with `python -m`, without the interpreter; the argument is a compute capability such as 90.
"""

import functools
import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import twinkle_kernels as kernels
from twinkle_kernels.backends import triton as backend
from twinkle_kernels.backends.triton import rotated_heads
from twinkle_kernels.backends.triton.blocks import row_block
from twinkle_kernels.backends.triton.lora_linear import _blocks
from twinkle_kernels.backends.triton_hopper import packed_attention

TOKENS = 8192
OTHER_TOKEN_COUNTS = (1, 2, 16, 17, 1000, 4097, 600_000)


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def one_size_per_choice(choose, sizes):
    return list({choose(size): size for size in sizes}.values())


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def call_every_op(tokens, dtype, widths, ranks, gain_dtypes):
    """Yields outputs. Options that are flags at run time are varied too, and must add no compilation."""
    labels = meta(tokens, dtype=torch.int64)
    for width in widths:
        x = meta(tokens, width, dtype=dtype)
        for gain in (meta(width, dtype=gain_dtype) for gain_dtype in gain_dtypes):
            yield from kernels.rms_norm(x, gain, 1e-5, residual=x)
            yield kernels.rms_norm(x[None], gain, 1e-5)
        if tokens <= TOKENS:  # More would only repeat the same tiles.
            yield kernels.linear_token_scores(x, meta(width, width, dtype=dtype).detach(), labels, argmax=True).logprobs
            head = meta(width, width, dtype=dtype)
            yield from kernels.linear_logprobs(x, head, labels, softcap=30, temperature=1, return_entropy=True)
    for kind in ("silu", "gelu", "gelu_tanh"):
        yield kernels.gated_activation(meta(tokens, 2 * width, dtype=dtype), kind)
    table = meta(tokens, 64, dtype=torch.float32).detach()
    yield kernels.rope(meta(tokens, 8, 128, dtype=dtype), table, table)
    for half in (block.columns for block in rotated_heads.BLOCKS if dtype != torch.float32):
        mixed, table = meta(tokens, 2, 4, 2 * half, dtype=dtype), meta(tokens, half, dtype=torch.float32).detach()
        yield kernels.rotated_heads(mixed, 2, table, table, (meta(2 * half, dtype=dtype).detach(),) * 2, 1e-5)[0]
    yield kernels.causal_conv(x, meta(width, 4, dtype=dtype), kernels.SegmentTree([tokens]))
    yield kernels.gated_rms_norm(x, x, meta(width, dtype=dtype), 1e-5)
    for rank in ranks:
        a, b = meta(rank, width, dtype=dtype), meta(width, rank, dtype=dtype)
        yield kernels.lora_linear(x, meta(width, width, dtype=dtype), None, a, b, dropout=0.1, seed=tokens)


def attend(tokens, dtype):
    for width in packed_attention.BLOCKS:
        q, k, v = (meta(tokens, heads, width, dtype=dtype) for heads in (4, 2, 2))
        yield kernels.packed_attention(
            q, k, v, kernels.AttentionLayout.from_lengths([tokens]), window=tokens % 7 or None
        )


def train(outputs):
    for out in outputs:
        out.backward(torch.empty_like(out), retain_graph=True)


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    backend.unavailable = lambda device, dtype: None
    run, seen = JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **kwargs):
        compiled = run(self, *args, grid=grid, warmup=True, **kwargs)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            record = {"kernel": f"{self.fn.__module__}.{self.fn.__name__}", "tokens": tokens, "constants": kwargs}
            record |= {"shared": compiled.metadata.shared, "tf32": ".tf32" in compiled.asm["ptx"]}
            print(json.dumps(record))

    JITFunction.run = compile_only
    cases = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        widths = one_size_per_choice(row_block, range(16384, 0, -16))
        ranks = one_size_per_choice(functools.partial(_blocks, meta(1, dtype=dtype)), range(16, 1025, 16))
        cases.append((dtype, widths, ranks, {dtype, torch.float32}))
    # Triton compiles other code for sizes that are not multiples of 16.
    cases.append((torch.bfloat16, [1001], [8], [torch.bfloat16]))
    with kernels.use_backend("triton"):
        for tokens, case in itertools.product((TOKENS, *OTHER_TOKEN_COUNTS), cases):
            train(call_every_op(tokens, *case))
    with kernels.use_backend("triton_hopper"):
        for tokens, dtype in itertools.product((TOKENS, *OTHER_TOKEN_COUNTS), (torch.bfloat16, torch.float16)):
            train(attend(tokens, dtype) if capability == 90 else ())


if __name__ == "__main__":
    main(int(sys.argv[1]))
