"""Write a torch distributed checkpoint one chunk at a time. torch's own writer wants all tensors at once."""

import contextlib
import copyreg
import json
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.utils.serialization import config as serialization

from twinkle_mcore.bridge.megatron_format.chunks import BACKEND, BACKEND_FILE, COMMON_STATE, METADATA_FILE
from twinkle_mcore.checkpoint import writer
from twinkle_mcore.checkpoint.export import Records


def _portable_properties(properties: dcp.TensorProperties) -> tuple[Any, ...]:
    """Without the strides that newer versions of torch add, and that older ones cannot read."""
    return dcp.TensorProperties, (), properties.__getstate__()[:5]


class ChunkWriter:
    """As a context manager, it ends by writing the index."""

    def __init__(self, folder: Path, records: Records) -> None:
        self._folder, self._records = folder, records
        self._entries: dict[str, Any] = {}
        self._places: dict[dcp.MetadataIndex, _StorageInfo] = {}
        self._open, self._files = contextlib.ExitStack(), 0
        self._next_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_details: object) -> None:
        with self._open:
            if failure is None:
                self.add_objects([COMMON_STATE], {})
                self._write_index()

    def add_chunk(self, key: str, shape: Sequence[int], offsets: Sequence[int], values: Tensor) -> None:
        """`values` has as many axes as `shape`, and a storage that holds nothing else."""
        if key not in self._entries:
            self._entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(values.dtype), torch.Size(shape), [])
        chunks = self._entries[key].chunks
        self._places[dcp.MetadataIndex(key, offsets, len(chunks))] = self._save(values)
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), values.shape))

    def add_objects(self, keys: Iterable[str], value: object) -> None:
        """The same value under each key, in the list in which Megatron wraps it."""
        place = self._save([value])
        for key in keys:
            self._entries[key], self._places[dcp.MetadataIndex(key)] = dcp.BytesStorageMetadata(), place

    def _save(self, value: object) -> _StorageInfo:
        if self._file.record.size >= writer.MAX_FILE_BYTES:
            self._next_file()
        start = self._file.record.size
        # torch never checks its own checksums, which are slow. The file's covers the same bytes.
        with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
            try:
                torch.save(value, self._file)  # type: ignore[arg-type]
            except RuntimeError as error:  # It hides a full disk behind a complaint about its own position.
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        self._records[self._name] = self._file.record
        return _StorageInfo(self._name, start, self._file.record.size - start)

    def _next_file(self) -> None:
        self._open.close()
        self._name, self._files = f"__0_{self._files}.distcp", self._files + 1
        self._file = self._open.enter_context(writer.RecordedFile(self._folder / self._name))

    def _write_index(self) -> None:
        with (self._folder / METADATA_FILE).open("wb") as file:
            pickler = pickle.Pickler(file, protocol=4)
            pickler.dispatch_table = {**copyreg.dispatch_table, dcp.TensorProperties: _portable_properties}
            pickler.dump(dcp.Metadata(self._entries, storage_data=self._places, version="1.0.0"))
        (self._folder / BACKEND_FILE).write_text(json.dumps({"sharded_backend": BACKEND, "sharded_backend_version": 1}))
