"""Encode batches of rows, and keep count of everything that is cut, dropped or left out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

from twinkle_mcore.data_format import IGNORE_INDEX, PAIR_SIDES
from twinkle_mcore.dataset.row_formats import is_pair, to_trajectories
from twinkle_mcore.dataset.table import Record
from twinkle_mcore.preprocessor import Row
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.template import Template
from twinkle_mcore.template.template import Encoded
from twinkle_mcore.template.tokens import Tokens

type Sample = tuple[Tokens, ...]  # One sample, or the two of a preference pair.


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    first_fault: str = ""

    def __iadd__(self, other: Self) -> Self:
        self.counts.update(other.counts)
        self.first_fault = self.first_fault or other.first_fault
        return self


@dataclass(frozen=True)
class RowEncoder:
    template: Template
    add_generation_prompt: bool = False
    keep_rejected: bool = True
    skip_bad_rows: bool = False

    @property
    def is_overridden(self) -> bool:
        """Whether the template has an `encode` of its own, which may add any field."""
        return type(self.template).encode is not Template.encode

    def samples(self, batch: list[Record], tally: Tally) -> Iterator[tuple[int, Sample]]:
        """Each sample with the place of its row in the batch."""
        read = [self._try_reading(record.row) for record in batch]
        chats = [trajectory for sides in read if isinstance(sides, list) for trajectory in sides]
        outcomes = iter(self.template.try_encode(chats, self.add_generation_prompt))
        counts = tally.counts
        for place, (record, sides) in enumerate(zip(batch, read, strict=True)):
            counts["chats"] += 1
            try:
                if isinstance(sides, ValueError):
                    raise sides
                encoded = list(islice(outcomes, len(sides)))
                samples = _join_sides(encoded)
            except ValueError as error:
                self._refuse(record, error, tally)
                continue
            counts.update(encoded[0].notes if len(sides) == 1 else {note for side in encoded for note in side.notes})
            if not self.keep_rejected:
                counts["chosen only"] += is_pair(record.row)
            for sample in samples:
                counts["pairs" if len(sample) == 2 else "singles"] += 1
                if not self.add_generation_prompt:
                    counts["unlabelled"] += any(side.labels.max() == IGNORE_INDEX for side in sample)
                yield place, sample

    def records(self, batch: list[Record], tally: Tally) -> list[Record]:
        if self.is_overridden:
            return [encoded for record in batch for encoded in self._by_own_encode(record, tally)]
        return [self.with_tokens(batch[place], sample) for place, sample in self.samples(batch, tally)]

    def with_tokens(self, record: Record, sample: Sample) -> Record:
        sides = to_trajectories(record.row, self.add_generation_prompt, self.keep_rejected)
        if len(sample) == 1:
            return Record(record.origin, dict(sample[0].feature(sides[0])))
        features = [tokens.feature({"messages": side["messages"]}) for tokens, side in zip(sample, sides, strict=True)]
        return Record(record.origin, record.row | dict(zip(PAIR_SIDES, features, strict=True)))

    def check_usable(self, tally: Tally, name: str) -> None:
        """Raise if the rows that were counted cannot be trained on."""
        counts, limit = tally.counts, self.template.max_length
        rows = counts["singles"] + counts["pairs"]
        if not rows:
            cause = f"all {counts['chats']} chats are over max_length={limit}." if counts["chats"] else "it is empty."
            raise ValueError(f"No row of {name} is left to encode: {tally.first_fault or cause}")
        if counts["unlabelled"] == rows:
            cause = f"max_length={limit} cuts off" if counts["too long"] else "no chat has"
            raise ValueError(f"{name} has no labelled token: {cause} the assistant's answer.")
        if counts["singles"] and counts["pairs"]:
            raise ValueError(
                f"{name} has {counts['pairs']} preference pairs and {counts['singles']} other rows, which no loss "
                "takes together. Filter one kind out, or pass keep_rejected=False."
            )

    def log(self, tally: Tally) -> None:
        counts, logger = tally.counts, get_logger()
        if counts["faults"]:
            logger.warning(
                f"Dropped {counts['faults']} of {counts['chats']} rows that cannot be encoded. "
                f"The first is {tally.first_fault}"
            )
        for line in self.template.describe_notes(counts, counts["chats"]):
            logger.warning(line)
        if counts["unlabelled"]:
            rows = counts["singles"] + counts["pairs"]
            logger.warning(f"{counts['unlabelled']} of {rows} rows have no labelled token and will teach nothing.")
        if counts["chosen only"]:
            logger.info(f"{counts['chosen only']} rows are preference pairs; only their chosen answers are used.")
        if counts["pairs"]:
            logger.info(f"The {counts['pairs']} rows are preference pairs: batches alternate chosen and rejected.")

    def _try_reading(self, row: Row) -> list[Row] | ValueError:
        try:
            return to_trajectories(row, self.add_generation_prompt, self.keep_rejected)
        except ValueError as error:
            return error

    def _refuse(self, record: Record, error: ValueError, tally: Tally) -> None:
        if not self.skip_bad_rows:
            raise ValueError(f"{record.origin}: {error}") from None
        tally += Tally(Counter(faults=1), f"{record.origin}: {error}")

    def _by_own_encode(self, record: Record, tally: Tally) -> Iterator[Record]:
        tally.counts["chats"] += 1
        try:
            sides = to_trajectories(record.row, self.add_generation_prompt, self.keep_rejected)
            features = [self.template.encode(side, add_generation_prompt=self.add_generation_prompt) for side in sides]
        except ValueError as error:
            self._refuse(record, error, tally)
            return
        tally.counts["pairs" if len(sides) == 2 else "singles"] += 1
        added = dict(zip(PAIR_SIDES, features, strict=True)) if len(sides) == 2 else features[0]
        yield Record(record.origin, {**record.row, **added})


class RunningEncoder:
    """A step for rows that are encoded as they are read. With no end to wait for, it logs as the losses double."""

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder, self._tally, self._logged_losses = encoder, Tally(), 0

    def __call__(self, batch: list[Record]) -> list[Record]:
        records = self._encoder.records(batch, self._tally)
        counts = self._tally.counts
        if counts["singles"] and counts["pairs"]:
            self._encoder.check_usable(self._tally, "The dataset")
        self._log_if_over(2 * self._logged_losses)
        return records

    def finish(self, name: str) -> None:
        self._encoder.check_usable(self._tally, name)
        self._log_if_over(self._logged_losses)

    def _log_if_over(self, threshold: int) -> None:
        counts = self._tally.counts
        losses = counts.total() - counts["chats"] - counts["singles"] - counts["pairs"]
        if losses > threshold:
            self._logged_losses = losses
            self._encoder.log(self._tally)


def _join_sides(sides: list[Encoded]) -> list[Sample]:
    for side in sides:
        if side.error:
            raise side.error
    if len(sides) == 1:
        return [(tokens,) for tokens in sides[0].samples]
    if any(len(side.samples) > 1 for side in sides):
        raise ValueError("A preference pair must stay two samples, which 'split' or each_turn would not leave it.")
    return list(zip(*(side.samples for side in sides), strict=False))  # A dropped side takes the other with it.
