"""Run micro-batches under Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func, get_schedule_table
from torch import Tensor

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.layers.model import PackedModel

type _Shape = tuple[int, int, int]


class PlannedCommunicator(P2PCommunicator):
    """Knows every tensor's shape from the plan, where Megatron would send it ahead and wait for the device."""

    def __init__(self, backbone: Backbone, token_counts: Sequence[int]) -> None:
        super().__init__(backbone.groups.pp, backbone.config)
        mesh, config = backbone.mesh, backbone.config
        share = mesh.tp_world_size if config.sequence_parallel else 1
        order = get_schedule_table(len(token_counts), mesh.vpp_size, mesh.pp_world_size)

        def arriving(is_end_stage: bool) -> Iterator[_Shape]:
            # The chunk that a pass visits first gets nothing on the stage where that pass begins.
            batches = (batch for batch, visit in order if visit > 0 or not is_end_stage)
            return ((token_counts[batch] // share, 1, config.hidden_size) for batch in batches)

        self._activations = arriving(mesh.pp_rank == 0)
        self._gradients = arriving(mesh.pp_rank == mesh.pp_world_size - 1)

    def _communicate_shapes(self, _send_next: Any, _send_prev: Any, recv_prev: bool, recv_next: bool) -> Any:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None


def run_schedule(
    backbone: Backbone,
    count: int,
    tokens_in: Callable[[int], int],
    forward: Callable[[int, PackedModel], Any],
    loss: Callable[[int, Any], Tensor],
    *,
    backward: bool,
) -> None:
    """`forward` runs a micro-batch through a chunk; `loss` turns the last chunk's output into a scalar."""
    mesh = backbone.mesh
    # Only a pipeline needs the sizes ahead, which takes packing every micro-batch before the first runs.
    token_counts = [tokens_in(index) for index in range(count)] if mesh.pp_world_size > 1 else []

    def forward_step(indices: Iterator[int], chunk: PackedModel) -> tuple[Any, Callable[[Any], Any]]:
        index = next(indices)
        return forward(index, chunk), lambda output: (loss(index, output), 0, None)

    schedule = get_forward_backward_func(mesh.pp_world_size, backbone.config.virtual_pipeline_model_parallel_size)
    with torch.set_grad_enabled(backward):
        schedule(
            forward_step_func=forward_step,
            data_iterator=[iter(range(count)) for _ in backbone.chunks],
            model=backbone.chunks,
            num_microbatches=count,
            seq_length=max(token_counts, default=0),
            micro_batch_size=1,
            forward_only=not backward,
            p2p_communicator=PlannedCommunicator(backbone, token_counts) if mesh.pp_world_size > 1 else None,
            pg_collection=backbone.collection,
        )
