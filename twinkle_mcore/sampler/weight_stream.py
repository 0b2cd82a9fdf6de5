"""Bring a trainer's tensors to every rank, whole and one at a time, whatever its mesh."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.bridge.shards import Piece, counted_tiles
from twinkle_mcore.bridge.tiles import Shapes, Tile, whole_box
from twinkle_mcore.checkpoint.writer import Types, type_of
from twinkle_mcore.runtime.messages import gather_values, together
from twinkle_mcore.runtime.watchdog import note_progress

type NamedTensors = Iterator[tuple[str, Tensor]]


def _by_name(tiles: Iterable[Tile]) -> dict[str, list[Tile]]:
    named = defaultdict(list)
    for tile in tiles:
        named[tile.name].append(tile)
    return named


def whole_tensors(trainer: Backbone, pieces: Sequence[Piece], shapes: Shapes, dtypes: Types) -> NamedTensors:
    """Copies on the device, so that nothing done to them can reach the trainer. Every rank must take them all."""
    own, world = _by_name(counted_tiles(pieces, trainer.mesh)), trainer.groups.world
    held = gather_values({name: [tile.box for tile in tiles] for name, tiles in own.items()}, trainer.groups.host_world)

    def whole(name: str) -> Tensor:
        note_progress()
        outer = whole_box(shapes[name])
        matrix = torch.empty(outer.rows, outer.columns, dtype=type_of(name, dtypes), device=trainer.device)
        for rank, boxes in ((rank, boxes[name]) for rank, boxes in enumerate(held) if name in boxes):
            sizes = [box.rows * box.columns for box in boxes]
            flat = matrix.new_empty(sum(sizes))
            parts = [part.view(box.rows, box.columns) for box, part in zip(boxes, flat.split(sizes), strict=True)]
            if rank == world.rank():
                for part, tile in zip(parts, own[name], strict=True):
                    part.copy_(tile.values)
            if world.size() > 1:
                dist.broadcast(flat, group=world, group_src=rank)
            for box, part in zip(boxes, parts, strict=True):
                matrix[box.within(outer)] = part
        return matrix.view(shapes[name])

    return ((name, whole(name)) for name in shapes)


def deliver(trainer: Backbone, tensors: NamedTensors, receive: Callable[[NamedTensors], object]) -> None:
    """If one rank's `receive` fails, it still takes the rest of the stream, and then every rank raises."""

    def work() -> None:
        try:
            receive(pair for pair in tensors)  # closing this one leaves the stream open
        finally:
            for _ in tensors:
                pass

    together("sending weights to a sampler", trainer.groups.host_world, work)


def fill_from(tensors: NamedTensors, pieces: Sequence[Piece]) -> None:
    wanted = _by_name(tile for piece in pieces for tile in piece.tiles())
    for name, tensor in tensors:
        outer = whole_box(tensor.shape)
        for tile in wanted[name]:
            tile.values.copy_(tensor.view(outer.rows, outer.columns)[tile.box.within(outer)])
