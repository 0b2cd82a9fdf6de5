"""What travels with a micro-batch through the layers."""

from dataclasses import dataclass

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from twinkle_kernels import AttentionLayout, SegmentTree
from twinkle_mcore.layers.adapter import AdapterWeights
from twinkle_mcore.layers.rotary import RotaryTables
from twinkle_mcore.layers.router_ledger import RouterLedger
from twinkle_mcore.runtime.seeds import derive_seed


@dataclass(kw_only=True)
class TokenContext(PackedSeqParams):
    """No layer keeps state between calls, so a recomputed layer sees exactly what its first run saw."""

    layout: AttentionLayout
    tree: SegmentTree  # of the whole stream, over all CP ranks
    gathered_places: Tensor  # in that stream, of each CP rank's tokens in turn
    rotary: RotaryTables
    adapter: AdapterWeights
    dropout_seed: int | None  # None switches dropout off
    ledger: RouterLedger | None = None

    def dropout(self, module: nn.Module, shard: int = 0) -> tuple[float, int]:
        """The LoRA dropout rate at a module, and the seed of its masks."""
        rate = self.adapter.lora[module].dropout
        if self.dropout_seed is None or not rate:
            return 0.0, 0
        return rate, derive_seed(self.dropout_seed, module.site_name, shard)
