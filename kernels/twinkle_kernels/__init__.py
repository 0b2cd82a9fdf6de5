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
    "linear_logprobs": "ops.linear_logprobs",
    "linear_token_scores": "ops.linear_logprobs",
    "lora_linear": "ops.lora_linear",
    "packed_attention": "ops.packed_attention",
    "rms_norm": "ops.rms_norm",
    "rms_norm_with_skip": "ops.rms_norm",
    "rope": "ops.rope",
    "use_backend": "dispatch",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value
