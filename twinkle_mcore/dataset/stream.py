"""`IterableDataset`: rows that are read, prepared and forgotten a batch at a time, afresh in every pass."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import batched, chain, zip_longest
from typing import Any

from twinkle_mcore.dataset.base import BaseDataset, Part
from twinkle_mcore.dataset.encoder import RowEncoder, RunningEncoder, Tally
from twinkle_mcore.dataset.sources import DatasetMeta, open_stream
from twinkle_mcore.dataset.steps import Step, filter_batch
from twinkle_mcore.dataset.table import Record
from twinkle_mcore.preprocessor import Row
from twinkle_mcore.runtime.components import build_component
from twinkle_mcore.runtime.log import get_logger

_BATCH_ROWS = 256

type Stream = Callable[[], Iterator[Record]]  # Each call starts a pass.


class IterableDataset(BaseDataset[Stream]):
    """For data that does not fit in memory or has no end. It has no length and no indexing."""

    def __iter__(self) -> Iterator[Row]:
        return (record.row for record in self._rows())

    def filter(
        self, filter_func: Any, dataset_meta: DatasetMeta | None = None, init_args: Mapping[str, Any] | None = None
    ) -> None:
        """Keep the rows for which the function is true, in one source or in all."""
        keep = build_component(filter_func, {}, "filter", **(init_args or {}))
        self._apply(dataset_meta, "filter", partial(filter_batch, keep))

    def encode(
        self, add_generation_prompt: bool = False, *, keep_rejected: bool = True, skip_bad_rows: bool = False
    ) -> None:
        """Add the token fields to every row. With `add_generation_prompt` the last answer is withheld."""
        encoder = RowEncoder(self._require_template(), add_generation_prompt, keep_rejected, skip_bad_rows)
        for part in self._select(None):
            part.rows = partial(_encoded, part.rows, encoder, part.name)

    def check(self, add_generation_prompt: bool = False) -> None:
        """Drop the rows that cannot be encoded. `encode(skip_bad_rows=True)` does so without encoding twice."""
        encoder = RowEncoder(self._require_template(), add_generation_prompt, skip_bad_rows=True)
        self._apply(None, "check", partial(_encodable, encoder))

    def mix_dataset(self, interleave: bool = True) -> None:
        """Join the sources, taking a row from each in turn or one source after another. Every row is kept once."""
        streams = [part.rows for part in self._select(None)]
        if len(streams) > 1:
            self._parts = [Part(self._name, None, partial(_mixed, streams, interleave))]

    def _open(self, meta: DatasetMeta) -> Stream:
        return open_stream(meta)

    def _apply(self, meta: DatasetMeta | None, method: str, step: Step) -> None:
        for part in self._select(meta):
            part.rows = partial(_stepped, part.rows, step, method, part.name)


def _stepped(stream: Stream, step: Step, method: str, name: str) -> Iterator[Record]:
    read = dropped = logged = 0

    def log() -> None:
        get_logger().info(f"{method}() dropped {dropped} of the first {read} rows of {name}.")

    for batch in batched(stream(), _BATCH_ROWS):
        records = step(list(batch))
        read, dropped = read + len(batch), dropped + len(batch) - len(records)
        if dropped > 2 * logged:  # The stream may never end.
            logged = dropped
            log()
        yield from records
    if dropped > logged:
        log()


def _encoded(stream: Stream, encoder: RowEncoder, name: str) -> Iterator[Record]:
    running = RunningEncoder(encoder)
    for batch in batched(stream(), _BATCH_ROWS):
        yield from running(list(batch))
    running.finish(name)


def _encodable(encoder: RowEncoder, batch: list[Record]) -> list[Record]:
    return [batch[place] for place in dict.fromkeys(place for place, _ in encoder.samples(batch, Tally()))]


def _mixed(streams: list[Stream], interleave: bool) -> Iterator[Record]:
    passes = (stream() for stream in streams)
    if not interleave:
        return chain.from_iterable(passes)
    return (record for turn in zip_longest(*passes) for record in turn if record is not None)
