"""Write a model as the checkpoint that a stock GPTModel would have saved."""

import functools
import math
from collections.abc import Iterator
from itertools import chain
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
from twinkle_mcore.convert.read_ahead import read_ahead
from twinkle_mcore.convert.source import SourceModel

type _Chunk = tuple[str, tuple[int, ...], tuple[int, ...], Tensor]  # its key, the key's shape, its offsets, its values


def write_megatron(source: SourceModel, folder: Path, records: Records) -> None:
    everything = megatron_tensors(source.outline, Naming.written_for(source.outline))
    tensors = [tensor for tensor in everything if not (source.architecture.tied and tensor.kind is Kind.HEAD)]
    with ChunkWriter(folder, records) as writer:
        for chunk in read_ahead(chain(_mapped_chunks(tensors, source), _carried_chunks(tensors, source))):
            writer.add_chunk(*chunk)
        writer.add_objects((key for own in tensors for slab in _slabs(own) for key in extra_state_keys(slab)), None)
    Origin(source.name, source.tensors.dtypes).write(folder)


def _slabs(tensor: MegatronTensor) -> Iterator[Slab]:
    return chain.from_iterable(tensor.spellings)


def _mapped_chunks(tensors: list[MegatronTensor], source: SourceModel) -> Iterator[_Chunk]:
    """Small ones along the first axis, since a stock loader reads each chunk that it touches whole."""
    dtypes = _key_types(tensors, source)
    for tensor in tensors:
        for slab in _slabs(tensor):
            (height, *rest), dtype = slab.shape, dtypes[slab.key]
            for band in bands(Box(0, 0, height, math.prod(rest)), dtype.itemsize):
                values = torch.empty(*[1] * len(slab.place), band.rows, *rest, dtype=dtype)
                start = slab.first_row * whole_box(slab.shape).columns + band.row * band.columns
                for tile in tiles_of(tensor.parts, tensor.shape, values, start):
                    source.weights.fill(tile)
                if tensor.shift:
                    values += tensor.shift
                yield slab.key, slab.counts + slab.shape, (*slab.place, band.row, *[0] * len(rest)), values


def _carried_chunks(tensors: list[MegatronTensor], source: SourceModel) -> Iterator[_Chunk]:
    """A shifted value is rounded, so the exact one is carried too."""
    weights = source.weights
    shifted = weights.layout.shapes(part.name for tensor in tensors if tensor.shift for part in tensor.parts)
    for name in dict.fromkeys((*weights.carried, *weights.derived, *shifted)):
        shape = source.tensors.shapes[name]
        values = source.tensors.read(name, whole_box(shape)).values.view(shape)
        yield CARRIED_PREFIX + name, shape, (0,) * len(shape), values


def _key_types(tensors: list[MegatronTensor], source: SourceModel) -> dict[str, torch.dtype]:
    """A key has one type, which must hold all of the tensors that are fused or stacked in it exactly."""
    types: dict[str, torch.dtype] = {}
    for tensor in tensors:
        names = source.weights.layout.shapes(part.name for part in tensor.parts)
        own = {source.tensors.dtypes[source.weights.name_in_files(name)] for name in names}
        for key in {slab.key for slab in _slabs(tensor)}:
            types[key] = functools.reduce(torch.promote_types, own, types.get(key, next(iter(own))))
    return types
