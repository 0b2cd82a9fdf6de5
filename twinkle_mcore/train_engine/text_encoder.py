"""Tokenize formatted rows, without a chat template."""

import os
from bisect import bisect_right
from operator import itemgetter

from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.preprocessor import Columns, RowError, to_columns, to_rows
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.template import Template
from twinkle_mcore.train_engine.text_format import TextFormat


class TextEncoder:
    """Labels the answer and one final EOS."""

    def __init__(self, model_id: str | os.PathLike[str], text_format: TextFormat, max_length: int) -> None:
        self._model_id, self._format, self._max_length = model_id, text_format, max_length
        self._tokenizer = Template(model_id, use_chat_template=False).tokenizer
        bos = [self._tokenizer.bos_token_id]
        self._start = bos if self._tokenizer("a")["input_ids"][:1] == bos else []

    def load(self, meta: DatasetMeta) -> Dataset:
        dataset = Dataset(meta)
        dataset.map(self._encode)
        rows, cut, unlabelled = len(dataset), 0, 0
        for row in dataset:
            cut += row["was_cut"]
            unlabelled += not row["has_labels"]
        if unlabelled == rows:
            raise ValueError(f"max_seq_length={self._max_length} cuts off the answer of every row of {meta.name}.")
        if cut:
            get_logger().warning(
                "%d of %d rows are over max_seq_length=%d and were cut; %d of them lost their answer and are dropped.",
                *(cut, rows, self._max_length, unlabelled),
            )
        if unlabelled:
            dataset.filter(itemgetter("has_labels"))
        return dataset

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the model's tokenizer as it came, with its own chat template or none."""
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(resolve_model(self._model_id, weights=False)).save_pretrained(directory)

    def _encode(self, columns: Columns) -> Columns:
        filled = []
        for index, row in enumerate(to_rows(columns)):
            try:
                filled.append(self._format.fill(row))
                filled[-1][0].encode()  # the tokenizer would not say which row holds half of a surrogate pair
            except ValueError as error:
                raise RowError(index, str(error)) from None
        texts, starts = zip(*filled, strict=True)
        tokens = self._tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return to_columns(list(map(self._feature, tokens["input_ids"], tokens["offset_mapping"], starts)))

    def _feature(self, ids: list[int], offsets: list[tuple[int, int]], answer_start: int) -> dict[str, object]:
        # A token that straddles the marker's end holds part of the answer, so it is labelled.
        prompt_length = bisect_right(offsets, answer_start, key=itemgetter(1))
        start = [] if ids[:1] == self._start else self._start
        stop = [self._tokenizer.eos_token_id]
        ids = start + ids + ([] if ids[prompt_length:][-1:] == stop else stop)
        masked = max(len(start) + prompt_length, 1)
        labels = ([IGNORE_INDEX] * (masked - 1) + ids[masked:] + [IGNORE_INDEX])[: self._max_length]
        return {
            "input_ids": ids[: self._max_length],
            "labels": labels,
            "length": len(labels),
            "was_cut": len(ids) > self._max_length,
            "has_labels": any(label != IGNORE_INDEX for label in labels),
        }
