"""Bytes on a rank for each token that its TP group holds, following what the layers and kernels keep."""

import functools
from typing import NamedTuple

from twinkle_mcore.engine.inventory import Block, Inventory, Layer
from twinkle_mcore.runtime.mesh import DeviceMesh

_FP32 = 4
_ROUTER_COPIES = 3  # of the fp32 scores for all experts
_DISPATCH_COPIES = 3  # of the routed rows, while they are permuted, sent and sorted


class Usage(NamedTuple):
    kept: float  # from the forward pass to the backward pass
    passing: float  # more, while the backward pass is in this layer


class Activations:
    """Experts are taken to be evenly loaded."""

    def __init__(self, inventory: Inventory, mesh: DeviceMesh, itemsize: int, recomputed: tuple[str, ...]) -> None:
        self._inventory, self._architecture, self._mesh = inventory, inventory.architecture, mesh
        self._options, self._itemsize = self._architecture.options, itemsize
        self._hidden = self._architecture.config.hidden_size
        self._token_share = 1 / mesh.tp_world_size if mesh.sequence_parallel or self._options.experts else 1
        self.stream = self._hidden * self._token_share * itemsize  # between two layers
        self._usage_of = functools.cache(lambda layer: self._of_layer(layer, recomputed))
        self.layers = list(map(self._usage_of, inventory.layers))

    def _of_layer(self, layer: Layer, recomputed_regions: tuple[str, ...]) -> Usage:
        tp, size = self._mesh.tp_world_size, self._itemsize
        projected = layer.attention.widening.channels / tp * size
        core = self._attention_core(layer) * size
        experts = self._experts(layer.mlp) if layer.has_experts else Usage(0, 0)
        regions = {
            "core_attn": max(core - projected, 0),
            "mlp": self._around(layer.mlp) + layer.mlp.widening.channels / tp * size + experts.kept,
        }
        inputs = self._options.blocks_per_layer * self.stream
        kept = inputs + self._around(layer.attention) + core + regions["mlp"]
        dropped = [regions[name] for name in recomputed_regions]
        gradients = max(core, (layer.mlp.widening.channels + layer.mlp.narrowing.channels) / tp * size, experts.passing)
        return Usage(kept - sum(dropped), gradients + 2 * self._hidden * size + max(dropped, default=0))

    def key_value_part(self, layer: Layer) -> float:
        """Of what the layer keeps for a token."""
        channels = self._inventory.key_value_channels(layer.mixer) * self._mesh.cp_world_size / self._mesh.tp_world_size
        return channels * self._itemsize / self._usage_of(layer).kept

    def of_head(self) -> float:
        """With every token labelled: gathered, chosen and normalized rows, and their fp32 gradient twice."""
        return self._hidden * (4 * self._itemsize + 2 * _FP32)

    def _around(self, block: Block) -> float:
        """The inputs of a block's linear layers, and of a norm after it."""
        channels = 2 * block.replicated.channels + self._options.output_norms * self._hidden * self._token_share
        if block.widening.keep_input:
            # An adapter keeps the gathered tokens. Megatron's own layer gathers them again.
            is_gathered = self._inventory.is_lora and not block.replicated.channels
            channels += self._hidden * (1 if is_gathered else self._token_share)
        if block.narrowing.keep_input:
            channels += block.narrowing.channels / self._mesh.tp_world_size
        return channels * self._itemsize

    def _attention_core(self, layer: Layer) -> float:
        """Channels from the projections to the output, which `_around` has counted if its linear layer keeps it."""
        block, tp, cp = layer.attention, self._mesh.tp_world_size, self._mesh.cp_world_size
        key_value = self._inventory.key_value_channels(layer.mixer)
        projected, output = block.widening.channels, block.narrowing.channels
        if layer.mixer is not None:
            if (own := layer.mixer.kept_channels()) is not None:
                return (own - output * block.narrowing.keep_input) / tp
            # Queries and keys that are put together from the projections; values that are a view of them.
            keys = key_value - output
            return (keys + (cp * key_value if cp > 1 else projected) + output * (not block.narrowing.keep_input)) / tp
        gate = projected - output - key_value
        sharers = max(1, tp // self._architecture.kv_heads)
        keys = key_value * sharers * cp if cp > 1 else key_value * sharers // 2
        # Without CP the values are a view of the projections, which so stay.
        stays = cp == 1 or self._options.qk_norm
        return (stays * projected * sharers + output * (2 - block.narrowing.keep_input) + keys + 2 * gate) / tp

    def _experts(self, block: Block) -> Usage:
        experts, mesh = self._options.experts, self._mesh
        assert experts is not None
        slots = experts.per_token * self._token_share
        rows, projected = slots * mesh.etp_world_size * self._hidden, slots * 2 * experts.width
        is_dispatched = mesh.ep_world_size * mesh.etp_world_size > 1
        router = _FP32 * (_ROUTER_COPIES * experts.count + block.replicated.keep_input * self._hidden)
        kept = (projected + (rows if is_dispatched else self._hidden * self._token_share)) * self._itemsize
        passing = (2 * projected + rows * (_DISPATCH_COPIES if is_dispatched else 2)) * self._itemsize
        return Usage(kept + router * self._token_share, passing)
