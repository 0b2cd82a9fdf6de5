"""Add an adapter to its base model's files, without building the model."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from twinkle_mcore.bridge.lora import LoraAdapter
from twinkle_mcore.bridge.lora_config import PEFT_PREFIX, LoraPlan
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.tiles import Tile, whole_box
from twinkle_mcore.checkpoint import description
from twinkle_mcore.checkpoint.folder import finish_interrupted_save
from twinkle_mcore.checkpoint.manifest import verify_files
from twinkle_mcore.checkpoint.merging import merged
from twinkle_mcore.checkpoint.model_card import write_model_card
from twinkle_mcore.checkpoint.weights import open_adapter_weights, saved_lora_config
from twinkle_mcore.checkpoint.writer import widest_first, write_model_files
from twinkle_mcore.convert.destination import check_free, new_folder
from twinkle_mcore.convert.progress import reading
from twinkle_mcore.convert.read_ahead import read_ahead
from twinkle_mcore.convert.source import Location, SourceModel, checked_dtype
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.hub import resolve_model


def merge(
    base: Location,
    adapter: Location,
    destination: Location,
    *,
    dtype: str | torch.dtype | None = None,
    progress: bool = True,
) -> Path:
    """Write `base`, in either form, with the PEFT `adapter` merged in, as a new Hugging Face folder."""
    destination = Path(destination).expanduser().resolve()
    check_free(destination)
    folder = resolve_model(adapter)
    finish_interrupted_save(folder)
    config = saved_lora_config(folder)
    verify_files(folder, lambda name: name == description.ADAPTER_WEIGHTS)
    model = SourceModel(base, checked_dtype(dtype))
    merger = _Merger(model, LoraPlan(config, model.architecture), folder)
    with new_folder(destination, model.tensors.size) as (staging, records):
        model.describe(staging, untie=merger.unties)
        _describe_training(folder, staging, model)
        write_model_card(staging, model.architecture, model.name, merger.plan, merged=True)
        with reading(model.tensors, "Merging", progress):
            records |= write_model_files(staging, merger.shapes, merger.dtypes, read_ahead(merger.values()))
    return destination


def _describe_training(adapter: Path, staging: Path, model: SourceModel) -> None:
    """The adapter's tokenizer has the chat template that it was trained with, and its config the stop token."""
    settings = adapter / "tokenizer_config.json"
    if settings.is_file() and read_json(settings).get("chat_template"):
        (staging / "chat_template.jinja").unlink(missing_ok=True)  # It would override one inside that file.
    configs = [description.CONFIG, description.ADAPTER_CONFIG, description.GENERATION_CONFIG]
    description.copy_files(adapter, staging, description.SMALL_FILES, leave=configs)
    description.add_stop_tokens(staging, description.stop_tokens_in(adapter), model.architecture.config)


class _Merger:
    def __init__(self, model: SourceModel, plan: LoraPlan, folder: Path) -> None:
        self.plan, self._model = plan, model
        weights, tensors = model.weights, model.tensors
        adapter = LoraAdapter(plan, model.outline)
        self._adapter_shapes = adapter.shapes
        self._adapter = open_adapter_weights(folder, adapter, model.architecture, self._base_tiles)
        self._loaded = {own.name: (name, own.first_row) for name, form in weights.layout.stored.items() for own in form}
        head, embedding = (model.architecture.weight_name(kind) for kind in (Kind.HEAD, Kind.EMBEDDING))
        self.unties = model.architecture.tied and plan.changes_any(head, embedding)
        self._read_from = {name: name for name in tensors.shapes}
        if self.unties:
            base = weights.name_in_files(weights.layout.stored[embedding][0].name)
            self._read_from |= dict.fromkeys(weights.layout.shapes((embedding, head)), base)
        self.dtypes = {name: tensors.dtypes[base] for name, base in self._read_from.items()}
        # In the model's order, so that each layer's factors are read once however its experts are stored.
        names = dict.fromkeys((*(name for name in self._loaded if name in self._read_from), *self._read_from))
        self.shapes = widest_first({name: tensors.shapes[self._read_from[name]] for name in names}, self.dtypes)

    def values(self) -> Iterator[Tensor]:
        trained: dict[str, Tensor] = {}
        for stored in self.shapes:
            name, first_row = self._loaded.get(stored, (stored, 0))
            target = self.plan.targets.get(name)
            needed = [target.a, target.b] if target else [PEFT_PREFIX + name]
            if list(trained) != needed:
                trained.clear()
                trained |= {own: self._whole(own) for own in needed if own in self._adapter_shapes}
            for tile in self._model.tensors.in_bands(self._read_from[stored]):
                yield merged(name, tile.values, first_row + tile.box.row, trained, self.plan.targets)

    def _whole(self, name: str) -> Tensor:
        shape = self._adapter.shapes[name]
        return self._adapter.read(name, whole_box(shape), torch.float32).values.view(self._adapter_shapes[name])

    def _base_tiles(self, name: str) -> Iterator[Tile]:
        architecture, weights = self._model.architecture, self._model.weights
        if architecture.tied and name == architecture.weight_name(Kind.HEAD):
            name = architecture.weight_name(Kind.EMBEDDING)
        return weights.files.in_bands(weights.name_in_files(weights.layout.stored[name][0].name))
