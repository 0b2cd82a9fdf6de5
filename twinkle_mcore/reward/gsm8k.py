"""Rewards for arithmetic answers written as \\boxed{...} or after ####."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from twinkle_mcore.reward.base import Reward, completion_of, ground_truth_of, rows_of

_SEARCHED_CHARACTERS = 500
_TOLERANCE = 1e-5
_BRACE = re.compile(r"\\boxed\{|[{}]")
_MARKED_NUMBER = re.compile(r"####\s*(-?(?:\d[\d,]*(?: \d{3}\b)*(?:\.\d+)?|\.\d+))")


def _last_boxed(text: str) -> str | None:
    """Braces may nest inside. A box that is empty, or is never closed, is no answer."""
    opened: list[re.Match[str]] = []
    last = slice(0, 0)
    for brace in _BRACE.finditer(text):
        if brace[0] != "}":
            opened.append(brace)
        elif opened and (start := opened.pop())[0] != "{" and last.start < start.end() < brace.start():
            last = slice(start.end(), brace.start())
    return text[last] or None


def _last_marked(text: str) -> str | None:
    return next(reversed(_MARKED_NUMBER.findall(text)), None)


def _agree(answer: str, truth: str) -> bool:
    answer, truth = (re.sub(r"[,\s]", "", text) for text in (answer, truth))
    try:
        return answer == truth or abs(float(answer) - float(truth)) <= _TOLERANCE
    except ValueError:
        return False


class GSM8KAccuracyReward(Reward):
    """1.0 if the completion's last answer is the ground truth, which may be a worked solution."""

    def __call__(self, trajectories: Sequence[Any], ground_truths: Sequence[Any] | None = None) -> list[float]:
        if ground_truths is None:
            ground_truths = [None] * len(trajectories)
        if len(ground_truths) != len(trajectories):
            raise ValueError(f"There are {len(ground_truths)} ground_truths for {len(trajectories)} trajectories.")
        pairs = zip(trajectories, ground_truths, strict=True)
        return [self._score(row, row if truth is None else truth) for item, truth in pairs for row in rows_of(item)]

    def _score(self, row: Mapping[str, Any], truth: Any) -> float:
        solution = ground_truth_of(truth) if isinstance(truth, Mapping) else str(truth)
        ending = completion_of(row)[-_SEARCHED_CHARACTERS:]
        answer = _last_boxed(ending) or _last_marked(ending)
        return float(answer is not None and _agree(answer, _last_marked(solution) or _last_boxed(solution) or solution))


class GSM8KFormatReward(Reward):
    """1.0 if the completion has an answer in either form, right or wrong."""

    def __call__(self, trajectories: Sequence[Any], ground_truths: Sequence[Any] | None = None) -> list[float]:
        texts = [completion_of(row) for item in trajectories for row in rows_of(item)]
        return [float(bool(_last_boxed(text) or _last_marked(text))) for text in texts]
