"""Where a rank's tiles get their values: files of tensors, or a seeded generator."""

import bisect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from twinkle_mcore.bridge.raw_reads import Extent, read_box
from twinkle_mcore.bridge.shards import Piece
from twinkle_mcore.bridge.tiles import Box, Shapes, Tile, bands, whole_box
from twinkle_mcore.runtime.files import shard_names
from twinkle_mcore.runtime.watchdog import note_progress

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
STORED_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
}
TYPE_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}
FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_TILE_KEY = re.compile(r"(.+)@(\d+),(\d+)")


def tile_key(name: str, box: Box) -> str:
    """How a file names a rectangle of a tensor."""
    return f"{name}@{box.row},{box.column}"


class Source(Protocol):
    def fill(self, tile: Tile) -> None: ...


def fill_pieces(pieces: Iterable[Piece], source: Source) -> None:
    for piece in pieces:
        note_progress()
        for tile in piece.tiles():
            source.fill(tile)


class Generated:
    """Makes each tensor whole and keeps a rank's tiles, so that the values do not depend on the mesh."""

    def __init__(self, make: Callable[[str, tuple[int, ...]], Tensor]) -> None:
        self._make = make
        self._last: tuple[str, Tensor] | None = None

    def fill(self, tile: Tile) -> None:
        if self._last is None or self._last[0] != tile.name:
            self._last = tile.name, self._make(tile.name, tile.shape).view(whole_box(tile.shape).rows, -1)
        tile.values.copy_(self._last[1][tile.box.within(whole_box(tile.shape))])


class StoredTensors:
    """Named tensors in a folder, of which only the requested rectangles are read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}

    def fill(self, tile: Tile) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Forget where tensors lie in their files, which a save may replace before the next read."""

    def check(self, expected: Shapes, spare: Collection[str] = ()) -> None:
        """Refuse files that do not hold exactly the expected tensors, apart from the `spare` ones."""
        if unknown := [name for name in self.shapes if name not in expected and name not in spare]:
            raise ValueError(f"{self.folder} has tensors that nothing in this model maps: {some_of(unknown)}.")
        if missing := [name for name in expected if name not in self.shapes]:
            raise ValueError(f"{self.folder} lacks the tensors {some_of(missing)}.")
        for name, shape in expected.items():
            if self.shapes[name] != shape:
                raise ValueError(f"{name} in {self.folder} has shape {self.shapes[name]}, but must have {shape}.")
            if (dtype := self.dtypes[name]) not in FLOAT_TYPES:
                raise ValueError(f"{name} in {self.folder} is {TYPE_NAMES[dtype]}; quantized weights do not load.")

    def read(self, name: str, box: Box, dtype: torch.dtype | None = None) -> Tile:
        values = torch.empty(box.rows, box.columns, dtype=dtype or self.dtypes[name], device="cpu")
        tile = Tile(name, self.shapes[name], box, values)
        self.fill(tile)
        return tile

    def in_bands(self, name: str, dtype: torch.dtype | None = None) -> Iterator[Tile]:
        """The whole tensor, a few megabytes at a time."""
        for band in bands(whole_box(self.shapes[name]), (dtype or self.dtypes[name]).itemsize):
            yield self.read(name, band, dtype)

    def matches(self, tile: Tile, name: str) -> bool:
        """Whether the stored tensor `name` has the tile's values, in the tile's precision."""
        return self.shapes[name] == tile.shape and torch.equal(
            self.read(name, tile.box, tile.values.dtype).values, tile.values.cpu()
        )


class Mosaic[T]:
    """The rectangles in which one tensor is stored, each with where it is."""

    def __init__(self, pieces: Iterable[tuple[Box, T]]) -> None:
        self._pieces = sorted(pieces, key=lambda piece: piece[0])
        self._ends = list(accumulate((box.row + box.rows for box, _ in self._pieces), max))

    def covering(self, tile: Tile, folder: Path) -> Iterator[tuple[T, Box, Box]]:
        """For each piece that the tile touches: where it is, its rectangle, and what the two share."""
        covered = 0
        for index in range(bisect.bisect_right(self._ends, tile.box.row), len(self._pieces)):
            held, place = self._pieces[index]
            if held.row >= tile.box.row + tile.box.rows:
                break
            if shared := held.overlap(tile.box):
                covered += shared.rows * shared.columns
                yield place, held, shared
        if covered != tile.values.numel():
            raise ValueError(f"{folder} lacks some or all of {tile.name}.")


class _Key(NamedTuple):
    path: Path
    key: str


class TensorFiles(StoredTensors):
    """Safetensors files of whole tensors or of tiles."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths[0].parent)
        self._extents: dict[Path, dict[str, Extent]] = {}
        self._whole: dict[str, _Key] = {}
        tiles: dict[str, list[tuple[Box, _Key]]] = defaultdict(list)
        for path in paths:
            for key, entry in self._read_header(path).items():
                name, shape = key, tuple(entry["shape"])
                if tile := _TILE_KEY.fullmatch(key):
                    name, box = tile[1], whole_box(shape)._replace(row=int(tile[2]), column=int(tile[3]))
                    tiles[name].append((box, _Key(path, key)))
                elif name in self.shapes:
                    raise ValueError(f"The tensor {name} is in both {self._whole[name].path} and {path}.")
                else:
                    self._whole[name] = _Key(path, key)
                self.shapes[name], self.dtypes[name] = shape, STORED_TYPES[entry["dtype"]]
        self._tiles = {name: Mosaic(pieces) for name, pieces in tiles.items()}

    @classmethod
    def of_model(cls, folder: Path) -> "TensorFiles":
        if (folder / WEIGHTS_FILE).is_file():
            return cls([folder / WEIGHTS_FILE])
        if not (folder / INDEX_FILE).is_file():
            raise FileNotFoundError(f"{folder} has no {WEIGHTS_FILE} or {INDEX_FILE}; only safetensors weights load.")
        return cls([folder / name for name in shard_names(folder / INDEX_FILE)])

    def alias(self, name: str, stored_name: str) -> None:
        """Serve `stored_name` under `name` as well."""
        for table in (self.shapes, self.dtypes, self._whole):
            table[name] = table[stored_name]  # type: ignore[assignment]

    def fill(self, tile: Tile) -> None:
        # A whole tensor may be asked for in another shape that has the same elements.
        whole = [(whole_box(tile.shape), self._whole[tile.name])] if tile.name in self._whole else []
        for (path, key), held, shared in self._tiles.get(tile.name, Mosaic(whole)).covering(tile, self.folder):
            if path not in self._extents:
                self._read_header(path)
            if key not in self._extents[path]:
                raise ValueError(f"{path} has changed since it was opened, and no longer holds {key}.")
            read_box(self._extents[path][key], held, shared, tile.values[shared.within(tile.box)])

    def close(self) -> None:
        self._extents.clear()

    def _read_header(self, path: Path) -> dict[str, Any]:
        if not path.is_file():
            raise FileNotFoundError(f"The weights file {path} is missing.")
        try:
            safe_open(path, framework="numpy")  # It checks the header, but does not tell the offsets.
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for key, entry in header.items():
            if entry["dtype"] not in STORED_TYPES:
                raise ValueError(f"{key} in {path} is {entry['dtype']}, a type that does not load.")
        self._extents[path] = {
            key: Extent(path, start + entry["data_offsets"][0], STORED_TYPES[entry["dtype"]])
            for key, entry in header.items()
        }
        return header


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
