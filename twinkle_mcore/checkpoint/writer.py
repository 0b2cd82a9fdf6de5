"""Write safetensors files one tensor at a time, which the safetensors library cannot do."""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from twinkle_mcore.bridge.raw_reads import bytes_of
from twinkle_mcore.bridge.sources import INDEX_FILE, TYPE_NAMES, WEIGHTS_FILE
from twinkle_mcore.bridge.tiles import Shapes
from twinkle_mcore.checkpoint.manifest import FileRecord
from twinkle_mcore.runtime.watchdog import note_progress

type Types = torch.dtype | Mapping[str, torch.dtype]  # for all tensors, or by name

_BLOCK_ELEMENTS = 4 << 20
_WORTH_A_THREAD, _WRITE_BACK_EVERY = 1 << 20, 64 << 20  # bytes
MAX_FILE_BYTES = 5 * 10**9


class RecordedFile:
    """A new file that keeps its own checksum, and reaches the disk while it is written instead of at the end."""

    def __init__(self, path: Path) -> None:
        self._open = ExitStack()
        self._file = self._open.enter_context(path.open("wb"))
        self._worker = self._open.enter_context(ThreadPoolExecutor(1))
        self.record, self._handed_over = FileRecord(0, 0), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._open.close()

    def write(self, data: bytes | memoryview) -> None:
        size, checksum = self.record
        pending = self._worker.submit(zlib.crc32, data, checksum) if len(data) >= _WORTH_A_THREAD else None
        try:
            self._file.write(data)
        finally:  # The caller may free the memory as soon as this returns.
            checksum = pending.result() if pending else zlib.crc32(data, checksum)
        self.record = FileRecord(size + len(data), checksum)
        if size - self._handed_over >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            # Starts writing the new pages out. Those that are out already are freed, and so reused while warm.
            self._worker.submit(os.posix_fadvise, self._file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)
            self._handed_over = size
        note_progress()

    def flush(self) -> None:
        self._file.flush()


def type_of(name: str, dtypes: Types) -> torch.dtype:
    return dtypes if isinstance(dtypes, torch.dtype) else dtypes[name]


def widest_first(shapes: Shapes, dtypes: Mapping[str, torch.dtype]) -> dict[str, tuple[int, ...]]:
    """In this order, every tensor is aligned in its file."""
    return {name: shapes[name] for name in sorted(shapes, key=lambda name: -dtypes[name].itemsize)}


def write_tensors(path: Path, shapes: Shapes, dtypes: Types, tensors: Iterator[Tensor]) -> FileRecord:
    """`tensors` gives each entry of `shapes` in order, whole or in consecutive pieces."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        dtype = type_of(name, dtypes)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": TYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with RecordedFile(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            left = math.prod(shape)
            while left:
                piece = next(tensors).detach().reshape(-1)
                for block in piece.split(_BLOCK_ELEMENTS) if len(piece) else ():
                    file.write(bytes_of(block.to("cpu", type_of(name, dtypes)).contiguous()))
                left -= len(piece)
                assert left >= 0, f"{name} was given more than its {shape}"
    return file.record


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
