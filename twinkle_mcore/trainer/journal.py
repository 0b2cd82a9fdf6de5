"""All that a run writes apart from its checkpoints. Every rank makes the same calls; the first does the writing."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from twinkle_mcore.runtime.groups import on_first_rank
from twinkle_mcore.runtime.launcher import is_master
from twinkle_mcore.trainer.plot import draw_loss
from twinkle_mcore.trainer.reporters import Reporter, open_reporters
from twinkle_mcore.trainer.run_folder import Row, RunFolder

_SECONDS_BETWEEN_PLOTS = 120


class Best(NamedTuple):
    eval_loss: float = math.inf
    step: int | None = None


class Journal:
    """`identity` is what a resumed run must share with this one; `settings` are shown by the reporters."""

    def __init__(
        self, run: RunFolder, identity: Mapping[str, Any], settings: Mapping[str, Any], report_to: Sequence[str]
    ) -> None:
        self.run, self._identity, self._settings, self._report_to = run, identity, settings, report_to
        self.best = Best()
        self._rows: list[Row] = []
        self._reporters: list[Reporter] = []
        self._drawn_at = time.monotonic()

    @contextlib.contextmanager
    def opened(self, step: int) -> Iterator[None]:
        """Go on after `step`."""
        failed = True
        try:
            self.best = on_first_rank(lambda: self._open(step))
            yield
            failed = False
        finally:
            if self._rows:
                draw_loss(self._rows, self.run.plot)
            for reporter in self._reporters:
                reporter.close(failed)

    def _open(self, step: int) -> Best:
        self._rows = self.run.start(self._identity, step)
        self._reporters = open_reporters(self._report_to, self.run, self._settings)
        for row in self._rows:
            self._report(row)
        # A row is logged before its checkpoint is written, so a kill at any moment leaves the two consistent.
        saved = set(self.run.saved_steps())
        scored = (row for row in self._rows if row.get("eval_loss") is not None and row["step"] in saved)
        return min((Best(row["eval_loss"], row["step"]) for row in scored), default=Best())

    def log(self, row: Row) -> None:
        if row.get("eval_loss", math.inf) < self.best.eval_loss:
            self.best = Best(row["eval_loss"], row["step"])
        if not is_master():
            return
        self._rows.append(self.run.log(row))
        self._report(self._rows[-1])
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PLOTS:
            draw_loss(self._rows, self.run.plot)
            self._drawn_at = time.monotonic()

    def record_finish(self, step: int) -> None:
        on_first_rank(lambda: self.run.record(self._identity, finished_steps=step))

    def _report(self, row: Row) -> None:
        for reporter in self._reporters:
            reporter.log(row)
