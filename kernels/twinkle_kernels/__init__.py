"""Fused ops for training language models on packed tokens.

Exports load on first use, so that `twinkle_kernels.binning` can be imported without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twinkle_kernels.dispatch import Verdict as Verdict
    from twinkle_kernels.dispatch import explain as explain
    from twinkle_kernels.dispatch import use_backend as use_backend
    from twinkle_kernels.layout import AttentionLayout as AttentionLayout
    from twinkle_kernels.layout import QueryRun as QueryRun
    from twinkle_kernels.ops.gated_activation import gated_activation as gated_activation
    from twinkle_kernels.ops.linear_logprobs import TokenScores as TokenScores
    from twinkle_kernels.ops.linear_logprobs import linear_logprobs as linear_logprobs
    from twinkle_kernels.ops.linear_logprobs import linear_token_scores as linear_token_scores
    from twinkle_kernels.ops.lora_linear import lora_linear as lora_linear
    from twinkle_kernels.ops.packed_attention import packed_attention as packed_attention
    from twinkle_kernels.ops.packing import gather_rows as gather_rows
    from twinkle_kernels.ops.packing import pack_padded as pack_padded
    from twinkle_kernels.ops.packing import pad_packed as pad_packed
    from twinkle_kernels.ops.packing import scatter_rows as scatter_rows
    from twinkle_kernels.ops.packing import segment_boundaries as segment_boundaries
    from twinkle_kernels.ops.packing import token_positions as token_positions
    from twinkle_kernels.ops.rms_norm import rms_norm as rms_norm
    from twinkle_kernels.ops.rms_norm import rms_norm_with_skip as rms_norm_with_skip
    from twinkle_kernels.ops.rope import rope as rope
    from twinkle_kernels.self_check import check_op as check_op

_MODULE_OF = {
    "AttentionLayout": "layout",
    "QueryRun": "layout",
    "TokenScores": "ops.linear_logprobs",
    "Verdict": "dispatch",
    "check_op": "self_check",
    "explain": "dispatch",
    "gated_activation": "ops.gated_activation",
    "gather_rows": "ops.packing",
    "linear_logprobs": "ops.linear_logprobs",
    "linear_token_scores": "ops.linear_logprobs",
    "lora_linear": "ops.lora_linear",
    "pack_padded": "ops.packing",
    "packed_attention": "ops.packed_attention",
    "pad_packed": "ops.packing",
    "rms_norm": "ops.rms_norm",
    "rms_norm_with_skip": "ops.rms_norm",
    "rope": "ops.rope",
    "scatter_rows": "ops.packing",
    "segment_boundaries": "ops.packing",
    "token_positions": "ops.packing",
    "use_backend": "dispatch",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value
