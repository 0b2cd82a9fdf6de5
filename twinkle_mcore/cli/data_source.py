"""The flags that say how data is read and encoded, and the encoded dataset that they describe."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from cyclopts import Parameter

from twinkle_mcore.runtime.checks import positive_int

if TYPE_CHECKING:
    from twinkle_mcore.dataset import Dataset


class DataSource(NamedTuple):
    """A file, a folder or a hub id. An epoch holds each row `weight` times: 2 repeats them, 0.5 draws half."""

    id: str
    weight: float = 1.0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `SOURCE` or `SOURCE:WEIGHT`."""
        weighted = re.fullmatch(r"(.+):(-?[\d.]+(?:e-?\d+)?)", text)
        if not weighted or Path(text).expanduser().exists():
            return cls(text)
        try:
            weight = float(weighted[2])
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf:
            raise ValueError(f"The weight of {weighted[1]} must be a number above 0, not {weighted[2]}.")
        return cls(weighted[1], weight)

    @property
    def is_file(self) -> bool:
        return Path(self.id).expanduser().is_file()


@Parameter(name="*", group="Data")
@dataclass(frozen=True, kw_only=True)
class DataSettings:
    columns: str | None = None
    """Your columns' names for the known ones, as in problem=question,solution=answer."""
    subset: str = "default"
    """The subset of a hub dataset or a folder."""
    split: str = "train"
    """The split of a hub dataset or a folder."""
    max_length: int = 8192
    """The most tokens in a sample."""
    truncation: Literal["raise", "left", "right", "split", "delete"] = "raise"
    """For a longer chat: stop, keep its end, keep its start, cut it into several samples, or drop it."""
    each_turn: bool = False
    """Train each assistant turn as its own sample, after the prompt that inference would give it."""
    system: str | None = None
    """The system prompt of chats that have none."""
    skip_bad_rows: bool = False
    """Drop and count the rows that cannot be encoded, in place of stopping at the first."""

    def check(self) -> None:
        positive_int("--max-length", self.max_length)
        self.renames()

    def renames(self) -> dict[str, str]:
        """`--columns` as a dict from the data's names to the known ones."""
        pairs = [pair.partition("=") for pair in (self.columns or "").split(",") if pair.strip()]
        renames = {theirs.strip(): known.strip() for theirs, _, known in pairs}
        if len(renames) < len(pairs) or not all([*renames, *renames.values()]):
            raise ValueError(f"--columns {self.columns!r} must look like problem=question,solution=answer.")
        return renames


def load_encoded(
    sources: Sequence[str | DataSource],
    settings: DataSettings,
    model_id: str,
    *,
    seed: int = 42,
    pairs: bool = False,
    prompts: bool = False,
) -> "Dataset":
    """Read, encode and mix the sources. A string is parsed as `SOURCE` or `SOURCE:WEIGHT`.

    Of a preference pair only the chosen answer is kept, unless `pairs` asks for both. `prompts` withholds answers.
    """
    dataset, weights = _read(sources, settings, model_id)
    return _encoded(dataset, weights, settings, seed, pairs, prompts)


def load_encoded_split(
    sources: Sequence[str | DataSource],
    settings: DataSettings,
    model_id: str,
    *,
    held_out: float,
    seed: int = 42,
    pairs: bool = False,
    prompts: bool = False,
) -> tuple["Dataset", "Dataset"]:
    """The training and the held-out rows. `held_out` is a share of the rows below 1, or their number.

    Rows are held out before weights repeat them and before they are cut into samples, so none is on both sides.
    """
    dataset, weights = _read(sources, settings, model_id)
    evaluation = dataset.hold_out(held_out, seed=seed)
    how = settings, seed, pairs, prompts
    return _encoded(dataset, weights, *how), _encoded(evaluation, None, *how)


def _read(sources: Sequence[str | DataSource], settings: DataSettings, model_id: str) -> tuple["Dataset", list[float]]:
    settings.check()
    parsed = [DataSource.parse(source) if isinstance(source, str) else source for source in sources]

    from twinkle_mcore.dataset import Dataset, DatasetMeta
    from twinkle_mcore.dataset.row_formats import KNOWN_COLUMNS

    for theirs, known in settings.renames().items():
        if known.lower() not in KNOWN_COLUMNS:
            raise ValueError(
                f"--columns {theirs}={known}: your column's name comes first, and then one of "
                f"{', '.join(sorted(KNOWN_COLUMNS))}."
            )
    dataset = Dataset()
    only_files = all(source.is_file for source in parsed)
    for source in parsed:
        is_whole = source.is_file and not only_files  # The subset and the split are meant for the others.
        part = DataSettings() if is_whole else settings
        dataset.add_dataset(DatasetMeta(source.id, part.subset, part.split))
    dataset.rename_columns(settings.renames())
    dataset.set_template(
        "Template",
        model_id=model_id,
        max_length=settings.max_length,
        truncation_strategy=settings.truncation,
        default_system=settings.system,
        each_turn=settings.each_turn,
    )
    return dataset, [source.weight for source in parsed]


def _encoded(
    dataset: "Dataset", weights: list[float] | None, settings: DataSettings, seed: int, pairs: bool, prompts: bool
) -> "Dataset":
    dataset.encode(prompts, keep_rejected=pairs, skip_bad_rows=settings.skip_bad_rows)
    dataset.mix_dataset(weights=weights, seed=seed)
    return dataset
