"""A Megatron checkpoint, seen as the tensors that the model's Hugging Face files would hold."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.megatron_format.arguments import check_arguments
from twinkle_mcore.bridge.megatron_format.chunks import ChunkFiles, latest_iteration
from twinkle_mcore.bridge.megatron_format.keys import (
    CARRIED_PREFIX,
    MegatronTensor,
    Naming,
    Slab,
    is_training_state,
    megatron_tensors,
)
from twinkle_mcore.bridge.megatron_format.origin import read_origin
from twinkle_mcore.bridge.sources import FLOAT_TYPES, Mosaic, StoredTensors, some_of
from twinkle_mcore.bridge.stored_names import StoredLayout
from twinkle_mcore.bridge.tiles import Box, Tile, whole_box
from twinkle_mcore.runtime.log import get_logger

if TYPE_CHECKING:
    from twinkle_mcore.bridge.backbone import Backbone


class _Link(NamedTuple):
    """Where a run of a Hugging Face tensor's rows begins."""

    slab: Slab
    row: int
    shift: int


class MegatronTensors(StoredTensors):
    def __init__(self, folder: Path, outline: "Backbone") -> None:
        super().__init__(latest_iteration(folder))
        self._chunks = chunks = ChunkFiles(self.folder)
        architecture, origin = outline.architecture, read_origin(self.folder)
        check_arguments(chunks.training_arguments(), architecture, self.folder)
        naming = Naming.found_in(chunks.shapes)
        links, shapes = self._link(list(megatron_tensors(outline, naming)), naming, architecture.tied)
        self._mosaics = {name: Mosaic(own) for name, own in links.items()}
        head, embedding = (architecture.weight_name(kind) for kind in (Kind.HEAD, Kind.EMBEDDING))
        self._mosaics.setdefault(head, self._mosaics[embedding])
        layout = StoredLayout(architecture.family.stored, shapes, origin.dtypes if origin else ())
        self._loaded = {own.name: (name, own) for name, stored in layout.stored.items() for own in stored}
        self.dtypes = origin.dtypes if origin else {}
        for name, (loaded, _) in () if origin else self._loaded.items():
            if loaded in links:
                self.dtypes[name] = chunks.dtypes[links[loaded][0][1].slab.key]
        for name in self.dtypes:
            if CARRIED_PREFIX + name not in chunks.shapes and name not in self._loaded:
                raise ValueError(f"{self.folder} lacks the tensor {name}.")
            carried = chunks.shapes.get(CARRIED_PREFIX + name)
            self.shapes[name] = self._loaded[name][1].shape if carried is None else carried

    def fill(self, tile: Tile) -> None:
        if CARRIED_PREFIX + tile.name in self._chunks.shapes:
            self._chunks.fill(tile._replace(name=CARRIED_PREFIX + tile.name))
            return
        name, stored = self._loaded[tile.name]
        tile = tile._replace(name=name, box=tile.box._replace(row=tile.box.row + stored.first_row))
        for link, held, shared in self._mosaics[name].covering(tile, self.folder):
            box, values = shared._replace(row=link.row + shared.row - held.row), tile.values[shared.within(tile.box)]
            exact = values.double() if link.shift else values
            self._fill_from(link.slab, box, exact)
            if link.shift:
                values.copy_(exact - link.shift)

    def _fill_from(self, slab: Slab, box: Box, values: Tensor) -> None:
        if slab.counts and len(slab.shape) == 1:  # stacked vectors are the rows of a matrix
            box, values = Box(slab.position, box.row, 1, box.rows), values.T
        else:
            box = box._replace(row=slab.position * slab.rows + box.row)
        self._chunks.fill(Tile(slab.key, self._chunks.shapes[slab.key], box, values))

    def _link(
        self, tensors: list[MegatronTensor], naming: Naming, tied: bool
    ) -> tuple[dict[str, list[tuple[Box, _Link]]], dict[str, tuple[int, ...]]]:
        """Each loaded tensor's runs, and its shape. Refuses keys that are missing, misshapen or left over."""
        keys, links, missing = self._chunks.shapes, defaultdict(list), []
        known = {slab.key for tensor in tensors for slabs in tensor.spellings for slab in slabs}
        for tensor in tensors:
            slabs = next((form for form in tensor.forms() if all(slab.key in keys for slab in form)), None)
            if slabs is None and not (tied and tensor.kind is Kind.HEAD):
                missing.append(tensor.spellings[0][0].key)
            for slab in slabs or ():
                self._check_slab(slab, padded=tensor.kind in (Kind.EMBEDDING, Kind.HEAD))
                known.add(slab.key)
                for name, box, link in _links_into(slab, tensor):
                    links[name].append((box, link))
        if missing:
            raise ValueError(f"{self.folder} lacks what its config calls for: {some_of(list(dict.fromkeys(missing)))}.")
        others = [key for key in keys if key not in known and not key.startswith(CARRIED_PREFIX)]
        drafting = [key for key in others if key.startswith(f"{naming.prefix}mtp.")]
        if unknown := [key for key in others if key not in drafting and not is_training_state(key)]:
            raise ValueError(f"{self.folder} has tensors that nothing in this model maps: {some_of(unknown)}.")
        if drafting:
            get_logger().warning("Left out the multi-token prediction layers: %s.", some_of(drafting))
        return links, {part.name: part.shape for tensor in tensors for part in tensor.parts}

    def _check_slab(self, slab: Slab, padded: bool) -> None:
        shape, wanted = self._chunks.shapes[slab.key], slab.counts + slab.shape
        if shape != wanted and not (padded and shape[1:] == wanted[1:] and shape[0] > wanted[0]):
            raise ValueError(f"{slab.key} in {self.folder} has shape {shape}, but its config calls for {wanted}.")
        if (dtype := self._chunks.dtypes[slab.key]) not in FLOAT_TYPES:
            raise ValueError(f"{slab.key} in {self.folder} is {dtype}; quantized weights do not load.")


def _links_into(slab: Slab, tensor: MegatronTensor) -> Iterator[tuple[str, Box, _Link]]:
    held = whole_box(slab.shape)._replace(row=slab.first_row)
    for part in tensor.parts:
        for run in part.runs:
            if shared := held.overlap(Box(run.local_row, 0, run.rows, held.columns)):
                box = shared._replace(row=run.source_row + shared.row - run.local_row)
                yield part.name, box, _Link(slab, shared.row - slab.first_row, tensor.shift)
