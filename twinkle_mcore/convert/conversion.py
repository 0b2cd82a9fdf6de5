"""Hugging Face to Megatron and back, in one process and a few megabytes at a time."""

from pathlib import Path
from typing import Literal

import torch

from twinkle_mcore.bridge.model_weights import open_tensors
from twinkle_mcore.bridge.raw_reads import bytes_of
from twinkle_mcore.bridge.sources import StoredTensors, some_of
from twinkle_mcore.checkpoint.folder import MODEL_CARD
from twinkle_mcore.checkpoint.manifest import verify_files
from twinkle_mcore.checkpoint.writer import widest_first, write_model_files
from twinkle_mcore.convert.destination import check_free, new_folder
from twinkle_mcore.convert.progress import reading
from twinkle_mcore.convert.read_ahead import read_ahead
from twinkle_mcore.convert.source import Location, SourceModel, checked_dtype
from twinkle_mcore.convert.to_megatron import write_megatron
from twinkle_mcore.runtime.checks import one_of


def convert(
    source: Location,
    destination: Location,
    *,
    to: Literal["megatron", "hf"],
    dtype: str | torch.dtype | None = None,
    verify: bool = False,
    hf_config: Location | None = None,
    progress: bool = True,
) -> Path:
    """Write `source`, a folder in either form or a hub id, as a new folder. docs/convert.md has the options."""
    one_of("to", to, ("megatron", "hf"))
    destination = Path(destination).expanduser().resolve()
    check_free(destination)
    model = SourceModel(source, checked_dtype(dtype), hf_config)
    tensors = model.tensors
    if verify:
        verify_files(model.folder, lambda name: name.endswith((".safetensors", ".distcp", ".metadata")))
    with new_folder(destination, tensors.size) as (staging, records):
        # With `hf_config`, the card there is another model's.
        model.describe(staging, [MODEL_CARD] * (hf_config is None))
        with reading(tensors, "Converting", progress):
            if to == "megatron":
                write_megatron(model, staging, records)
            else:
                shapes = widest_first(tensors.shapes, tensors.dtypes)
                values = (tile.values for name in shapes for tile in tensors.in_bands(name))
                records |= write_model_files(staging, shapes, tensors.dtypes, read_ahead(values))
        if verify:
            with reading(tensors, "Verifying", progress):
                _compare(open_tensors(staging, lambda: model.outline), tensors)
    return destination


def _compare(written: StoredTensors, wanted: StoredTensors) -> None:
    if (written.shapes, written.dtypes) != (wanted.shapes, wanted.dtypes):
        raise ValueError("Verification failed: the written tensors have other names, shapes or types than the source.")
    if wrong := [name for name in wanted.shapes if not _same_bits(written, wanted, name)]:
        raise ValueError(f"Verification failed: {some_of(wrong)} did not read back as written.")


def _same_bits(written: StoredTensors, wanted: StoredTensors, name: str) -> bool:
    pairs = zip(written.in_bands(name), wanted.in_bands(name), strict=True)
    return all(bytes(bytes_of(one.values)) == bytes(bytes_of(other.values)) for one, other in pairs)
