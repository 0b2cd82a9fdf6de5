"""Weights as the files that PEFT and transformers read."""

import copy
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.bridge.lora import PEFT_PREFIX, LoraAdapter, factor_names
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.shards import Piece, counted_tiles
from twinkle_mcore.checkpoint.assembly import assemble, assemble_all
from twinkle_mcore.checkpoint.manifest import FileRecord
from twinkle_mcore.checkpoint.writer import write_model_files, write_tensors

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGED_AT_ONCE = 1 << 18  # elements; the fp32 arithmetic then stays in cache

type Records = dict[str, FileRecord]


@dataclass(frozen=True)
class Export:
    describe: Callable[[Path], None]  # writes the small files, on the first rank
    write: Callable[[Path, dist.ProcessGroup], Records]  # on every rank


def _written_by_first_rank(
    tensors: Iterator[Tensor], group: dist.ProcessGroup, write: Callable[[Iterator[Tensor]], Records]
) -> Records:
    try:
        return write(tensors) if group.rank() == 0 else {}
    finally:
        # Sends this rank's tiles; and after a failed write, takes those that the others are still sending.
        for _ in tensors:
            pass


def adapter_export(backbone: Backbone, adapter: LoraAdapter, pieces: Sequence[Piece], base_name: str) -> Export:
    def describe(folder: Path) -> None:
        config = copy.deepcopy(adapter.plan.config)
        config.base_model_name_or_path, config.task_type, config.inference_mode = base_name, "CAUSAL_LM", True
        config.save_pretrained(str(folder))

    def write(folder: Path, group: dist.ProcessGroup) -> Records:
        def write_file(tensors: Iterator[Tensor]) -> Records:
            return {ADAPTER_WEIGHTS: write_tensors(folder / ADAPTER_WEIGHTS, adapter.shapes, torch.float32, tensors)}

        tiles = counted_tiles(pieces, backbone.mesh)
        return _written_by_first_rank(assemble(tiles, adapter.shapes, torch.float32, group), group, write_file)

    return Export(describe, write)


def model_export(
    backbone: Backbone, source: Path, adapter: LoraAdapter | None = None, adapter_pieces: Sequence[Piece] = ()
) -> Export:
    """The base model, with the adapter merged into a copy of each tensor as it is written."""
    head, embedding = (backbone.architecture.weight_name(kind) for kind in (Kind.HEAD, Kind.EMBEDDING))
    adapted = {f"{name}.weight" for name in (*adapter.plan.ranks, *adapter.plan.saved_whole)} if adapter else set()
    # An adapter on only one use of a tied weight makes them two tensors.
    untie = backbone.tied and bool({head, embedding} & adapted)
    outputs = {name: (name, head) if untie and name == embedding else (name,) for name in backbone.shapes}
    shapes = {output: backbone.shapes[name] for name, names in outputs.items() for output in names}
    kinds = backbone.architecture.modules()

    def describe(folder: Path) -> None:
        config = copy.deepcopy(backbone.architecture.config)
        config.dtype, config.tie_word_embeddings = backbone.dtype, backbone.tied and not untie
        config.save_pretrained(folder)
        if (source / "generation_config.json").is_file():
            shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")

    def write(folder: Path, group: dist.ProcessGroup) -> Records:
        trained = assemble_all(counted_tiles(adapter_pieces, backbone.mesh), adapter.shapes, group) if adapter else {}
        scales = adapter.plan.scales if adapter else {}

        def write_files(tensors: Iterator[Tensor]) -> Records:
            pairs = ((output, base) for names, base in zip(outputs.values(), tensors, strict=True) for output in names)
            merged = (_merged(name, base, trained, scales, kinds) for name, base in pairs)
            return write_model_files(folder, shapes, backbone.dtype, merged)

        tiles = counted_tiles(backbone.pieces(), backbone.mesh)
        return _written_by_first_rank(assemble(tiles, backbone.shapes, backbone.dtype, group), group, write_files)

    return Export(describe, write)


def _merged(
    name: str, base: Tensor, trained: Mapping[str, Tensor], scales: Mapping[str, float], kinds: Mapping[str, Kind]
) -> Tensor:
    module, _, leaf = name.rpartition(".")
    if leaf != "weight" or module not in scales:
        return trained.get(PEFT_PREFIX + name, base)
    a, b = (trained[factor] for factor in factor_names(module, kinds[module]))
    left, right = (a.T, b.T) if kinds[module] is Kind.EMBEDDING else (b, a)
    merged, band = torch.empty_like(base), max(1, _MERGED_AT_ONCE // base.shape[1])
    for out, rows, factor in zip(merged.split(band), base.split(band), left.split(band), strict=True):
        out.copy_(torch.addmm(rows.float(), factor, right, alpha=scales[module]))
    return merged
