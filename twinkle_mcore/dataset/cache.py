"""Arrow files that one process of a node writes and all of them map into memory."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import datasets
import pyarrow as pa
from filelock import FileLock

from twinkle_mcore.runtime.files import flush_to_disk
from twinkle_mcore.runtime.hub import first_line
from twinkle_mcore.runtime.log import get_logger

MOST_BYTES = 20 * 2**30

type Chunk = tuple[pa.RecordBatch, str]  # The text is stored with the batch.


def cache_folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "twinkle_mcore"


def cached_chunks(key: str, schema: pa.Schema, compute: Callable[[], Iterable[Chunk]]) -> list[Chunk]:
    """What `compute` gives. Of the processes that ask for one key at once, one computes while the others wait."""
    path = cache_folder() / f"{key}.arrow"
    try:
        with contextlib.suppress(FileNotFoundError, pa.ArrowInvalid):
            return _read(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            with contextlib.suppress(FileNotFoundError, pa.ArrowInvalid):
                return _read(path)
            _write(path, schema, compute())
            chunks = _read(path)
    except OSError as error:
        get_logger().warning(f"Encoding in memory, as the cache in {path.parent} failed: {first_line(error)}")
        return list(compute())
    _prune(keep=path)
    return chunks


def _read(path: Path) -> list[Chunk]:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    stored = map(reader.get_batch_with_custom_metadata, range(reader.num_record_batches))
    chunks = [(batch, metadata[b"text"].decode()) for batch, metadata in stored]
    with contextlib.suppress(OSError):
        os.utime(path)
    return chunks


def _write(path: Path, schema: pa.Schema, chunks: Iterable[Chunk]) -> None:
    # Named for this writer alone, as some network file systems do not lock between nodes.
    draft = path.with_suffix(f".{os.urandom(8).hex()}.incomplete")
    try:
        with pa.ipc.new_file(str(draft), schema) as writer:
            for batch, text in chunks:
                writer.write_batch(batch, custom_metadata={"text": text})
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _prune(keep: Path) -> None:
    """Delete the files unused for longest. A process that has one mapped goes on reading it."""
    with contextlib.suppress(OSError):
        files = [(path.stat(), path) for pattern in ("*.arrow", "*.incomplete") for path in keep.parent.glob(pattern)]
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            if total > MOST_BYTES and path != keep:
                path.unlink()
