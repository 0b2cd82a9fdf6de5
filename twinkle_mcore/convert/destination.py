"""A new folder that appears whole or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from twinkle_mcore.checkpoint import folder
from twinkle_mcore.checkpoint.export import Records


def check_free(destination: Path) -> None:
    own = (folder.INCOMPLETE, _lock_of(destination).name)
    if destination.exists() and (destination.is_file() or any(path.name not in own for path in destination.iterdir())):
        raise FileExistsError(f"{destination} exists and is not an empty folder. Delete it, or choose another.")


def _lock_of(destination: Path) -> Path:
    return (destination if destination.is_dir() else destination.parent) / f".{destination.name}.lock"


@contextlib.contextmanager
def new_folder(destination: Path, size: int) -> Iterator[tuple[Path, Records]]:
    """Yields where to write about `size` bytes, and a dict for the checksums that are known by then."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _locked(destination):
        check_free(destination)
        staging = folder.begin(destination)
        try:
            if (free := shutil.disk_usage(staging).free) < size:
                raise OSError(f"{destination} needs {size / 1e9:.1f} GB, but its disk has {free / 1e9:.1f} GB free.")
            records: Records = {}
            yield staging, records
            folder.commit(staging, destination, records)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise


@contextlib.contextmanager
def _locked(destination: Path) -> Iterator[None]:
    """A second run would take the files of the first for a killed run's leftovers."""
    path = _lock_of(destination)
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"Another process is writing {destination}. One is enough: use no launcher.") from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()
