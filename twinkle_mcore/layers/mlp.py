"""The dense MLP."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor

from twinkle_kernels import gated_activation
from twinkle_mcore.layers.context import TokenContext
from twinkle_mcore.layers.linear import ColumnLinear, RowLinear, with_bias
from twinkle_mcore.layers.options import StackConfig

_UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class PackedMLP(MLP):
    def __init__(
        self, config: StackConfig, pg_collection: Any, width: int | None = None, **_megatron_only: Any
    ) -> None:
        config, bias = copy.copy(config), config.options.mlp_bias
        config.ffn_hidden_size = width or config.ffn_hidden_size
        linears = MLPSubmodules(linear_fc1=with_bias(ColumnLinear, bias), linear_fc2=with_bias(RowLinear, bias))
        super().__init__(
            config,
            linears,
            ffn_hidden_size=config.ffn_hidden_size,
            tp_group=pg_collection.tp,
            pg_collection=pg_collection,
        )

    def forward(self, hidden: Tensor, context: TokenContext, residual: Tensor | None) -> Tensor:
        wide, kind = self.linear_fc1(hidden, context), self.config.activation
        activated = gated_activation(wide, kind) if self.config.gated_linear_unit else _UNGATED[kind](wide)
        return self.linear_fc2(activated, context, residual)
