"""How many tokens a micro-batch may hold, and when activations are recomputed."""

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.runtime.log import get_logger

# Beyond these a larger micro-batch is no faster.
_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 16384, "npu": 16384}
_FEWEST_TOKENS = 512
# The rest is left for workspaces, communication buffers and fragmentation.
_USABLE_SHARE = 0.75
_STATE_BYTES = 16  # per trained weight: fp32 gradient, master and two moments


class MemoryPolicy:
    """It uses only figures that all ranks share and that do not change between runs, so plans are repeatable."""

    def __init__(
        self, backbone: Backbone, budget: int | None, granularity: str | None, method: str, layers: int
    ) -> None:
        self._backbone, self._budget, self._granularity = backbone, budget, granularity
        self.trained_weights = 0
        self._announced = False
        backbone.config.recompute_method = method
        backbone.config.recompute_num_layers = layers * backbone.architecture.options.blocks_per_layer

    def token_budget(self) -> int:
        """A longer sample gets a micro-batch of its own."""
        enough = _ENOUGH_TOKENS[self._backbone.device.type] * self._backbone.mesh.cp_world_size
        return self._budget or (enough if self._granularity == "full" else min(enough, self._tokens_that_fit()))

    def choose_recompute(self, tokens: int) -> None:
        """Set up the next call, which keeps this many tokens' activations at once."""
        if self._granularity not in ("auto", "full"):
            return
        needed = tokens > (0 if self._granularity == "full" else self._tokens_that_fit())
        self._backbone.config.recompute_granularity = "full" if needed else None
        if needed and self._granularity == "auto" and not self._announced:
            get_logger().info("Activations are recomputed for micro-batches over %d tokens.", self._tokens_that_fit())
            self._announced = True

    def _tokens_that_fit(self) -> int:
        backbone, mesh = self._backbone, self._backbone.mesh
        model_ranks = mesh.tp_world_size * mesh.pp_world_size * mesh.fsdp_world_size
        resident = backbone.weight_count * backbone.dtype.itemsize + self.trained_weights * _STATE_BYTES
        free = _USABLE_SHARE * backbone.groups.least_memory - resident / model_ranks
        return max(_FEWEST_TOKENS, int(free / self._bytes_per_token()))

    def _bytes_per_token(self) -> float:
        """Kept for the backward pass. A first pipeline stage has 1/pp of the layers, for pp micro-batches."""
        backbone, config, mesh = self._backbone, self._backbone.config, self._backbone.mesh
        query, key = config.num_attention_heads * config.kv_channels, config.num_query_groups * config.kv_channels
        attention = (6 if config.attention_output_gate else 3) * query + (1 + 2 * mesh.cp_world_size) * key
        mixing = [(mixer and mixer.kept_channels()) or attention for mixer in config.options.mixers or [None]]
        cut = sum(mixing) / len(mixing) + 3 * config.ffn_hidden_size
        per_layer = (4 * config.hidden_size + cut / mesh.tp_world_size) * backbone.dtype.itemsize
        return backbone.architecture.config.num_hidden_layers * per_layer / mesh.cp_world_size
