"""Weights as the files that PEFT and transformers read."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.bridge.lora import LoraAdapter
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.megatron_format.origin import read_origin
from twinkle_mcore.bridge.shards import Piece, counted_tiles
from twinkle_mcore.bridge.stored_names import StoredLayout
from twinkle_mcore.checkpoint.assembly import assemble, assemble_all
from twinkle_mcore.checkpoint.description import (
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    REMOTE_CODE,
    copy_files,
    public_name,
)
from twinkle_mcore.checkpoint.manifest import FileRecord
from twinkle_mcore.checkpoint.merging import merged
from twinkle_mcore.checkpoint.model_card import write_model_card
from twinkle_mcore.checkpoint.writer import widest_first, write_model_files, write_tensors
from twinkle_mcore.runtime.hub import PROCESSOR_FILES, hub_name

type Records = dict[str, FileRecord]


@dataclass(frozen=True)
class Export:
    describe: Callable[[Path], None]  # writes the small files, on the first rank
    write: Callable[[Path, dist.ProcessGroup], Records]  # on every rank


def base_name(model_id: str | os.PathLike[str], folder: Path) -> str:
    """How an export names this model: by its hub id if it has one, and a converted folder as its source."""
    origin = read_origin(folder)
    if origin and (not os.path.isabs(origin.model) or os.path.isdir(origin.model)):
        return origin.model
    return public_name(hub_name(model_id))


def _written_by_first_rank(
    tensors: Iterator[Tensor], group: dist.ProcessGroup, write: Callable[[Iterator[Tensor]], Records]
) -> Records:
    try:
        return write(tensors) if group.rank() == 0 else {}
    finally:
        # Sends this rank's tiles; and after a failed write, takes those that the others are still sending.
        for _ in tensors:
            pass


def adapter_export(
    backbone: Backbone, adapter: LoraAdapter, pieces: Sequence[Piece], source: Path, name: str
) -> Export:
    def describe(folder: Path) -> None:
        config = copy.deepcopy(adapter.plan.config)
        config.base_model_name_or_path, config.task_type, config.inference_mode = name, "CAUSAL_LM", True
        config.save_pretrained(str(folder))
        copy_files(source, folder, [GENERATION_CONFIG])
        write_model_card(folder, backbone.architecture, name, adapter.plan, merged=False)

    def write(folder: Path, group: dist.ProcessGroup) -> Records:
        def write_file(tensors: Iterator[Tensor]) -> Records:
            path = folder / ADAPTER_WEIGHTS
            return {ADAPTER_WEIGHTS: write_tensors(path, adapter.saved_shapes, torch.float32, tensors)}

        tiles = counted_tiles(pieces, backbone.mesh)
        return _written_by_first_rank(assemble(tiles, adapter.shapes, torch.float32, group), group, write_file)

    return Export(describe, write)


def model_export(
    backbone: Backbone, adapter: LoraAdapter | None, adapter_pieces: Sequence[Piece], source: Path, source_name: str
) -> Export:
    """The base model in the form in which it came. The adapter is merged into a copy of each tensor."""
    architecture, weights = backbone.architecture, backbone.source
    head, embedding = (architecture.weight_name(kind) for kind in (Kind.HEAD, Kind.EMBEDDING))
    untie = backbone.tied and adapter is not None and adapter.plan.changes_any(head, embedding)
    whole_shapes = {head: backbone.shapes[embedding], **backbone.shapes}
    layout = weights.layout if weights else StoredLayout(architecture.family.stored, whole_shapes)
    held = list(widest_first(backbone.shapes, backbone.dtypes))
    outputs = {name: (name, head) if untie and name == embedding else (name,) for name in held}
    shapes = layout.shapes(output for name in held for output in outputs[name])
    dtypes = {own.name: backbone.dtypes[name] for name in held for out in outputs[name] for own in layout.stored[out]}
    carried = weights.carried if weights else []
    if weights is not None:
        shapes |= {name: weights.files.shapes[name] for name in carried}
        dtypes |= {name: weights.files.dtypes[name] for name in carried}

    def describe(folder: Path) -> None:
        config = copy.deepcopy(architecture.whole_config)
        for own in (config, config.get_text_config()):
            own.dtype, own.tie_word_embeddings = backbone.dtype, backbone.tied and not untie
            vars(own).pop(REMOTE_CODE, None)
        config.save_pretrained(folder)
        copy_files(source, folder, [GENERATION_CONFIG, *PROCESSOR_FILES])
        plan = adapter.plan if adapter else None
        write_model_card(folder, architecture, source_name if weights else "", plan, merged=True)

    def write(folder: Path, group: dist.ProcessGroup) -> Records:
        trained = assemble_all(counted_tiles(adapter_pieces, backbone.mesh), adapter.shapes, group) if adapter else {}
        targets = adapter.plan.targets if adapter else {}

        def finished(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
            for name in held:
                for stored in layout.stored[name]:
                    base = next(tensors)
                    yield from (merged(output, base, stored.first_row, trained, targets) for output in outputs[name])
            if weights is not None:
                yield from (tile.values for name in carried for tile in weights.files.in_bands(name))
                weights.close()

        tiles = [own for tile in counted_tiles(backbone.pieces(), backbone.mesh) for own in layout.split(tile)]
        return _written_by_first_rank(
            assemble(tiles, layout.shapes(held), dtypes, group),
            group,
            lambda tensors: write_model_files(folder, shapes, dtypes, finished(tensors)),
        )

    return Export(describe, write)
