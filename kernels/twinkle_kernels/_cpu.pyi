from collections.abc import Sequence

from twinkle_kernels.layout import QueryRun

class Activation:
    silu: Activation
    gelu: Activation
    gelu_tanh: Activation

class AttentionProblem:
    def __init__(self, runs: Sequence[QueryRun], heads: int, kv_heads: int, scale: float, window: int | None, /): ...

class Kernels: ...  # Its methods are declared in csrc/cpu/kernels.h.

def supported_kernels() -> dict[str, Kernels]: ...
