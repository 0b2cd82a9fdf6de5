"""Each op's inputs, and the ways to compute it: ours, plain PyTorch and Liger."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import twinkle_kernels as ours
from twinkle_kernels.backends.reference import gated_delta_rule as chunked_in_torch
from twinkle_kernels.bench import liger
from twinkle_kernels.bench.sizes import Size
from twinkle_kernels.ops import packing

type Compute = Callable[..., Any]

OURS, EAGER, COMPILED, FLOOR = "twinkle", "eager", "compiled", "bare-matmuls"
_EPS = 1e-6
_LORA_RANK, _LORA_SCALE = 8, 4.0
# Sample lengths, as shares of the tokens.
_SIXTEENTHS = (1, 4, 2, 3, 1, 2, 3)


@dataclass
class Case:
    """Every contender takes `inputs` in order, and is differentiated for those that require a gradient."""

    shape: str
    inputs: list[Tensor]
    ours: Compute
    eager: Compute
    peers: dict[str, Compute] = field(default_factory=dict)
    exact: Compute | None = None
    """What gives the fp32 truth, where `eager` would need too much memory."""
    module: str | None = None
    """The back ends' module that holds the op, if it has another name."""

    def contenders(self) -> dict[str, Compute]:
        return {OURS: self.ours, EAGER: self.eager, **self.peers, COMPILED: self.eager}


