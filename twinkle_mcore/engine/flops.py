"""The arithmetic that training on some samples needs, without recomputation, filler or frozen weights' gradients."""

from collections import Counter
from collections.abc import Sequence

from twinkle_mcore.engine.inventory import Block, Inventory


class TrainingFlops:
    """Each multiplication by a weight is done forward, for the input's gradient, and if it is trained for its own."""

    def __init__(self, inventory: Inventory) -> None:
        architecture, share = inventory.architecture, inventory.share_of_experts

        def matmuls(block: Block) -> float:
            return 4 * block.weights.active(share) + (6 if inventory.is_lora else 2) * block.trained.active(share)

        self._per_token, self._per_label = sum(map(matmuls, inventory.layer_blocks())), matmuls(inventory.head)
        queries_per_key = architecture.config.num_attention_heads // architecture.kv_heads
        windows = architecture.options.windows or (None,) * len(inventory.layers)
        self._per_pair: Counter[int | None] = Counter()  # by window
        for layer, window in zip(inventory.layers, windows, strict=True):
            self._per_pair[window] += 6 * queries_per_key * inventory.key_value_channels(layer.mixer)

    def __call__(self, spans: Sequence[tuple[int, int]], labels: int) -> float:
        """A span is a segment: how many tokens it follows, and its length."""
        attention = sum(
            flops * (_pairs(before + length, window) - _pairs(before, window))
            for window, flops in self._per_pair.items()
            for before, length in spans
        )
        return self._per_token * sum(length for _, length in spans) + self._per_label * labels + attention


def _pairs(length: int, window: int | None) -> int:
    """Of a query and a key that it sees."""
    window = min(window or length, length)
    return length * window - window * (window - 1) // 2
