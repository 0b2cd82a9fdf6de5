"""Write safetensors files one tensor at a time, which the safetensors library cannot do."""

import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from twinkle_mcore.bridge.sources import INDEX_FILE, STORED_TYPES, WEIGHTS_FILE
from twinkle_mcore.bridge.tiles import Shapes
from twinkle_mcore.checkpoint.manifest import FileRecord
from twinkle_mcore.runtime.watchdog import note_progress

type Types = torch.dtype | Mapping[str, torch.dtype]  # for all tensors, or by name

_TYPE_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}
_BLOCK_ELEMENTS = 4 << 20
MAX_FILE_BYTES = 5 * 10**9


def type_of(name: str, dtypes: Types) -> torch.dtype:
    return dtypes if isinstance(dtypes, torch.dtype) else dtypes[name]


def write_tensors(path: Path, shapes: Shapes, dtypes: Types, tensors: Iterator[Tensor]) -> FileRecord:
    """Take one tensor from `tensors` for each entry of `shapes`, in order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        dtype = type_of(name, dtypes)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    opening = struct.pack("<Q", len(text)) + text
    checksum = zlib.crc32(opening)
    with path.open("wb") as file:
        file.write(opening)
        for name, shape in shapes.items():
            for block in next(tensors).detach().reshape(math.prod(shape)).split(_BLOCK_ELEMENTS):
                data = block.to("cpu", type_of(name, dtypes)).contiguous().view(torch.uint8).numpy().data
                file.write(data)
                checksum = zlib.crc32(data, checksum)
                note_progress()
    return FileRecord(len(opening) + end, checksum)


def write_model_files(folder: Path, shapes: Shapes, dtypes: Types, tensors: Iterator[Tensor]) -> dict[str, FileRecord]:
    """One file, or numbered files and their index, as transformers lays them out."""
    files: list[dict[str, tuple[int, ...]]] = [{}]
    size = total = 0
    for name, shape in shapes.items():
        added = math.prod(shape) * type_of(name, dtypes).itemsize
        if size and size + added > MAX_FILE_BYTES:
            files.append({})
            size = 0
        files[-1][name] = shape
        size, total = size + added, total + added
    if len(files) == 1:
        return {WEIGHTS_FILE: write_tensors(folder / WEIGHTS_FILE, shapes, dtypes, tensors)}
    named = {f"model-{number:05d}-of-{len(files):05d}.safetensors": own for number, own in enumerate(files, 1)}
    weight_map = {name: file for file, own in named.items() for name in own}
    (folder / INDEX_FILE).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    )
    return {file: write_tensors(folder / file, own, dtypes, tensors) for file, own in named.items()}
