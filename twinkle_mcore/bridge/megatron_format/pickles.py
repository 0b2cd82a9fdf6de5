"""Read torch's pickles without importing or calling anything that they name."""

import collections
import io
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, ClassVar

import torch

_PLAIN: dict[tuple[str, str], Any] = {("torch", "Size"): tuple, ("collections", "OrderedDict"): collections.OrderedDict}
_PLAIN |= {("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Record:
    """Stands for an object of any other class, or the result of any function, and only keeps what it was given."""

    kind: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """The items of an unknown mapping are dropped."""

    def extend(self, items: Any) -> None:
        """And so are those of an unknown list."""


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _PLAIN:
            return _PLAIN[module, name]
        if name not in self._classes:
            self._classes[name] = type("Record", (Record,), {"kind": name})
        return self._classes[name]

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


def inert_loads(data: bytes) -> Any:
    return _InertUnpickler(data).load()


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def read_saved(path: Path, start: int, length: int) -> tuple[Any, dict[str, range]]:
    """What `torch.save` wrote in that stretch of a file, and where in the file each of its storages lies."""
    with path.open("rb") as file:
        spans = {}
        for member in zipfile.ZipFile(_Window(file, start, length)).infolist():  # type: ignore[call-overload]
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed")
            file.seek(start + member.header_offset + 26)  # to the lengths of the two fields that end its header
            first = sum(struct.unpack("<HH", file.read(4))) + file.tell()
            spans[member.filename.partition("/")[2]] = range(first, first + member.file_size)
        file.seek(spans["data.pkl"].start)
        saved = inert_loads(file.read(len(spans["data.pkl"])))
    return saved, {name.removeprefix("data/"): span for name, span in spans.items()}
