"""The list of a checkpoint's files, by which damage is found before anything is loaded."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.watchdog import note_progress

MANIFEST_FILE = "twinkle_mcore.json"
FORMAT_VERSION = 1


class FileRecord(NamedTuple):
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        size = checksum = 0
        with path.open("rb") as file:
            while block := file.read(4 << 20):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
                note_progress()
        return cls(size, checksum)


def write_manifest(folder: Path, known: Mapping[str, FileRecord]) -> None:
    """Lists every file in the folder. Those that are not `known` are read for their checksum."""
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} | set(known)
    files = {name: (known.get(name) or FileRecord.of(folder / name))._asdict() for name in sorted(names)}
    (folder / MANIFEST_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=2))


def read_manifest(folder: Path) -> dict[str, FileRecord]:
    """Empty for a folder that something else wrote."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return {}
    content = read_json(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version!r}, but this twinkle_mcore reads {FORMAT_VERSION}.")
    try:
        files = {name: FileRecord(**record) for name, record in content["files"].items()}
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged: its list of files cannot be read.") from None
    if outside := [name for name in files if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise ValueError(f"{path} is damaged: it lists {outside[0]}, which is outside the checkpoint.")
    return files


def verify_files(folder: Path, wanted: Callable[[str], bool], rank: int = 0, ranks: int = 1) -> None:
    """Check the wanted files against the manifest. Each of `ranks` takes a share."""
    listed = [(name, record) for name, record in read_manifest(folder).items() if wanted(name)]
    for name, record in listed[rank::ranks]:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The checkpoint {folder} is damaged: {name} is missing.")
        if FileRecord.of(folder / name) != record:
            raise ValueError(
                f"The checkpoint {folder} is damaged: {name} is not as it was saved. "
                f"If you changed it on purpose, delete {MANIFEST_FILE}."
            )
