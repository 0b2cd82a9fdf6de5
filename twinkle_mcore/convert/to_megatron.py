"""Write a model as the checkpoint that a stock GPTModel would have saved."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.megatron_format.keys import (
    CARRIED_PREFIX,
    MegatronTensor,
    Naming,
    Slab,
    extra_state_keys,
    megatron_tensors,
)
from twinkle_mcore.bridge.megatron_format.origin import Origin
from twinkle_mcore.bridge.tiles import Box, bands, tiles_of, whole_box
from twinkle_mcore.checkpoint.export import Records
from twinkle_mcore.convert.chunk_writer import ChunkWriter
from twinkle_mcore.convert.source import SourceModel


def write_megatron(source: SourceModel, folder: Path, records: Records) -> None:
    tied, weights = source.architecture.tied, source.weights
    everything = megatron_tensors(source.outline, Naming.written_for(source.outline))
    tensors = [tensor for tensor in everything if not (tied and tensor.kind is Kind.HEAD)]
    dtypes = _key_types(tensors, source)
    # A shifted value is rounded, so the exact one is carried too.
    shifted = weights.layout.shapes(part.name for tensor in tensors if tensor.shift for part in tensor.parts)
    with ChunkWriter(folder, records) as writer:
        extra_states = []
        for tensor in tensors:
            for slab in (slab for slabs in tensor.spellings for slab in slabs):
                extra_states += extra_state_keys(slab)
                for offsets, values in _chunks(slab.shape, dtypes[slab.key]):
                    _fill(values, offsets[0], slab, tensor, source)
                    stacked = values[(None,) * len(slab.place)]
                    writer.add_chunk(slab.key, slab.counts + slab.shape, slab.place + offsets, stacked)
        writer.add_objects(extra_states, None)
        for name in dict.fromkeys((*weights.carried, *weights.derived, *shifted)):
            shape = source.tensors.shapes[name]
            values = source.tensors.read(name, whole_box(shape)).values.view(shape)
            writer.add_chunk(CARRIED_PREFIX + name, shape, (0,) * len(shape), values)
    Origin(source.name, source.tensors.dtypes).write(folder)


def _key_types(tensors: list[MegatronTensor], source: SourceModel) -> dict[str, torch.dtype]:
    """A key has one type, which must hold all of the tensors that are fused or stacked in it exactly."""
    types: dict[str, torch.dtype] = {}
    for tensor in tensors:
        names = source.weights.layout.shapes(part.name for part in tensor.parts)
        own = {source.tensors.dtypes[source.weights.name_in_files(name)] for name in names}
        for key in {slab.key for slabs in tensor.spellings for slab in slabs}:
            types[key] = functools.reduce(torch.promote_types, own, types.get(key, next(iter(own))))
    return types


def _chunks(shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Empty tensors that cut the first axis, and their offsets. A loader reads each chunk that it touches whole."""
    for band in bands(Box(0, 0, shape[0], math.prod(shape[1:])), dtype.itemsize):
        yield (band.row, *[0] * len(shape[1:])), torch.empty(band.rows, *shape[1:], dtype=dtype)


def _fill(values: Tensor, first: int, slab: Slab, tensor: MegatronTensor, source: SourceModel) -> None:
    start = slab.first_row * whole_box(slab.shape).columns + first * math.prod(slab.shape[1:])
    for tile in tiles_of(tensor.parts, tensor.shape, values, start):
        source.weights.fill(tile)
    if tensor.shift:
        values += tensor.shift
