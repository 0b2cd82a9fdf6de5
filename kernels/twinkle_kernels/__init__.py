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
    from twinkle_kernels.ops.causal_conv import causal_conv as causal_conv
    from twinkle_kernels.ops.causal_conv import causal_conv_with_states as causal_conv_with_states
    from twinkle_kernels.ops.gated_activation import gated_activation as gated_activation
    from twinkle_kernels.ops.gated_delta_rule import gated_delta_rule as gated_delta_rule
    from twinkle_kernels.ops.gated_delta_rule import gated_delta_rule_with_states as gated_delta_rule_with_states
    from twinkle_kernels.ops.gated_rms_norm import gated_rms_norm as gated_rms_norm
    from twinkle_kernels.ops.linear_logprobs import TokenScores as TokenScores
    from twinkle_kernels.ops.linear_logprobs import linear_logprobs as linear_logprobs
    from twinkle_kernels.ops.linear_logprobs import linear_token_scores as linear_token_scores
    from twinkle_kernels.ops.lora_linear import lora_linear as lora_linear
    from twinkle_kernels.ops.packed_attention import attention_replays as attention_replays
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
    from twinkle_kernels.ops.rotated_heads import rotated_heads as rotated_heads
    from twinkle_kernels.ops.routed_experts import ExpertWeights as ExpertWeights
    from twinkle_kernels.ops.routed_experts import routed_experts as routed_experts
    from twinkle_kernels.ops.routed_experts import sorted_experts as sorted_experts
    from twinkle_kernels.segments import SegmentTree as SegmentTree
    from twinkle_kernels.self_check import check_op as check_op

_MODULE_OF = {
    "AttentionLayout": "layout",
    "ExpertWeights": "ops.routed_experts",
    "QueryRun": "layout",
    "SegmentTree": "segments",
    "TokenScores": "ops.linear_logprobs",
    "Verdict": "dispatch",
    "attention_replays": "ops.packed_attention",
    "causal_conv": "ops.causal_conv",
    "causal_conv_with_states": "ops.causal_conv",
    "check_op": "self_check",
    "explain": "dispatch",
    "gated_activation": "ops.gated_activation",
    "gated_delta_rule": "ops.gated_delta_rule",
    "gated_delta_rule_with_states": "ops.gated_delta_rule",
    "gated_rms_norm": "ops.gated_rms_norm",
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
    "rotated_heads": "ops.rotated_heads",
    "routed_experts": "ops.routed_experts",
    "scatter_rows": "ops.packing",
    "segment_boundaries": "ops.packing",
    "sorted_experts": "ops.routed_experts",
    "token_positions": "ops.packing",
    "use_backend": "dispatch",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value
