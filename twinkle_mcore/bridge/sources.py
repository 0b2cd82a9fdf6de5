"""Where a rank's tiles get their values: safetensors files, or a seeded generator."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from twinkle_mcore.bridge.shards import Piece
from twinkle_mcore.bridge.tiles import Box, Shapes, Tile, whole_box
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.watchdog import note_progress

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
STORED_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# Pages of a mapped file count as the process's memory until it is closed.
_MAPPED_BYTES = 16 << 20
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


class _Stored(NamedTuple):
    path: Path
    key: str
    box: Box | None  # None for a whole tensor


class TensorFiles:
    """Safetensors files of whole tensors or of tiles. Only the requested rectangles are read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.folder = paths[0].parent
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._stored: dict[str, list[_Stored]] = defaultdict(list)
        self._open: tuple[Path, Any] | None = None
        self._mapped_bytes = 0
        for path in paths:
            file = self._file(path)
            for key in file.keys():  # noqa: SIM118
                self._index(path, key, file.get_slice(key))
        self.close()

    @classmethod
    def of_model(cls, folder: Path) -> "TensorFiles":
        if (folder / WEIGHTS_FILE).is_file():
            return cls([folder / WEIGHTS_FILE])
        if not (folder / INDEX_FILE).is_file():
            raise FileNotFoundError(f"{folder} has no {WEIGHTS_FILE} or {INDEX_FILE}; only safetensors weights load.")
        names = sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError(f"The weight_map of {folder / INDEX_FILE} must name files in its own folder.")
        return cls([folder / name for name in names])

    def _index(self, path: Path, key: str, stored: Any) -> None:
        shape = tuple(stored.get_shape())
        name, box = key, None
        if tile := _TILE_KEY.fullmatch(key):
            name, box = tile[1], whole_box(shape)._replace(row=int(tile[2]), column=int(tile[3]))
        elif name in self.shapes:
            raise ValueError(f"The tensor {name} is in both {self._stored[name][0].path} and {path}.")
        self.shapes[name], self.dtypes[name] = shape, stored.get_dtype()
        self._stored[name].append(_Stored(path, key, box))

    def alias(self, name: str, stored_name: str) -> None:
        """Serve `stored_name` under `name` as well."""
        for table in (self.shapes, self.dtypes, self._stored):
            table[name] = table[stored_name]  # type: ignore[assignment]

    def check(self, expected: Shapes, spare: Collection[str] = ()) -> None:
        """Refuse files that do not hold exactly the expected tensors, apart from the `spare` ones."""
        if unknown := [name for name in self.shapes if name not in expected and name not in spare]:
            raise ValueError(f"{self.folder} has tensors that nothing in this model maps: {_some(unknown)}.")
        if missing := [name for name in expected if name not in self.shapes]:
            raise ValueError(f"{self.folder} lacks the tensors {_some(missing)}.")
        for name, shape in expected.items():
            if self.shapes[name] != shape:
                raise ValueError(f"{name} in {self.folder} has shape {self.shapes[name]}, but must have {shape}.")
            if self.dtypes[name] not in _FLOAT_TYPES:
                raise ValueError(f"{name} in {self.folder} is {self.dtypes[name]}; quantized weights do not load.")

    def fill(self, tile: Tile) -> None:
        filled = 0
        for stored in self._stored.get(tile.name, ()):
            held = stored.box or whole_box(tile.shape)
            if shared := held.overlap(tile.box):
                step = max(1, _MAPPED_BYTES // (4 * held.columns))
                for row in range(shared.row, shared.row + shared.rows, step):
                    band = shared._replace(row=row, rows=min(step, shared.row + shared.rows - row))
                    tile.values[band.within(tile.box)].copy_(self._read(stored, held, band))
                filled += shared.rows * shared.columns
        if filled != tile.values.numel():
            raise ValueError(f"{self.folder} lacks some or all of {tile.name}.")

    def matches(self, tile: Tile, name: str) -> bool:
        """Whether the stored tensor `name` has the tile's values, in the tile's precision."""
        stored = tile._replace(name=name, values=torch.empty_like(tile.values))
        self.fill(stored)
        return torch.equal(stored.values, tile.values)

    def whole(self, name: str) -> Tensor:
        """As it is stored. The memory is the file's, until the next call."""
        self.close()
        (stored,) = self._stored[name]
        return self._file(stored.path).get_tensor(stored.key)

    def _read(self, stored: _Stored, held: Box, box: Box) -> Tensor:
        if self._mapped_bytes > _MAPPED_BYTES:
            self.close()
        rows, columns = box.within(held)
        tensor = self._file(stored.path).get_slice(stored.key)
        # The file is sliced along its first axis, whose entries need not be the rows of the matrix.
        start, stop, entry = rows.start * held.columns, rows.stop * held.columns, math.prod(tensor.get_shape()[1:])
        values = tensor[start // entry : -(-stop // entry)].reshape(-1).narrow(0, start % entry, stop - start)
        self._mapped_bytes += values.nbytes
        return values.view(box.rows, -1)[:, columns]

    def _file(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            if not path.is_file():
                raise FileNotFoundError(f"The weights file {path} is missing.")
            try:
                self._open = path, safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None
        return self._open[1]

    def close(self) -> None:
        self._open, self._mapped_bytes = None, 0


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
