"""Block-FP8 weights, as DeepSeek and Qwen publish them. No other quantized format is read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from twinkle_mcore.bridge.sources import StoredTensors
from twinkle_mcore.bridge.tiles import Box, Tile, bands

_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALES = "_scale_inv"  # after a tensor's name. Despite the word, the values are multiplied by them.


def block_size(settings: Any) -> tuple[int, int]:
    """From a `quantization_config`."""
    settings = settings if isinstance(settings, Mapping) else {}
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "an unnamed method")
    block = settings.get("weight_block_size")
    if method == "fp8" and isinstance(block, list) and [type(side) for side in block] == [int, int] and min(block) > 0:
        return block[0], block[1]
    raise ValueError(
        f"The model is quantized with {method}{' without a weight_block_size' * (method == 'fp8')}. "
        "Only block-FP8 is dequantized: start from the unquantized model."
    )


class Dequantized(StoredTensors):
    def __init__(self, files: StoredTensors, block: tuple[int, int], dtype: torch.dtype) -> None:
        super().__init__(files.folder)
        self._files, self._block = files, block
        self._quantized = {name for name, own in files.dtypes.items() if own in _FP8_TYPES}
        for name in sorted(self._quantized):
            if name + _SCALES not in files.shapes:
                raise ValueError(f"{name} in {self.folder} is FP8, but its scales, {name}{_SCALES}, are missing.")
            shape, found = files.shapes[name], files.shapes[name + _SCALES]
            wanted = (*shape[:-2], *(-(-side // size) for side, size in zip(shape[-2:], block, strict=False)))
            if found != wanted or len(shape) < 2 or not files.dtypes[name + _SCALES].is_floating_point:
                raise ValueError(f"{name}{_SCALES} in {self.folder} must be floats of shape {wanted}, not {found}.")
        scales = {name + _SCALES for name in self._quantized}
        self.shapes = {name: shape for name, shape in files.shapes.items() if name not in scales}
        self.dtypes = {name: dtype if name in self._quantized else files.dtypes[name] for name in self.shapes}

    def fill(self, tile: Tile) -> None:
        if tile.name not in self._quantized:
            self._files.fill(tile)
            return
        for band in bands(tile.box, torch.float32.itemsize):
            values = self._files.read(tile.name, band, torch.float32).values
            tile.values[band.within(tile.box)] = values.mul_(self._scales(tile.name, band))

    def _scales(self, name: str, box: Box) -> Tensor:
        """One for each element. Blocks start afresh in each of a stack of experts."""
        height, (blocks_down, blocks_across) = self.shapes[name][-2], self._files.shapes[name + _SCALES][-2:]
        rows = torch.arange(box.row, box.row + box.rows)
        rows = rows // height * blocks_down + rows % height // self._block[0]
        first, last = int(rows[0]), int(rows[-1])
        scales = self._files.read(name + _SCALES, Box(first, 0, last - first + 1, blocks_across), torch.float32).values
        return scales[:, torch.arange(box.column, box.column + box.columns) // self._block[1]][rows - first]
