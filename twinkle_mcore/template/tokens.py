"""Tokenize drafts, and turn their spans of characters into shifted labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from twinkle_mcore.data_format import IGNORE_INDEX, InputFeature
from twinkle_mcore.template.chat import as_dicts
from twinkle_mcore.template.drafts import Draft
from twinkle_mcore.template.loading import adds_bos


class Tokens(NamedTuple):
    """One sample. `turn` is as in `Draft`."""

    ids: np.ndarray
    labels: np.ndarray
    turn: int = 0

    def feature(self, fields: Mapping[str, Any]) -> InputFeature:
        """`fields` with the token fields added."""
        length = len(self.ids)
        feature = {
            **fields,
            "input_ids": self.ids.tolist(),
            "labels": self.labels.tolist(),
            "attention_mask": [1] * length,
            "position_ids": list(range(length)),
            "completion_mask": (self.labels != IGNORE_INDEX).view(np.int8).tolist(),
            "length": length,
        }
        if self.turn:
            messages = as_dicts(fields["messages"], "'messages'")
            ends = [end for end, said in enumerate(messages, 1) if said["role"].strip().lower() == "assistant"]
            feature["messages"] = messages[: ends[self.turn - 1]]
        return cast(InputFeature, feature)


def completed(prompt: list[int], completion: list[int]) -> Tokens:
    """Exactly the completion is labelled."""
    labels = [IGNORE_INDEX] * (len(prompt) - 1) + completion + [IGNORE_INDEX]
    return Tokens(np.array(prompt + completion), np.array(labels))


class Labeller:
    """Calls the Rust tokenizer directly, as transformers' wrapper would copy every token's offsets into Python."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._marker_ids = {index for token, index in tokenizer.get_added_vocab().items() if token.strip()}
        self._bos: list[int] = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self._eos: list[int] = [] if tokenizer.eos_token is None else [tokenizer.eos_token_id]

    def tokenize(self, drafts: Sequence[Draft]) -> Iterator[Tokens]:
        prompts = iter(self._encode([draft.text[: draft.spans[0].start] for draft in drafts if draft.turn]))
        for draft, encoding in zip(drafts, self._encode([draft.text for draft in drafts]), strict=True):
            if draft.is_plain:
                yield self._plain(draft, encoding.ids)
            elif draft.turn:
                yield self._turn(draft, encoding.ids, next(prompts).ids)
            else:
                yield self._chat(draft, encoding)

    def _encode(self, texts: list[str]) -> list[Any]:
        backend = self._tokenizer.backend_tokenizer
        # The tokenizer's file, or a caller's last use of it, may have left these on.
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        # The chat template writes the special tokens itself; adding them again would double the BOS.
        return backend.encode_batch(texts, add_special_tokens=False) if texts else []

    def _plain(self, draft: Draft, ids: list[int]) -> Tokens:
        before = [] if ids[:1] == self._bos else self._bos
        after = [] if ids[-1:] == self._eos or not draft.spans else self._eos
        tokens = _unlabelled(before + ids + after)
        if draft.spans:
            self._label(tokens, 1, len(tokens.ids), None)
        return tokens

    def _turn(self, draft: Draft, ids: list[int], prompt: list[int]) -> Tokens:
        (span,) = draft.spans
        if ids[: len(prompt)] != prompt:  # A token spans the boundary, which no sampled token can.
            ids = prompt + self._encode([draft.text[span.start :]])[0].ids
        tokens = _unlabelled(ids, draft.turn)
        self._label(tokens, max(len(prompt), 1), len(ids), span.missing_stop)
        return tokens

    def _chat(self, draft: Draft, encoding: Any) -> Tokens:
        """Every token that overlaps a span is labelled."""
        tokens, characters = _unlabelled(encoding.ids), encoding.token_to_chars
        places = range(len(tokens.ids))
        for span in draft.spans if places else ():
            first = max(bisect_right(places, span.start, key=lambda place: characters(place)[1]), 1)
            if first in places and characters(first)[0] < span.start and tokens.ids[first] in self._marker_ids:
                first += 1  # A role marker that swallows the space after it, as Phi-3's do, is still the prompt's.
            end = max(bisect_left(places, span.end, key=lambda place: characters(place)[0]), 1)
            self._label(tokens, first, end, span.missing_stop)
        return tokens

    def _label(self, tokens: Tokens, first: int, end: int, missing_stop: str | None) -> None:
        tokens.labels[first - 1 : end - 1] = tokens.ids[first:end]
        if missing_stop and end:
            tokens.labels[end - 1] = self._tokenizer.convert_tokens_to_ids(missing_stop)


def _unlabelled(ids: list[int], turn: int = 0) -> Tokens:
    return Tokens(np.fromiter(ids, np.int32, len(ids)), np.full(len(ids), IGNORE_INDEX, np.int32), turn)
