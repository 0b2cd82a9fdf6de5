"""The model that a conversion or a merge reads."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from twinkle_mcore.bridge.architecture import Architecture, read_config
from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.megatron_format.chunks import is_megatron_checkpoint
from twinkle_mcore.bridge.megatron_format.origin import read_origin
from twinkle_mcore.bridge.model_weights import ModelWeights, open_tensors
from twinkle_mcore.bridge.sources import FLOAT_TYPES, StoredTensors
from twinkle_mcore.bridge.tiles import Tile, bands, whole_box
from twinkle_mcore.checkpoint.description import (
    ADAPTER_CONFIG,
    CONFIG,
    REMOTE_CODE,
    SMALL_FILES,
    copy_files,
    write_json,
)
from twinkle_mcore.checkpoint.export import base_name
from twinkle_mcore.checkpoint.folder import MODEL_CARD
from twinkle_mcore.convert.quantized import Dequantized, block_size
from twinkle_mcore.runtime.checks import one_of
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.hub import LICENCE_FILES, resolve_model
from twinkle_mcore.runtime.log import get_logger

type Location = str | os.PathLike[str]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def checked_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None or dtype in DTYPES.values():
        return dtype  # type: ignore[return-value]
    one_of("dtype", dtype, tuple(DTYPES))
    return DTYPES[str(dtype)]


class Selection(StoredTensors):
    """The tensors to write, each from its own files and in the type that it will have."""

    def __init__(self, files: StoredTensors) -> None:
        super().__init__(files.folder)
        self._files: dict[str, StoredTensors] = {}
        self.on_read: Callable[[int], None] = lambda size: None
        self.add(files, files.shapes)

    def add(self, files: StoredTensors, names: Iterable[str]) -> None:
        for name in names:
            self._files[name], self.shapes[name], self.dtypes[name] = files, files.shapes[name], files.dtypes[name]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * self.dtypes[name].itemsize for name, shape in self.shapes.items())

    def fill(self, tile: Tile) -> None:
        files = self._files[tile.name]
        files.fill(tile)
        if tile.values.dtype == torch.float16 != files.dtypes[tile.name] and tile.values.isinf().any():
            raise ValueError(f"{tile.name} has values beyond the range of fp16. Use bf16.")
        self.on_read(tile.values.nbytes)


class SourceModel:
    """Every name, shape and type is checked here, before anything is written."""

    def __init__(self, model: Location, dtype: torch.dtype | None, hf_config: Location | None = None) -> None:
        self.folder = resolve_model(model, weights=False, also=(*LICENCE_FILES, MODEL_CARD))
        if hf_config is not None and Path(hf_config).name == CONFIG:
            hf_config = Path(hf_config).parent
        foreign = is_megatron_checkpoint(self.folder) and read_origin(self.folder) is None
        if foreign and hf_config is None and not (self.folder / CONFIG).is_file():
            raise FileNotFoundError(
                f"{self.folder} is a Megatron checkpoint without a {CONFIG}. Pass --hf-config with the folder or hub "
                "id of the Hugging Face model that has its architecture and tokenizer."
            )
        self._described_in = (
            self.folder if hf_config is None else resolve_model(hf_config, weights=False, also=LICENCE_FILES)
        )
        config = read_config(self._described_in)
        quantizations = [vars(own).pop("quantization_config", None) for own in (config, config.get_text_config())]
        quantization = next(filter(None, quantizations), None)
        block = block_size(quantization) if quantization and not foreign else None
        self.architecture = Architecture.of(config, for_training=False)
        self.name = base_name(model, self.folder)
        files = open_tensors(resolve_model(model), lambda: self.outline)
        if block is not None:
            files = Dequantized(files, block, config.dtype if config.dtype in FLOAT_TYPES else torch.bfloat16)
        self.tensors = Selection(files)
        if foreign and hf_config is not None and self.architecture.family.other_modules:
            self._borrow_other_modules(hf_config)
        self.weights = ModelWeights(self.tensors, self.architecture, self.outline.shapes)
        self._check_tied_head()
        if dtype is not None:
            self._cast(dtype)
        embedding = self.weights.layout.stored[self.architecture.weight_name(Kind.EMBEDDING)][0].name
        changed = dtype is not None or foreign or block is not None
        self._dtype = self.tensors.dtypes[self.weights.name_in_files(embedding)] if changed else None

    @functools.cached_property
    def outline(self) -> Backbone:
        return Backbone.outline(self.architecture)

    def describe(self, folder: Path, extra_files: Iterable[str] = (), untie: bool = False) -> None:
        """Copy the small files. The config keeps its own spelling, and changes only where the weights have."""
        copy_files(self._described_in, folder, (*SMALL_FILES, *extra_files), leave=[ADAPTER_CONFIG])
        settings = read_json(folder / CONFIG)
        for own in (settings, *(part for part in settings.values() if isinstance(part, dict))):
            self._update(own, is_whole=own is settings, untie=untie)
        if settings != read_json(folder / CONFIG):
            write_json(folder / CONFIG, settings)

    def _update(self, settings: dict[str, Any], is_whole: bool, untie: bool) -> None:
        if settings.get("quantization_config"):
            del settings["quantization_config"]
        settings.pop(REMOTE_CODE, None)
        if untie and (is_whole or "tie_word_embeddings" in settings):
            settings["tie_word_embeddings"] = False
        if self._dtype is not None:
            names = [name for name in ("dtype", "torch_dtype") if name in settings] or ["dtype"] * is_whole
            settings.update(dict.fromkeys(names, str(self._dtype).removeprefix("torch.")))

    def _borrow_other_modules(self, hf_config: Location) -> None:
        """A checkpoint of the language model alone gets its vision tower from the model that describes it."""
        files = open_tensors(resolve_model(hf_config), lambda: self.outline)
        names = ModelWeights(files, self.architecture, self.outline.shapes).carried
        self.tensors.add(files, names)
        get_logger().info("Took the %d tensors outside the language model from %s.", len(names), hf_config)

    def _check_tied_head(self) -> None:
        name = self.architecture.weight_name(Kind.EMBEDDING)
        shape = self.outline.shapes[name]
        boxes = bands(whole_box(shape), torch.float32.itemsize)
        self.weights.check_tied_head(Tile(name, shape, box, torch.empty(box.rows, box.columns)) for box in boxes)

    def _cast(self, dtype: torch.dtype) -> None:
        """Buffers keep their type, as they do in transformers: a router's bias needs its fp32."""
        buffers = [part.name for shard in self.outline.shards if not shard.trainable for part in shard.parts]
        kept = {*self.weights.derived, *self.weights.layout.shapes(buffers)}
        for name, own in self.tensors.dtypes.items():
            if own in FLOAT_TYPES and name not in kept:
                self.tensors.dtypes[name] = dtype
