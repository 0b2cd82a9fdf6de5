"""A rank's parameters, each with its place in the Hugging Face model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from twinkle_mcore.bridge.tiles import Part, Tile, tiles_of
from twinkle_mcore.runtime.mesh import DeviceMesh


@dataclass(frozen=True, eq=False)
class Shard:
    """A parameter, or a buffer, as TP, PP and EP leave it. For experts, TP means the expert TP group."""

    parameter: Tensor
    parts: tuple[Part, ...]
    replicated: bool = False  # the same on every TP rank
    partial_gradient: bool = False  # replicated, and its gradient must be summed over the TP ranks
    tied_across_stages: bool = False  # held by both the first and the last pipeline stage
    of_experts: bool = False

    @property
    def trainable(self) -> bool:
        return isinstance(self.parameter, nn.Parameter)

    def tp_rank(self, mesh: DeviceMesh) -> int:
        return mesh.etp_rank if self.of_experts else mesh.tp_rank

    def is_original(self, mesh: DeviceMesh) -> bool:
        """False for the copies that other TP ranks and the last stage keep."""
        return not (self.replicated and self.tp_rank(mesh) > 0) and not (self.tied_across_stages and mesh.pp_rank > 0)

    def stored(self, mesh: DeviceMesh) -> "Piece":
        """What this rank stores of it: all, or its FSDP share."""
        values = self.parameter.data
        if not isinstance(values, DTensor):
            replica = mesh.expert_data_rank if self.of_experts else mesh.data_rank + mesh.cp_rank
            return Piece(self, 0, values, replica == 0)
        rank, size, first = mesh.fsdp_rank, mesh.fsdp_world_size, mesh.dp_rank == 0 and mesh.cp_rank == 0
        if self.of_experts:
            rank, size, first = mesh.expert_data_rank, mesh.expert_data_world_size, True
        rows = -(-values.shape[0] // size)
        return Piece(self, rank * rows * values.shape[1:].numel(), values.to_local(), first)


@dataclass(frozen=True, eq=False)
class Piece:
    """The elements of a shard from the flat index `start` on: its weights, or anything laid out like them."""

    shard: Shard
    start: int
    values: Tensor
    first_replica: bool  # False where a lower data rank has the same elements

    def counts(self, mesh: DeviceMesh) -> bool:
        """Across the job, the pieces that count cover each element exactly once."""
        return self.first_replica and self.shard.is_original(mesh)

    def holding(self, values: Tensor) -> "Piece":
        return Piece(self.shard, self.start, values, self.first_replica)

    def tiles(self) -> Iterator[Tile]:
        return tiles_of(self.shard.parts, self.shard.parameter.shape, self.values.detach(), self.start)


def counted_tiles(pieces: Iterable[Piece], mesh: DeviceMesh) -> list[Tile]:
    return [tile for piece in pieces if piece.counts(mesh) for tile in piece.tiles()]


def shapes_of(shards: Iterable[Shard]) -> dict[str, tuple[int, ...]]:
    return {part.name: part.shape for shard in shards for part in shard.parts}


def new_parameter(shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    return nn.Parameter(torch.zeros(tuple(shape), dtype=dtype, device=device))