@dataclass
class Draw:
    device: torch.device
    dtype: torch.dtype

    def frozen(self, *shape: int, spread: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(0, spread)

    def trained(self, *shape: int, spread: float = 1.0) -> Tensor:
        return self.frozen(*shape, spread=spread).requires_grad_()


class _BareMatmuls(torch.autograd.Function):
    """A frozen head's two products and nothing else, with the logits in memory that is already mapped."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, logits: Tensor) -> Tensor:
        ctx.operands = logits, weight
        return torch.mm(hidden, weight.T, out=logits)[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return torch.mm(*ctx.operands), None, None


def _linear_logprobs(size: Size, draw: Draw) -> Case:
    def eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="none")

    def in_slices(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        slices = zip(hidden.split(512), labels.split(512), strict=True)
        return torch.cat([checkpoint(eager, rows, weight, targets, use_reentrant=False) for rows, targets in slices])

    logits = draw.frozen(0)  # Grown by the first call, so that no other contender pays for it.

    def bare_matmuls(hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        return _BareMatmuls.apply(hidden, weight, logits.resize_(size.tokens, size.vocabulary))

    return Case(
        f"{size.tokens} x {size.hidden} x {size.vocabulary}, frozen head",
        [
            draw.trained(size.tokens, size.hidden),
            draw.frozen(size.vocabulary, size.hidden, spread=2 * size.hidden**-0.5),
            torch.randint(size.vocabulary, (size.tokens,), device=draw.device),
        ],
        lambda *inputs: -ours.linear_logprobs(*inputs),  # type: ignore[operator]
        eager,
        {
            FLOOR: bare_matmuls,
            "liger-per-token": partial(liger.cross_entropy, reduction="none"),
            "liger-per-token-wide": partial(liger.cross_entropy, reduction="none", wide=True),
            "liger-fused-ce": partial(liger.cross_entropy, reduction="sum"),
            "liger-fused-ce-wide": partial(liger.cross_entropy, reduction="sum", wide=True),
            "liger-scaled-ce": liger.scaled_cross_entropy,
        },
        exact=in_slices,
    )


def _rms_norm(size: Size, draw: Draw) -> Case:
    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        stream = x + residual
        return F.rms_norm(stream, weight.shape, weight, _EPS), stream

    rows = size.tokens, size.hidden
    return Case(
        f"{size.tokens} x {size.hidden}, with residual",
        [draw.trained(*rows), draw.trained(*rows), (1 + draw.frozen(size.hidden, spread=0.1)).requires_grad_()],
        lambda x, residual, weight: ours.rms_norm(x, weight, _EPS, residual=residual),
        eager,
        {"liger": partial(liger.add_rms_norm, eps=_EPS)},
    )


def _gated_activation(size: Size, draw: Draw) -> Case:
    def eager(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    inputs = [draw.trained(size.tokens, 2 * size.ffn)]
    return Case(f"{size.tokens} x {size.ffn}, SwiGLU", inputs, ours.gated_activation, eager, {"liger": liger.swiglu})


def _rope(size: Size, draw: Draw) -> Case:
    angles = 100 * torch.rand(size.tokens, size.head_dim // 2, device=draw.device)
    tables = angles.cos(), angles.sin()
    # The peers take Hugging Face's tables: of the full width, and in the model's dtype.
    cos, sin = (table.repeat(1, 2) for table in tables)
    peer_tables = {dtype: (cos.to(dtype), sin.to(dtype)) for dtype in (draw.dtype, torch.float32)}

    def rotate(x: Tensor) -> Tensor:
        (first, second), (cos, sin) = x.chunk(2, -1), peer_tables[x.dtype]
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return Case(
        f"{size.tokens} x ({size.heads} + {size.kv_heads}) x {size.head_dim}",
        [draw.trained(size.tokens, heads, size.head_dim) for heads in (size.heads, size.kv_heads)],
        lambda q, k: (ours.rope(q, *tables), ours.rope(k, *tables)),
        lambda q, k: (rotate(q), rotate(k)),
        {"liger": lambda q, k: liger.rope(q, k, *peer_tables[q.dtype])},
    )


def _lora_linear(size: Size, draw: Draw) -> Case:
    spread = size.ffn**-0.5
    return Case(
        f"{size.tokens} x {size.ffn} x {size.hidden}, rank {_LORA_RANK}, with residual",
        [
            draw.trained(size.tokens, size.ffn),
            draw.frozen(size.hidden, size.ffn, spread=spread),
            draw.trained(_LORA_RANK, size.ffn, spread=spread),
            draw.trained(size.hidden, _LORA_RANK, spread=0.1),
            draw.trained(size.tokens, size.hidden),
        ],
        lambda x, weight, a, b, residual: ours.lora_linear(x, weight, None, a, b, scale=_LORA_SCALE, residual=residual),
        lambda x, weight, a, b, residual: residual + F.linear(x, weight) + F.linear(F.linear(x, a), b) * _LORA_SCALE,
    )


def _sample_lengths(size: Size) -> list[int]:
    return [size.tokens * share // 16 for share in _SIXTEENTHS]


def _packed_attention(size: Size, draw: Draw) -> Case:
    lengths = _sample_lengths(size)

    def each_sample(*qkv: Tensor) -> Tensor:
        samples = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in qkv), strict=True)
        outputs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in samples]
        return torch.cat([output[0].transpose(0, 1) for output in outputs])

    return Case(
        f"{size.tokens} x {size.heads}/{size.kv_heads} x {size.head_dim}, {len(lengths)} samples",
        [draw.trained(size.tokens, heads, size.head_dim) for heads in (size.heads, size.kv_heads, size.kv_heads)],
        partial(ours.packed_attention, layout=ours.AttentionLayout.from_lengths(lengths)),
        each_sample,
    )


def _causal_conv(size: Size, draw: Draw) -> Case:
    lengths, channels, taps = _sample_lengths(size), (size.heads + 2 * size.kv_heads) * size.head_dim, 4

    def each_sample(x: Tensor, weight: Tensor) -> Tensor:
        padded = (F.pad(sample.T, (taps - 1, 0)) for sample in x.split(lengths))
        return F.silu(torch.cat([F.conv1d(sample, weight[:, None], groups=channels).T for sample in padded]))

    return Case(
        f"{size.tokens} x {channels}, {taps} taps, {len(lengths)} samples",
        [draw.trained(size.tokens, channels), draw.trained(channels, taps, spread=0.5)],
        partial(ours.causal_conv, tree=ours.SegmentTree(lengths)),
        each_sample,
    )


def _gated_delta_rule(size: Size, draw: Draw) -> Case:
    tree = ours.SegmentTree(_sample_lengths(size))
    qkv = [draw.trained(size.tokens, heads, size.head_dim) for heads in (size.kv_heads, size.kv_heads, size.heads)]
    forgetting, beta = draw.frozen(2, size.tokens, size.heads).sigmoid()
    return Case(
        f"{size.tokens} x {size.heads}/{size.kv_heads} x {size.head_dim}, {len(tree)} samples",
        [*qkv, (-0.1 * forgetting).requires_grad_(), beta.clone().requires_grad_()],
        partial(ours.gated_delta_rule, tree=tree),
        lambda q, k, v, decay, beta: chunked_in_torch.scan(q, k, v, decay.float(), beta.float(), tree, None, False)[0],
    )


def _gated_rms_norm(size: Size, draw: Draw) -> Case:
    shape = size.tokens, size.heads, size.head_dim
    return Case(
        " x ".join(map(str, shape)),
        [draw.trained(*shape), draw.trained(*shape), (1 + draw.frozen(size.head_dim, spread=0.1)).requires_grad_()],
        partial(ours.gated_rms_norm, eps=_EPS),
        lambda x, gate, weight: F.rms_norm(x, weight.shape, weight, _EPS) * F.silu(gate),
    )


def _pack_padded(size: Size, draw: Draw) -> Case:
    lengths = _sample_lengths(size)
    longest = max(lengths)
    boundaries = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=draw.device)
    kept = [sample * longest + position for sample, length in enumerate(lengths) for position in range(length)]
    rows = torch.tensor(kept, device=draw.device)
    return Case(
        f"{len(lengths)} x {longest} x {size.hidden} to {size.tokens} rows",
        [draw.trained(len(lengths), longest, size.hidden)],
        lambda padded: packing.pack_padded(padded, boundaries, size.tokens),
        lambda padded: padded.flatten(0, 1).index_select(0, rows),
        module="packing",
    )


def _gather_rows(size: Size, draw: Draw) -> Case:
    return Case(
        f"{size.tokens // 2} rows of {size.tokens} x {size.hidden}",
        [draw.trained(size.tokens, size.hidden), torch.randint(size.tokens, (size.tokens // 2,), device=draw.device)],
        packing.gather_rows,
        lambda x, rows: x.index_select(0, rows),
        module="packing",
    )


def _routed_experts(size: Size, draw: Draw) -> Case:
    count, chosen, width = 32, 8, size.hidden // 2

    def fused(x: Tensor, experts: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return ours.routed_experts(x, experts, probs, ours.ExpertWeights(gate_up), ours.ExpertWeights(down))

    def eager(x: Tensor, experts: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        by_expert, order = experts.flatten().sort()
        ends = torch.searchsorted(by_expert, torch.arange(count, device=x.device), right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // chosen], gate_up.mT, offs=ends).chunk(2, 1)
        outputs = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)[order.argsort()]
        return (outputs.unflatten(0, probs.shape) * probs[:, :, None]).sum(1)

    return Case(
        f"{size.tokens} x {size.hidden}, {chosen} of {count} frozen experts of width {width}",
        [
            draw.trained(size.tokens, size.hidden),
            torch.rand(size.tokens, count, device=draw.device).topk(chosen).indices,
            draw.trained(size.tokens, chosen),
            draw.frozen(count, 2 * width, size.hidden, spread=size.hidden**-0.5),
            draw.frozen(count, size.hidden, width, spread=width**-0.5),
        ],
        fused,
        eager,
    )


CASES: dict[str, Callable[[Size, Draw], Case]] = {
    "linear_logprobs": _linear_logprobs,
    "rms_norm": _rms_norm,
    "gated_activation": _gated_activation,
    "rope": _rope,
    "lora_linear": _lora_linear,
    "packed_attention": _packed_attention,
    "causal_conv": _causal_conv,
    "gated_delta_rule": _gated_delta_rule,
    "gated_rms_norm": _gated_rms_norm,
    "routed_experts": _routed_experts,
    "pack_padded": _pack_padded,
    "gather_rows": _gather_rows,
}
