"""`DatasetMeta`, and loading the rows that it describes."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import datasets

from twinkle_mcore.dataset.arrow_nulls import null_remover
from twinkle_mcore.dataset.files import READERS, format_of, read_file
from twinkle_mcore.dataset.table import Record, RowTable, Table, TypedTable
from twinkle_mcore.preprocessor import to_rows
from twinkle_mcore.runtime.hub import bound_hub_timeout, download_modelscope_dataset, first_line, locate
from twinkle_mcore.runtime.log import get_logger

_SPLIT_WORDS = {"train", "test", "validation", "valid", "val", "dev", "eval"}
_HIDDEN = (".", "__")
_NOT_DATA = {"dataset_infos.json", "dataset_info.json", "configuration.json", "readme.txt", "license.txt"}


@dataclass
class DatasetMeta:
    """Names a hub dataset, a local file or folder (`dataset_id`), or holds rows in memory (`data`)."""

    dataset_id: str | os.PathLike[str] = ""
    subset_name: str = "default"
    split: str = "train"
    data_slice: Iterable[int] | None = None
    data: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if bool(self.dataset_id) == (self.data is not None):
            raise ValueError("DatasetMeta needs either dataset_id or data, and not both.")
        if self.data_slice is not None and not isinstance(self.data_slice, range):
            try:
                self.data_slice = [operator.index(index) for index in self.data_slice]
            except TypeError:
                raise TypeError("data_slice must be an iterable of row indices, such as range(100).") from None

    @property
    def name(self) -> str:
        return os.fspath(self.dataset_id) or "data"


def load_table(meta: DatasetMeta) -> Table:
    """Read the rows afresh, so that an edited file is never stale."""
    source, wanted = _open(meta), _wanted(meta)
    if isinstance(source, datasets.Dataset):
        table: Table = TypedTable(source, meta.name)
    else:
        table = RowTable(islice(_numbered(source, meta.name), None if wanted is None else _largest(wanted) + 1))
    if wanted is not None:
        present = _below(wanted, len(table))
        _log_past_the_end(len(wanted) - len(present), meta)
        table = table.select(present)
    if not len(table):
        raise ValueError(f"{meta.name} has no rows{'' if wanted is None else ' in data_slice'}.")
    return table


def open_stream(meta: DatasetMeta) -> Callable[[], Iterator[Record]]:
    """A function that starts a pass over the rows and holds none of them."""
    wanted = _wanted(meta)
    if wanted and any(first >= second for first, second in pairwise(wanted[:2] if type(wanted) is range else wanted)):
        raise ValueError("A stream cannot go back, so its data_slice must be increasing.")
    if isinstance(meta.data, Iterator):
        raise TypeError("A stream is read again in every epoch: pass the generator function, not its result.")
    _open(meta, streaming=True)  # A missing source fails now, and not at the first batch.
    return partial(_stream, meta)


def _stream(meta: DatasetMeta) -> Iterator[Record]:
    records, wanted = _numbered(_open(meta, streaming=True), meta.name), _wanted(meta)
    if wanted is None:
        yield from records
        return
    position = 0
    for found, index in enumerate(wanted):
        if (record := next(islice(records, index - position, None), None)) is None:
            _log_past_the_end(len(wanted) - found, meta)
            return
        position = index + 1
        yield record


def _wanted(meta: DatasetMeta) -> Sequence[int] | None:
    if meta.data_slice is None:
        return None
    wanted = meta.data_slice if isinstance(meta.data_slice, range) else list(meta.data_slice)
    if (least := min(_extremes(wanted), default=0)) < 0:
        raise ValueError(f"data_slice has the negative index {least}.")
    return wanted


def _extremes(indices: Sequence[int]) -> Sequence[int]:
    """A range may be far longer than the data, so it is never walked."""
    return [*indices[:1], *indices[-1:]] if isinstance(indices, range) else indices


def _largest(indices: Sequence[int]) -> int:
    return max(_extremes(indices), default=-1)


def _below(indices: Sequence[int], end: int) -> list[int]:
    if isinstance(indices, range):
        indices = indices[:end] if indices.step > 0 else indices[-end:]
    return [index for index in indices if index < end]


def _log_past_the_end(count: int, meta: DatasetMeta) -> None:
    if count:
        get_logger().info(f"{count} indices of data_slice are past the end of {meta.name}.")


def _numbered(source: Iterable[Any], name: str) -> Iterator[Record]:
    if isinstance(source, datasets.Dataset | datasets.IterableDataset) and source.features:
        source = map(null_remover(source.features.type), source)
    for number, item in enumerate(source, 1):
        if isinstance(item, Record):
            yield item
        elif isinstance(item, Mapping):
            yield Record(f"{name}, row {number}", dict(item))
        else:
            raise TypeError(f"{name}, row {number}: a row must be a dict, not {type(item).__name__}.")


def _open(meta: DatasetMeta, streaming: bool = False) -> Iterable[Any]:
    """Rows, or records where the source knows their lines."""
    if meta.data is not None:
        return _open_in_memory(meta.data, meta)
    source, name = locate(meta.dataset_id)
    if source == "ms":
        return _open_folder(download_modelscope_dataset(name), meta)
    is_bare_file_name = "://" not in meta.name and format_of(Path(name)) in READERS
    if source == "hf" and not is_bare_file_name:
        return _open_hugging_face(name, meta, streaming)
    path = Path(os.path.expanduser(meta.name))  # As the user wrote it, for the messages.
    if path.is_dir():
        return _open_folder(path, meta)
    if not path.exists():
        raise FileNotFoundError(f"The data file or folder {path} does not exist.")
    if meta.subset_name != "default" or meta.split.lower() not in {"train", *_words(path.name)}:
        raise ValueError(f"{path} is one file, so subset_name and split cannot choose within it: use data_slice.")
    return read_file(path)


def _open_in_memory(data: Any, meta: DatasetMeta) -> Iterable[Any]:
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        if meta.split not in data:
            raise ValueError(f"{meta.name} has no split {meta.split!r}, only {', '.join(data)}.")
        data = data[meta.split]
    if isinstance(data, datasets.Dataset):
        return data.with_format(None)
    if isinstance(data, Mapping):
        return to_rows(data)
    rows = data() if callable(data) else data
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise TypeError(f"data must be rows, columns, a generator function or a dataset, not {type(rows).__name__}.")
    return rows


def _open_hugging_face(name: str, meta: DatasetMeta, streaming: bool) -> Iterable[Any]:
    subset = None if meta.subset_name == "default" else meta.subset_name
    try:
        bound_hub_timeout()
        return datasets.load_dataset(name.removeprefix("datasets/"), subset, split=meta.split, streaming=streaming)
    except Exception as error:  # datasets, the hub client and its HTTP library each have their own errors.
        raise FileNotFoundError(
            f"{name!r} is not a local file or folder, and Hugging Face did not supply it: {first_line(error)}"
        ) from None


def _open_folder(folder: Path, meta: DatasetMeta) -> Iterable[Any]:
    """The folder's data files in name order; those of the subset and the split if their paths name one."""
    if (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow"))):
        return _open_in_memory(datasets.load_from_disk(str(folder)), meta)
    files = data_files(folder)
    if not files:
        raise FileNotFoundError(f"{folder} has no data files ({', '.join(READERS)}).")
    in_subset = [file for file in files if meta.subset_name in (*file.parent.parts, file.stem)]
    chosen = in_subset or (files if meta.subset_name == "default" else [])
    if meta.split != "train" or any(_words(str(file)) & _SPLIT_WORDS for file in chosen):
        chosen = [file for file in chosen if _is_in_split(file, meta.split)]
    if not chosen:
        raise FileNotFoundError(f"{folder} has no files for the subset {meta.subset_name!r} and split {meta.split!r}.")
    if unread := [file for file in _visible_files(folder) if format_of(file) not in (*READERS, ".md")]:
        get_logger().warning(
            f"Leaving out {len(unread)} files of {folder} in formats that cannot be read, such as {unread[0]}."
        )
    if len(chosen) < len(files):
        get_logger().info(f"Reading {len(chosen)} of the {len(files)} data files in {folder}, for {meta.split!r}.")
    return (record for file in chosen for record in read_file(folder / file))


def data_files(folder: Path) -> list[Path]:
    """Of every subset and split, relative to the folder."""
    return [
        file for file in _visible_files(folder) if format_of(file) in READERS and file.name.lower() not in _NOT_DATA
    ]


def _visible_files(folder: Path) -> list[Path]:
    """Unlike `rglob`, this follows links to folders. Each is entered once."""
    found: list[Path] = []
    entered: set[Path] = set()
    for parent, subfolders, names in folder.walk(follow_symlinks=True):
        if parent.resolve() in entered:
            subfolders.clear()
            continue
        entered.add(parent.resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(_HIDDEN))
        found += ((parent / name).relative_to(folder) for name in names if not name.startswith(_HIDDEN))
    return sorted(found)


def _is_in_split(file: Path, split: str) -> bool:
    """A folder with a split's name decides, so that `test/train_times.csv` is not in two splits."""
    named = {name.lower() for name in file.parent.parts} & _SPLIT_WORDS or _SPLIT_WORDS
    return _words(split) <= _words(str(file)) and _words(split) & _SPLIT_WORDS <= named


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", text.lower()))
