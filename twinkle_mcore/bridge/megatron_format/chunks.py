"""The tensors of a torch distributed checkpoint, by their keys. torch's own reader unpickles whatever it finds."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from twinkle_mcore.bridge.megatron_format.pickles import Record, inert_loads, read_saved
from twinkle_mcore.bridge.raw_reads import Extent, read_box
from twinkle_mcore.bridge.sources import TYPE_NAMES, Mosaic, StoredTensors
from twinkle_mcore.bridge.tiles import Box, Tile
from twinkle_mcore.runtime.files import read_json

METADATA_FILE, BACKEND_FILE, BACKEND = ".metadata", "metadata.json", "torch_dist"
COMMON_STATE = "common_state/shard_0_1"
_OLDER_COMMON_STATE = "common.pt"
_LATEST = "latest_checkpointed_iteration.txt"


def is_megatron_checkpoint(folder: Path) -> bool:
    """Also true of one that has lost its index, as a copy made with `*` has."""
    return (folder / METADATA_FILE).is_file() or (folder / _LATEST).is_file() or any(folder.glob("*.distcp"))


def latest_iteration(folder: Path) -> Path:
    """Megatron-LM keeps a folder for each saved iteration, and a file that names the last."""
    if not (folder / _LATEST).is_file():
        return folder
    latest = (folder / _LATEST).read_bytes().strip()
    if latest != b"release" and not latest.isdigit():
        raise ValueError(f"{folder / _LATEST} must hold an iteration's number or 'release'.")
    return folder / (f"iter_{int(latest):07d}" if latest.isdigit() else "release")


@contextlib.contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"The checkpoint file {path} is missing.") from None
    except OSError:
        raise
    except Exception as error:  # A damaged pickle or archive can raise anything.
        raise ValueError(f"{path} is damaged, or in a form that does not load ({error!r}).") from None


class _Stretch(NamedTuple):
    path: Path
    start: int
    length: int


def _box_of(offsets: Sequence[int], sizes: Sequence[int], shape: Sequence[int]) -> Box:
    """A chunk as a rectangle, which it is unless its rows leave gaps."""
    if len(shape) < 2:
        return Box(sum(offsets), 0, math.prod(sizes), 1)
    first = last = 0
    for offset, size, total in zip(offsets[:-1], sizes[:-1], shape[:-1], strict=True):
        first, last = first * total + offset, last * total + offset + size - 1
    if last - first + 1 != math.prod(sizes[:-1]):
        raise ValueError(f"a chunk of {tuple(sizes)} is cut along two leading axes of {tuple(shape)}")
    return Box(first, offsets[-1], last - first + 1, sizes[-1])


class ChunkFiles(StoredTensors):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        _check_backend(folder)
        self._chunks: dict[str, list[Record]] = {}
        self._mosaics: dict[str, Mosaic[tuple[_Stretch, tuple[int, ...]]]] = {}
        self._extent = functools.lru_cache(maxsize=4096)(self._find_values)
        with _parsing(folder / METADATA_FILE):
            metadata = inert_loads((folder / METADATA_FILE).read_bytes()).state
            self._stored = {
                (index.state["fqn"], index.state.get("offset")): place.state
                for index, place in metadata["storage_data"].items()
            }
            for key, entry in metadata["state_dict_metadata"].items():
                if entry.kind == "TensorStorageMetadata" and not key.endswith("_extra_state"):
                    self.shapes[key], self.dtypes[key] = entry.state["size"], entry.state["properties"].state[0]
                    self._chunks[key] = entry.state["chunks"]

    def fill(self, tile: Tile) -> None:
        if tile.name not in self._mosaics:
            with _parsing(self.folder / METADATA_FILE):
                self._mosaics[tile.name] = Mosaic(self._pieces(tile.name))
        for (stretch, sizes), held, shared in self._mosaics[tile.name].covering(tile, self.folder):
            extent = self._extent(stretch, sizes, self.dtypes[tile.name])
            read_box(extent, held, shared, tile.values[shared.within(tile.box)])

    def training_arguments(self) -> dict[str, Any]:
        """The flags with which Megatron-LM saved it, if it did."""
        path = self.folder / _OLDER_COMMON_STATE
        if path.is_file():
            with _parsing(path):
                common = read_saved(path, 0, path.stat().st_size)[0]
        elif (COMMON_STATE, None) in self._stored:
            with _parsing(self.folder / METADATA_FILE):
                stretch = self._stretch(COMMON_STATE, None)
            with _parsing(stretch.path):
                (common,) = read_saved(*stretch)[0]
        else:
            return {}
        arguments = common.get("args") if isinstance(common, dict) else None
        return arguments.state if isinstance(arguments, Record) and isinstance(arguments.state, dict) else {}

    def _pieces(self, key: str) -> Iterator[tuple[Box, tuple[_Stretch, tuple[int, ...]]]]:
        for chunk in self._chunks[key]:
            offsets, sizes = chunk.state["offsets"], chunk.state["sizes"]
            if math.prod(sizes):
                yield _box_of(offsets, sizes, self.shapes[key]), (self._stretch(key, offsets), sizes)

    def _stretch(self, key: str, offsets: tuple[int, ...] | None) -> _Stretch:
        place = self._stored[key, offsets]
        if Path(name := place["relative_path"]).name != name:
            raise ValueError(f"{name} is outside the checkpoint's folder")
        if transforms := place.get("transform_descriptors"):
            raise ValueError(f"{key} is encoded with {transforms}")
        return _Stretch(self.folder / name, place["offset"], place["length"])

    @staticmethod
    def _find_values(stretch: _Stretch, sizes: tuple[int, ...], dtype: torch.dtype) -> Extent:
        with _parsing(stretch.path):
            tensor, storages = read_saved(*stretch)
            (_, _, storage, *_), skipped, shape, strides, *_ = tensor.arguments
            span, count = storages[storage], math.prod(sizes)
            if math.prod(shape) != count or (skipped + count) * dtype.itemsize > len(span):
                raise ValueError(f"a chunk is not the {sizes} of {TYPE_NAMES.get(dtype)} that the index says")
            if any(size > 1 and strides[axis] != math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)):
                raise ValueError("a chunk is not stored row by row")
            return Extent(stretch.path, span.start + skipped * dtype.itemsize, dtype)


def _check_backend(folder: Path) -> None:
    if any(folder.glob("mp_rank_*")):
        raise ValueError(f"{folder} is in Megatron's legacy torch format. Save it with --ckpt-format {BACKEND}.")
    backend = read_json(folder / BACKEND_FILE).get("sharded_backend") if (folder / BACKEND_FILE).is_file() else BACKEND
    if backend != BACKEND:
        raise ValueError(f"{folder} is in Megatron's {backend} format. Save it with --ckpt-format {BACKEND}.")
    if not (folder / METADATA_FILE).is_file():
        raise FileNotFoundError(f"{folder} lacks the hidden file {METADATA_FILE}: its save or its copy is incomplete.")
