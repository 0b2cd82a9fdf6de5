"""What a converted folder remembers of the Hugging Face one, so that converting back gives the same tensors."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from twinkle_mcore.bridge.sources import STORED_TYPES, TYPE_NAMES
from twinkle_mcore.runtime.files import read_json

ORIGIN_FILE = "hugging_face.json"
FORMAT_VERSION = 1


class Origin(NamedTuple):
    model: str  # a hub id, or an absolute path
    dtypes: dict[str, torch.dtype]  # of every tensor that it stored

    def write(self, folder: Path) -> None:
        tensors = {name: TYPE_NAMES[dtype] for name, dtype in self.dtypes.items()}
        content = {"format_version": FORMAT_VERSION, "model": self.model, "tensors": tensors}
        (folder / ORIGIN_FILE).write_text(json.dumps(content, indent=2))


def read_origin(folder: Path) -> Origin | None:
    path = folder / ORIGIN_FILE
    if not path.is_file():
        return None
    content = read_json(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version!r}, but this twinkle_mcore reads {FORMAT_VERSION}.")
    try:
        return Origin(str(content["model"]), {name: STORED_TYPES[own] for name, own in content["tensors"].items()})
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged: its model and its tensors cannot be read.") from None
