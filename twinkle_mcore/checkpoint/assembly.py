"""Put whole tensors together on the first rank, one at a time, from the tiles that the ranks hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from twinkle_mcore.bridge.tiles import Box, Shapes, Tile, whole_box
from twinkle_mcore.checkpoint.writer import Types, type_of
from twinkle_mcore.runtime.messages import gather_values
from twinkle_mcore.runtime.watchdog import note_progress


def assemble(tiles: Sequence[Tile], shapes: Shapes, dtypes: Types, group: dist.ProcessGroup) -> Iterator[Tensor]:
    """Yields on the first rank only, but every rank must run it to its end. A result may share the tile's memory."""
    own: dict[str, list[Tile]] = defaultdict(list)
    for tile in tiles:
        own[tile.name].append(tile)
    senders: dict[str, dict[int, list[Box]]] = defaultdict(dict)
    for rank, boxes in enumerate(gather_values({name: [t.box for t in held] for name, held in own.items()}, group)):
        for name in boxes if rank else ():
            senders[name][rank] = boxes[name]

    def tensors() -> Iterator[Tensor]:
        for name, shape in shapes.items():
            note_progress()
            dtype = type_of(name, dtypes)
            if group.rank() == 0:
                yield _receive(own[name], senders[name], shape, dtype, group)
            elif own[name]:
                flat = torch.cat([tile.values.to("cpu", dtype).flatten() for tile in own[name]])
                dist.send(flat, group=group, group_dst=0)

    return tensors()


def _receive(
    own: list[Tile], senders: dict[int, list[Box]], shape: tuple[int, ...], dtype: torch.dtype, group: dist.ProcessGroup
) -> Tensor:
    whole = whole_box(shape)
    if len(own) == 1 and own[0].box == whole:
        return own[0].values.to("cpu", dtype).reshape(shape)
    matrix = torch.empty(whole.rows, whole.columns, dtype=dtype)
    for tile in own:
        matrix[tile.box.within(whole)].copy_(tile.values)
    for rank, boxes in senders.items():
        sizes = [box.rows * box.columns for box in boxes]
        flat = torch.empty(sum(sizes), dtype=dtype)
        dist.recv(flat, group=group, group_src=rank)
        for box, values in zip(boxes, flat.split(sizes), strict=True):
            matrix[box.within(whole)] = values.view(box.rows, box.columns)
    return matrix.view(shape)


def assemble_all(tiles: Sequence[Tile], shapes: Shapes, group: dist.ProcessGroup) -> dict[str, Tensor]:
    """fp32 copies of every tensor on the first rank, and an empty dict on the others."""
    tensors = [tensor.clone() for tensor in assemble(tiles, shapes, torch.float32, group)]
    return dict(zip(shapes, tensors, strict=False))
