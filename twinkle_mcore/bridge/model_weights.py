"""A folder's weights, under the names that they have in a loaded model."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.megatron_format.chunks import is_megatron_checkpoint
from twinkle_mcore.bridge.megatron_format.tensors import MegatronTensors
from twinkle_mcore.bridge.sources import INDEX_FILE, WEIGHTS_FILE, StoredTensors, TensorFiles
from twinkle_mcore.bridge.stored_names import StoredLayout
from twinkle_mcore.bridge.tiles import Shapes, Tile

if TYPE_CHECKING:
    from twinkle_mcore.bridge.backbone import Backbone


def open_tensors(folder: Path, outline: Callable[[], "Backbone"]) -> StoredTensors:
    """A model's tensors under the names of Hugging Face's files, from those or from a Megatron checkpoint."""
    if is_megatron_checkpoint(folder) and not any((folder / name).is_file() for name in (WEIGHTS_FILE, INDEX_FILE)):
        return MegatronTensors(folder, outline())
    return TensorFiles.of_model(folder)


class ModelWeights:
    """Refuses a folder that does not hold exactly the tensors of `shapes`, apart from derived and carried ones."""

    def __init__(self, files: StoredTensors, architecture: Architecture, shapes: Shapes) -> None:
        self.files = files
        names, layers = architecture.family.stored, architecture.config.num_hidden_layers
        head, self._embedding = (architecture.weight_name(kind) for kind in (Kind.HEAD, Kind.EMBEDDING))
        self.layout = StoredLayout(names, {head: shapes[self._embedding], **shapes}, files.shapes)
        self.carried = [name for name in files.shapes if names.is_carried(name, layers)]
        self.derived = [name for name in files.shapes if name.endswith(names.derived)]
        stored_head, stored_embedding = (self.layout.stored[name][0].name for name in (head, self._embedding))
        self._tied_head = stored_head if architecture.tied and stored_head in files.shapes else None
        only_head = self._tied_head and stored_embedding not in files.shapes
        self._aliases = {stored_embedding: stored_head} if only_head else {}
        expected = {self._aliases.get(name, name): shape for name, shape in self.layout.shapes(shapes).items()}
        files.check(expected, spare={*self.carried, *self.derived, stored_head})

    def check_tied_head(self, tiles: Iterable[Tile]) -> None:
        """Where a tied head is stored too, compare it with the embedding on these tiles."""
        for tile in tiles:
            if self._tied_head is None or tile.name != self._embedding:
                continue
            (embedding,) = self.layout.split(tile._replace(values=torch.empty_like(tile.values)))
            self.fill_stored(embedding)
            if not self.files.matches(embedding, self._tied_head):
                raise ValueError(
                    f"{self.files.folder} sets tie_word_embeddings, but its {self._tied_head} differs from "
                    f"{embedding.name}. Set tie_word_embeddings to false in its config.json."
                )

    def fill(self, tile: Tile) -> None:
        for stored in self.layout.split(tile):
            self.fill_stored(stored)

    def fill_stored(self, tile: Tile) -> None:
        self.files.fill(tile._replace(name=self.name_in_files(tile.name)))

    def name_in_files(self, stored_name: str) -> str:
        """A tied embedding may be stored as the head alone."""
        return self._aliases.get(stored_name, stored_name)

    def close(self) -> None:
        self.files.close()
