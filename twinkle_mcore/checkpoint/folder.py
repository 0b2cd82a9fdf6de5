"""Put a checkpoint in place whole or not at all.

A new folder is written under another name and renamed. An existing one may hold the user's own files,
so the checkpoint is completed inside it and then moved up; whoever opens it next finishes a cut-off move.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from twinkle_mcore.checkpoint.manifest import MANIFEST_FILE, FileRecord, read_manifest, write_manifest
from twinkle_mcore.runtime.files import flush_to_disk

_INCOMPLETE, _COMPLETE = ".incomplete", ".complete"
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors")


def begin(destination: Path) -> Path:
    """Return an empty folder in which to write the checkpoint."""
    if destination.exists():
        if not destination.is_dir():
            raise FileExistsError(f"{destination} is a file, so a checkpoint cannot be saved there.")
        finish_interrupted_save(destination)
        if not read_manifest(destination) and any(any(destination.glob(pattern)) for pattern in _MODEL_FILES):
            raise FileExistsError(f"{destination} holds a model that twinkle_mcore did not save. Choose another name.")
        staging = destination / _INCOMPLETE
    else:
        staging = destination.with_name(f".{destination.name}{_INCOMPLETE}")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def commit(staging: Path, destination: Path, known: Mapping[str, FileRecord]) -> None:
    write_manifest(staging, known)
    for path in (*staging.rglob("*"), staging):
        flush_to_disk(path)
    staging.rename(destination / _COMPLETE if staging.parent == destination else destination)
    flush_to_disk(staging.parent)
    finish_interrupted_save(destination)


def finish_interrupted_save(destination: Path) -> None:
    complete = destination / _COMPLETE
    if not complete.is_dir():
        return
    if new := read_manifest(complete):
        for name in read_manifest(destination).keys() - new.keys():
            (destination / name).unlink(missing_ok=True)
        for name in (*new, MANIFEST_FILE):
            if (complete / name).exists():
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                (complete / name).replace(destination / name)
        flush_to_disk(destination)
    shutil.rmtree(complete)


def remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
    leaving = folder.with_name(f".{folder.name}{_INCOMPLETE}")
    shutil.rmtree(leaving, ignore_errors=True)
    shutil.rmtree(folder.rename(leaving))


def remove_leftovers(parent: Path) -> None:
    """Delete what killed saves and removals left among a folder of checkpoints."""
    for path in parent.glob(f".*{_INCOMPLETE}"):
        shutil.rmtree(path, ignore_errors=True)
