"""What indexed and streamed datasets share: their sources, their template, and the steps that both take."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from twinkle_mcore.dataset.sources import DatasetMeta
from twinkle_mcore.dataset.steps import Step, map_batch, rename_batch
from twinkle_mcore.dataset.writers import write_file
from twinkle_mcore.preprocessor import PREPROCESSORS, Row
from twinkle_mcore.runtime.components import build_component
from twinkle_mcore.template import TEMPLATES, Template


@dataclass
class Part[Rows]:
    """The rows of one source, or of several after they are mixed."""

    name: str
    meta: DatasetMeta | None
    rows: Rows


class BaseDataset[Rows](ABC):
    """Every method changes the dataset in place."""

    def __init__(self, dataset_meta: DatasetMeta | None = None) -> None:
        self.template: Template | None = None
        self._parts: list[Part[Rows]] = []
        if dataset_meta is not None:
            self.add_dataset(dataset_meta)

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def add_dataset(self, dataset_meta: DatasetMeta) -> None:
        """Add another source. It stays apart, for `map` and `filter`, until `mix_dataset`."""
        if not isinstance(dataset_meta, DatasetMeta):
            raise TypeError(f"Expected a DatasetMeta, not {type(dataset_meta).__name__}.")
        self._parts.append(Part(dataset_meta.name, dataset_meta, self._open(dataset_meta)))

    def set_template(self, template_func: str | type[Template] | Template, **options: Any) -> None:
        """Choose the template for `encode` and `check`. `options` go to its constructor."""
        self.template = build_component(template_func, TEMPLATES, "template", **options)

    def map(
        self, preprocess_func: Any, dataset_meta: DatasetMeta | None = None, init_args: Mapping[str, Any] | None = None
    ) -> None:
        """Apply a function from a dict of columns to a dict of columns, to one source or to all."""
        function = build_component(preprocess_func, PREPROCESSORS, "preprocessor", **(init_args or {}))
        self._apply(dataset_meta, "map", partial(map_batch, function))

    def rename_columns(self, names: Mapping[str, str], dataset_meta: DatasetMeta | None = None) -> None:
        """Give columns the names by which `encode` knows them, as in `{"problem": "question"}`."""
        if names:
            self._apply(dataset_meta, "rename_columns", partial(rename_batch, dict(names)))

    def save_as(
        self, output_path: str | os.PathLike[str], format: str | None = None, *, allow_formulas: bool = False
    ) -> None:
        """Write the rows as jsonl, json, csv, tsv or parquet; by default as the extension says.

        A table with a cell that a spreadsheet would run is refused, unless `allow_formulas`.
        """
        path = Path(output_path).expanduser()
        write_file(self, path, (format or path.suffix.removeprefix(".")).lower(), allow_formulas)

    @abstractmethod
    def _open(self, meta: DatasetMeta) -> Rows: ...

    @abstractmethod
    def _apply(self, meta: DatasetMeta | None, method: str, step: Step) -> None: ...

    @property
    def _name(self) -> str:
        return " + ".join(part.name for part in self._parts)

    @property
    def _rows(self) -> Rows:
        if len(self._parts) > 1:
            raise ValueError(f"The dataset has {len(self._parts)} sources: call mix_dataset() before reading it.")
        return self._select(None)[0].rows

    def _select(self, meta: DatasetMeta | None) -> list[Part[Rows]]:
        if not self._parts:
            raise ValueError("The dataset has no source: pass a DatasetMeta or call add_dataset().")
        if meta is None:
            return self._parts
        parts = [part for part in self._parts if part.meta is meta] or [p for p in self._parts if p.meta == meta]
        if not parts:
            raise ValueError(f"{meta.name} is not a source of this dataset, or has already been mixed.")
        return parts

    def _require_template(self) -> Template:
        if self.template is None:
            raise ValueError("The dataset has no template: call set_template('Template', model_id=...) first.")
        return self.template
