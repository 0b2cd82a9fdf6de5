"""Gated DeltaNet over packed samples. Its tensors have the names and the layout of Megatron's own."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from torch import Tensor, nn

from twinkle_kernels import (
    causal_conv,
    causal_conv_with_states,
    gated_delta_rule,
    gated_delta_rule_with_states,
    gated_rms_norm,
)
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.linear import column_linear, row_linear
from twinkle_mcore.layers.options import Mixer, StackConfig
from twinkle_mcore.layers.recompute import recompute_if_selected


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Mixer):
    symbol: ClassVar[str] = "G"

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int

    def build(self, config: StackConfig, layer_number: int, pg_collection: Any) -> nn.Module:
        return PackedGatedDelta(self, config, pg_collection)

    def tp_widths(self) -> dict[str, int]:
        return {"gated delta key heads": self.key_heads}

    def kept_channels(self) -> int:
        # The projection, the convolution and a library's copy of it, and the output before and after its norm.
        return 6 * (self.key_heads * self.key_width + self.value_heads * self.value_width)

    def sections(self, key_heads: int) -> list[int]:
        """The channels of q, k, v, the output gate, beta and the decay that go with this many key heads."""
        heads = key_heads * self.value_heads // self.key_heads
        keys, values = key_heads * self.key_width, heads * self.value_width
        return [keys, keys, values, values, heads, heads]


class _Weight(nn.Module):
    def __init__(self, *shape: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype))


class PackedGatedDelta(nn.Module):
    """TP ranks hold different heads. CP ranks trade their tokens of all heads for all tokens of some heads."""

    def __init__(self, sizes: GatedDelta, config: StackConfig, pg_collection: Any) -> None:
        super().__init__()
        self.sizes, self.config, self.cp_group = sizes, config, pg_collection.cp
        self.key_heads = sizes.key_heads // pg_collection.tp.size()
        whole, own, dtype = sizes.sections(sizes.key_heads), sizes.sections(self.key_heads), config.params_dtype
        self.A_log, self.dt_bias = (nn.Parameter(torch.empty(own[-1], dtype=dtype)) for _ in range(2))
        self.in_proj = column_linear(config.hidden_size, sum(whole), config, pg_collection.tp)
        self.conv1d = _Weight(sum(own[:3]), 1, sizes.taps, dtype=dtype)
        self.out_norm = _Weight(sizes.value_width, dtype=dtype)
        self.out_proj = row_linear(whole[2], config.hidden_size, config, pg_collection.tp)

    def forward(self, hidden: Tensor, context: TokenContext, residual: Tensor | None) -> Tensor:
        mixed = self.in_proj(hidden, context)
        return self.out_proj(
            recompute_if_selected(self.config, "core_attn", self._mix, mixed, context), context, residual
        )

    def _mix(self, mixed: Tensor, context: TokenContext) -> Tensor:
        keys, _, values, _, heads, _ = self.sizes.sections(self.key_heads)
        qkv, gate, rates = mixed.split([2 * keys + values, values, 2 * heads], 1)
        a_log, dt_bias = (context.adapter.tensor(self, name) for name in ("A_log", "dt_bias"))
        scan = self._scan if context.cache is not None or self.cp_group.size() == 1 else self._scan_across_ranks
        out = scan(qkv, rates, context.adapter.tensor(self.conv1d, "weight").squeeze(1), a_log, dt_bias, context)
        out, gate = (x.unflatten(1, (heads, -1)) for x in (out, gate))
        gain = context.adapter.tensor(self.out_norm, "weight")
        return gated_rms_norm(out, gate, gain, self.config.layernorm_epsilon).flatten(1)

    def _scan(
        self, qkv: Tensor, rates: Tensor, taps: Tensor, a_log: Tensor, dt_bias: Tensor, context: TokenContext
    ) -> Tensor:
        """The whole stream, for any number of heads."""
        if context.cache is None:
            operands = self._operands(causal_conv(qkv, taps, context.tree), rates, a_log, dt_bias)
            return gated_delta_rule(*operands, context.tree).flatten(1)
        window, state = context.cache.states(self)
        convolved, window = causal_conv_with_states(qkv, taps, context.tree, window)
        operands = self._operands(convolved, rates, a_log, dt_bias)
        out, state = gated_delta_rule_with_states(*operands, context.tree, state)
        context.cache.keep_states(self, window, state)
        return out.flatten(1)

    def _operands(
        self, convolved: Tensor, rates: Tensor, a_log: Tensor, dt_bias: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The delta rule's q, k, v, log decay and beta."""
        sizes = self.sizes
        parts = convolved.split(sizes.sections(len(a_log) * sizes.key_heads // sizes.value_heads)[:3], 1)
        widths = (sizes.key_width, sizes.key_width, sizes.value_width)
        q, k, v = (part.unflatten(1, (-1, width)) for part, width in zip(parts, widths, strict=True))
        write, forget = rates.float().chunk(2, 1)
        return q, k, v, -a_log.float().exp() * F.softplus(forget + dt_bias), write.sigmoid()

    def _scan_across_ranks(
        self, qkv: Tensor, rates: Tensor, taps: Tensor, a_log: Tensor, dt_bias: Tensor, context: TokenContext
    ) -> Tensor:
        ranks, rank, places = self.cp_group.size(), self.cp_group.rank(), context.gathered_places
        share = -(-self.key_heads // ranks)
        sections = self.sizes.sections(self.key_heads)[:3]

        def dealt(*parts: Tensor) -> Tensor:
            """[ranks, rows, each part's channels for that rank]. Heads of zeros make the shares equal."""
            padded = (F.pad(x, (0, x.shape[1] // self.key_heads * (share * ranks - self.key_heads))) for x in parts)
            return torch.cat([x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in padded], 2)

        gathered = tp.all_to_all(self.cp_group, dealt(*qkv.split(sections, 1), *rates.chunk(2, 1))).flatten(0, 1)
        stream = torch.empty_like(gathered).index_copy_(0, places, gathered)
        taps = dealt(*taps.T.split(sections, 1))[rank].T
        a_log, dt_bias = (dealt(x[None])[rank, 0] for x in (a_log, dt_bias))
        qkv, rates = stream.split([len(taps), 2 * len(a_log)], 1)
        out = self._scan(qkv, rates, taps, a_log, dt_bias, context)
        returned = tp.all_to_all(self.cp_group, out.index_select(0, places)).unflatten(0, (ranks, -1))
        return returned.transpose(0, 1).flatten(1)[:, : sections[2]]
