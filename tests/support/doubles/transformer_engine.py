"""The parts of Transformer Engine that we call, in plain PyTorch, with their argument names and input checks."""

import collections
import enum
import itertools
from dataclasses import dataclass

import torch
from torch import nn

calls = collections.Counter()


class DType(enum.Enum):
    kFloat16 = torch.float16
    kBFloat16 = torch.bfloat16
    kFloat8E4M3 = torch.float8_e4m3fn
    kFloat8E5M2 = torch.float8_e5m2


class DotProductAttention(nn.Module):
    def __init__(self, num_attention_heads, kv_channels, num_gqa_groups=None, *, qkv_format="sbhd", softmax_scale=None):
        super().__init__()
        assert qkv_format == "thd"
        self.heads, self.groups, self.width = num_attention_heads, num_gqa_groups or num_attention_heads, kv_channels
        self.scale = softmax_scale or kv_channels**-0.5
        self.unfused_attention = nn.Identity()

    def has_fused_kernel(self, attn_mask_type, window_size):
        return True

    def forward(
        self, q, k, v, /, *, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, attn_mask_type, window_size
    ):
        assert q.shape[1:] == (self.heads, self.width) and k.shape[1:] == v.shape[1:] == (self.groups, self.width)
        assert all(x.stride() == (x[0].numel(), self.width, 1) and not x.storage_offset() for x in (q, k, v))
        assert cu_seqlens_q.dtype == cu_seqlens_kv.dtype == torch.int32
        assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_kv.diff().max() <= max_seqlen_kv
        assert attn_mask_type in ("padding_causal", "padding_causal_bottom_right") and window_size[1] == 0
        if not self.has_fused_kernel(attn_mask_type, window_size):
            self.unfused_attention(q)
            calls["unfused attention"] += 1
        calls["attention"] += 1
        keys, values = (x.float().repeat_interleave(self.heads // self.groups, 1) for x in (k, v))
        spans = (itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_kv))
        outputs = []
        for (first, last), (start, end) in zip(*spans, strict=True):
            shift = (end - start) - (last - first) if attn_mask_type.endswith("bottom_right") else 0
            distance = torch.arange(last - first)[:, None] + shift - torch.arange(end - start)
            hidden = (distance < 0) | ((distance > window_size[0]) & (window_size[0] >= 0))
            scores = torch.einsum("qhd,khd->hqk", q[first:last].float(), keys[start:end]) * self.scale
            weights = scores.masked_fill(hidden, -torch.inf).softmax(2)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values[start:end]))
        return torch.cat(outputs).flatten(1).to(q.dtype)


def rmsnorm_fwd(input, weight, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma):
    calls["norm"] += 1
    assert input.ndim == 2 and len(input) and input.is_contiguous() and input.dtype == weight.dtype
    assert ln_out is quantizer is None
    rsigma = (input.float().square().mean(1) + eps).rsqrt()
    return (input * rsigma[:, None] * (weight.float() + zero_centered_gamma)).to(otype.value), None, rsigma


def rmsnorm_bwd(dz, x, rsigma, gamma, sm_margin, zero_centered_gamma, /):
    unit, scaled = x * rsigma[:, None], dz * (gamma.float() + zero_centered_gamma)
    dx = (scaled - unit * (scaled * unit).mean(1, keepdim=True)) * rsigma[:, None]
    return dx.to(x.dtype), (dz * unit).sum(0).to(gamma.dtype)


@dataclass
class Float8TensorStorage:
    values: torch.Tensor
    quantizer: "Float8CurrentScalingQuantizer"


class Float8CurrentScalingQuantizer:
    def __init__(self, fp8_dtype, device, *, rowwise=True, columnwise=True):
        self.dtype, self.rowwise_usage, self.columnwise_usage = fp8_dtype, rowwise, columnwise

    def rounded(self, values):
        largest = torch.finfo(self.dtype.value).max
        scale = largest / values.abs().max() if values.any() else 1.0
        return (values * scale).clamp(-largest, largest).to(self.dtype.value).float() / scale

    def __call__(self, tensor):
        assert tensor.is_contiguous() and tensor.dtype == torch.bfloat16
        return Float8TensorStorage(self.rounded(tensor.detach().float()), self)


def general_gemm(A, B, out_dtype=None, *, layout="TN", use_split_accumulator=False, grad=False):
    calls[f"fp8 {layout}"] += 1
    assert layout in ("TN", "NN", "NT") and not A.quantizer.dtype == B.quantizer.dtype == DType.kFloat8E5M2
    assert A.quantizer.rowwise_usage if layout[0] == "T" else A.quantizer.columnwise_usage
    assert B.quantizer.columnwise_usage if layout[1] == "T" else B.quantizer.rowwise_usage
    left, right = B.values.T if layout[1] == "T" else B.values, A.values.T if layout[0] == "T" else A.values
    assert len(left) % 8 == len(right) % 16 == right.shape[1] % 8 == 0
    return (left @ right).to(out_dtype), None, None, None


def is_fp8_available(return_reason=False):
    return (True, "") if return_reason else True


MODULES = {
    "transformer_engine": {},
    "transformer_engine.pytorch": {
        "DotProductAttention": DotProductAttention,
        "Float8CurrentScalingQuantizer": Float8CurrentScalingQuantizer,
        "is_fp8_available": is_fp8_available,
    },
    "transformer_engine.pytorch.constants": {"TE_DType": {dtype.value: dtype for dtype in DType}},
    "transformer_engine.pytorch.cpp_extensions": {
        "DType": DType,
        "general_gemm": general_gemm,
        "rmsnorm_bwd": rmsnorm_bwd,
        "rmsnorm_fwd": rmsnorm_fwd,
    },
}
