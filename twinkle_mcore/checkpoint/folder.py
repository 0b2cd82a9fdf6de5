"""Put a checkpoint in place whole or not at all.

A new folder is written under another name and renamed. An existing one may hold the user's own files,
so the checkpoint is completed inside it and then moved up; whoever opens it next finishes a cut-off move.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from twinkle_mcore.checkpoint.manifest import MANIFEST_FILE, FileRecord, read_manifest, write_manifest
from twinkle_mcore.runtime.files import flush_to_disk

INCOMPLETE, _COMPLETE = ".incomplete", ".complete"
MODEL_CARD = "README.md"
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors")


def is_ours(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() or (folder / _COMPLETE).is_dir()


def check_destination(destination: Path) -> None:
    if destination.exists() and not destination.is_dir():
        raise FileExistsError(f"{destination} is a file, so nothing can be saved in it.")
    if not is_ours(destination) and any(any(destination.glob(pattern)) for pattern in _MODEL_FILES):
        raise FileExistsError(f"{destination} holds a model that twinkle_mcore did not save. Choose another folder.")


def begin(destination: Path) -> Path:
    """Return an empty folder in which to write the checkpoint."""
    check_destination(destination)
    finish_interrupted_save(destination)
    staging = destination / INCOMPLETE if destination.exists() else _hidden_beside(destination)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def commit(staging: Path, destination: Path, known: Mapping[str, FileRecord]) -> None:
    if (destination / MODEL_CARD).exists() and MODEL_CARD not in _own_files(destination):
        (staging / MODEL_CARD).unlink(missing_ok=True)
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
        for name in _own_files(destination) - new.keys():
            (destination / name).unlink(missing_ok=True)
        for name in (*new, MANIFEST_FILE):
            if (complete / name).exists():
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                (complete / name).replace(destination / name)
        flush_to_disk(destination)
    shutil.rmtree(complete)


def remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
    leaving = _hidden_beside(folder)
    shutil.rmtree(leaving, ignore_errors=True)
    shutil.rmtree(folder.rename(leaving))


def remove_own_files(folder: Path) -> None:
    """Delete the checkpoint in a folder, and leave everything else there."""
    finish_interrupted_save(folder)
    for name in (*_own_files(folder), MANIFEST_FILE):
        (folder / name).unlink(missing_ok=True)


def _own_files(folder: Path) -> set[str]:
    """A model card that has been edited is the user's."""
    listed, card = read_manifest(folder), folder / MODEL_CARD
    edited = card.is_file() and FileRecord.of(card) != listed.get(MODEL_CARD)
    return listed.keys() - [MODEL_CARD] * edited


def _hidden_beside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}{INCOMPLETE}")


def remove_leftovers(parent: Path) -> None:
    """Delete what killed saves and removals left among a folder of checkpoints."""
    for path in parent.glob(f".*{INCOMPLETE}"):
        shutil.rmtree(path, ignore_errors=True)
