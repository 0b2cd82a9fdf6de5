"""A Hugging Face folder's weights, under the names that they have in a loaded model."""

from collections.abc import Iterable
from pathlib import Path

import torch

from twinkle_mcore.bridge.architecture import Architecture
from twinkle_mcore.bridge.mappings import Kind
from twinkle_mcore.bridge.sources import TensorFiles
from twinkle_mcore.bridge.stored_names import StoredLayout
from twinkle_mcore.bridge.tiles import Shapes, Tile


class ModelWeights:
    """Refuses a folder that does not hold exactly the tensors of `shapes`, apart from derived and carried ones."""

    def __init__(self, folder: Path, architecture: Architecture, shapes: Shapes) -> None:
        self.files = files = TensorFiles.of_model(folder)
        names, layers = architecture.family.stored, architecture.config.num_hidden_layers
        head, self._embedding = (architecture.weight_name(kind) for kind in (Kind.HEAD, Kind.EMBEDDING))
        self.layout = StoredLayout(names, {head: shapes[self._embedding], **shapes}, files.shapes)
        self.carried = [name for name in files.shapes if names.is_carried(name, layers)]
        self.derived = [name for name in files.shapes if name.endswith(names.derived)]
        stored_head, stored_embedding = (self.layout.stored[name][0].name for name in (head, self._embedding))
        self._tied_head = stored_head if architecture.tied and stored_head in files.shapes else None
        if self._tied_head and stored_embedding not in files.shapes:
            files.alias(stored_embedding, stored_head)
        files.check(self.layout.shapes(shapes), spare={*self.carried, *self.derived, stored_head})

    def check_tied_head(self, tiles: Iterable[Tile]) -> None:
        """Where a tied head is stored too, compare it with the embedding on these tiles."""
        for tile in tiles:
            if self._tied_head is None or tile.name != self._embedding:
                continue
            (embedding,) = self.layout.split(tile._replace(values=torch.empty_like(tile.values)))
            self.files.fill(embedding)
            if self.files.shapes[self._tied_head] != tile.shape or not self.files.matches(embedding, self._tied_head):
                raise ValueError(
                    f"{self.files.folder} sets tie_word_embeddings, but its {self._tied_head} differs from "
                    f"{embedding.name}. Set tie_word_embeddings to false in its config.json."
                )

    def fill(self, tile: Tile) -> None:
        for stored in self.layout.split(tile):
            self.files.fill(stored)

    def close(self) -> None:
        self.files.close()
