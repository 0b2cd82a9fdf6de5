"""Write a checkpoint from all ranks, in the foreground or while training goes on."""

import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from twinkle_mcore.checkpoint import folder
from twinkle_mcore.checkpoint.export import Export, Records
from twinkle_mcore.checkpoint.state import StateSnapshot
from twinkle_mcore.runtime.groups import MeshGroups
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.messages import together, together_sharing


class Saver:
    """While a background save reads the live weights, the next update waits."""

    def __init__(self, groups: MeshGroups) -> None:
        self._groups = groups
        self._leads = groups.saving.rank() == 0
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._has_read = threading.Event()
        self._has_read.set()

    def save(
        self,
        destination: Path,
        export: Export,
        state: StateSnapshot | None,
        describers: Sequence[Callable[[Path], None]],
        background: bool,
        reads_live: bool,
    ) -> None:
        def prepare() -> Path | None:
            if not self._leads:
                return None
            staging = folder.begin(destination)
            try:
                for describe in (export.describe, *describers, *([state.describe] if state else [])):
                    describe(staging)
            except BaseException:
                shutil.rmtree(staging, ignore_errors=True)
                raise
            return staging

        _, (staging, *_) = together_sharing("save", self._groups.host_world, prepare, lambda path: path)
        assert staging is not None
        if not background:
            self._write(staging, destination, export, state)
            return
        if reads_live:
            self._has_read.clear()
        self._thread = threading.Thread(target=self._write_quietly, args=(staging, destination, export, state))
        self._thread.start()

    def wait_until_read(self) -> None:
        """Return once the weights and the optimizer state may change."""
        self._has_read.wait()

    def wait(self) -> None:
        """Return once the last save is in place, or raise what stopped it."""
        if self._thread is not None:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None:
            raise error

    def _write_quietly(self, staging: Path, destination: Path, export: Export, state: StateSnapshot | None) -> None:
        try:
            self._write(staging, destination, export, state)
        except Exception as error:
            get_logger().error("Saving %s failed: %s", destination, error)
            self._error = error

    def _write(self, staging: Path, destination: Path, export: Export, state: StateSnapshot | None) -> None:
        group = self._groups.saving
        records: Records = {}
        try:
            steps = [lambda: export.write(staging, group), *([lambda: state.write(staging)] if state else [])]
            for step in steps:
                for written in together_sharing("writing", group, step, lambda own: own)[1]:
                    records |= written
            self._has_read.set()
            together("flushing", group, lambda: state.flush(staging) if state else None)
            together("committing", group, lambda: folder.commit(staging, destination, records) if self._leads else None)
        except BaseException:
            if self._leads:
                shutil.rmtree(staging, ignore_errors=True)
            raise
        finally:
            self._has_read.set()
