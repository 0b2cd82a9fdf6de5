"""Generalized knowledge distillation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twinkle_mcore.data_format import IGNORE_INDEX, LossOutput
from twinkle_mcore.loss.alignment import Layout, PerSample, layouts_of, vectors_by_label
from twinkle_mcore.loss.base import Loss
from twinkle_mcore.runtime.checks import non_negative, positive, positive_int

_LOGITS, _TOP_LOGPROBS, _TOP_INDICES = _TEACHER_KEYWORDS = (
    "teacher_logits",
    "teacher_topk_logprobs",
    "teacher_topk_indices",
)


def _kl(logprobs: Tensor, others: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - others)).sum(-1)


class GKDLoss(Loss):
    """The generalized Jensen-Shannon divergence between a teacher and the student, as a mean over the labels."""

    def __init__(
        self,
        beta: float = 0.5,
        temperature: float = 1.0,
        chunk_size: int = 512,
        ignore_index: int = IGNORE_INDEX,
        *,
        teacher: Any = None,
    ) -> None:
        if non_negative("beta", beta) > 1:
            raise ValueError(f"beta must be between 0 and 1, not {beta!r}.")
        if teacher is not None and not hasattr(teacher, "teach"):
            raise TypeError(f"`teacher` must be a MegatronModel or a TransformersModel, not {type(teacher).__name__}.")
        self.beta, self.temperature = float(beta), positive("temperature", temperature)
        self.chunk_size, self.ignore_index, self.teacher = positive_int("chunk_size", chunk_size), ignore_index, teacher
        self.require_logits = self.require_keywords = teacher is None

    def sample_weights(self, label_counts: Any) -> Any:
        return label_counts

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """For each row of two matrices of logits. The wider has padding rows in its vocabulary, which are left out."""
        width = min(student.shape[1], teacher.shape[1])
        student, teacher = ((side[:, :width].float() / self.temperature).log_softmax(1) for side in (student, teacher))
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)

    def read_keywords(self, keywords: Mapping[str, Any], layouts: Sequence[Layout]) -> Mapping[str, Any]:
        by_label = {name: vectors_by_label(name, values, layouts) for name, values in self._given(keywords).items()}
        if _TOP_INDICES in by_label:
            for logprobs, indices, layout in zip(by_label[_TOP_LOGPROBS], by_label[_TOP_INDICES], layouts, strict=True):
                _check_top_tokens(logprobs, indices, layout.vocab_size or math.inf)
        typed = {
            name: [array.astype(np.int64 if name == _TOP_INDICES else np.float32, copy=False) for array in arrays]
            for name, arrays in by_label.items()
        }
        return {**keywords, **{name: PerSample.end_to_end(arrays) for name, arrays in typed.items()}}

    def _given(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        names = [name for name in (*_TEACHER_KEYWORDS, "topk") if keywords.get(name) is not None]
        if self.teacher is not None and names:
            raise ValueError(f"This GKDLoss has a `teacher`, so it takes no `{names[0]}`.")
        if self.teacher is None and names not in ([_LOGITS], [_LOGITS, "topk"], [_TOP_LOGPROBS, _TOP_INDICES]):
            raise ValueError(
                f"GKDLoss needs `teacher=` in its constructor, or `{_LOGITS}` (and optionally `topk`), "
                f"or `{_TOP_LOGPROBS}` with `{_TOP_INDICES}`. It got {' and '.join(names) or 'none of them'}."
            )
        if "topk" in names:
            positive_int("topk", keywords["topk"])
        return {name: keywords[name] for name in names if name != "topk"}

    def __call__(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        *,
        teacher_logits: Any = None,
        topk: int | None = None,
        teacher_topk_logprobs: Any = None,
        teacher_topk_indices: Any = None,
    ) -> LossOutput:
        values = (teacher_logits, teacher_topk_logprobs, teacher_topk_indices)
        given = self._given(dict(zip(_TEACHER_KEYWORDS, values, strict=True), topk=topk))
        labelled = self.labelled(inputs)
        if "divergences" in outputs:  # the model's head has compared itself with the teacher's
            return {"loss": outputs["divergences"].sum(), "num_tokens": labelled.sum()}
        logits = outputs["logits"]
        if (slots := getattr(inputs, "label_slots", None)) is None:  # called alone, so no model has read the keywords
            slots = labelled.flatten().nonzero()[:, 0]
            given = self._read_alone(inputs, given, logits)
        student = logits.flatten(0, 1).index_select(0, slots)
        if _TOP_INDICES in given:
            total = self.divergence(student.gather(1, given[_TOP_INDICES]), given[_TOP_LOGPROBS]).sum()
        else:
            total = self._against_logits(student, given[_LOGITS], topk)
        return {"loss": total, "num_tokens": len(slots)}

    def _read_alone(self, inputs: Mapping[str, Any], given: Mapping[str, Any], logits: Tensor) -> dict[str, Tensor]:
        layouts = [layout._replace(vocab_size=logits.shape[-1]) for layout in layouts_of(inputs, self.ignore_index)]
        if self.teacher is None:
            return {name: values.whole(logits.device) for name, values in self.read_keywords(given, layouts).items()}
        rows = {name: values for name, values in inputs.items() if name != "labels"}
        scored = self.teacher.forward_only(inputs=rows, return_logits=True)["logits"]
        return {_LOGITS: PerSample.end_to_end(vectors_by_label(_LOGITS, scored, layouts)).whole(logits.device)}

    def _against_logits(self, student: Tensor, teacher: Tensor, topk: int | None) -> Tensor:
        if topk is not None:
            teacher = teacher[:, : student.shape[1]]
            best, indices = teacher.topk(min(topk, teacher.shape[1]))
            return self.divergence(student.gather(1, indices), best).sum()
        chunks = zip(student.split(self.chunk_size), teacher.split(self.chunk_size), strict=True)
        parts = [checkpoint(self.divergence, *pair, use_reentrant=False, preserve_rng_state=False) for pair in chunks]
        return torch.cat(parts).sum()


def _check_top_tokens(logprobs: np.ndarray, indices: np.ndarray, vocab_size: float) -> None:
    if logprobs.shape != indices.shape:
        raise ValueError(f"`{_TOP_LOGPROBS}` and `{_TOP_INDICES}` must have the same shape.")
    if indices.size and (indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= vocab_size):
        raise ValueError(f"`{_TOP_INDICES}` must hold token ids of the student's vocabulary of {vocab_size}.")
