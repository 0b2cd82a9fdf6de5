"""GSM8K's problems and example solutions, as chats and as samples that every contender gets alike."""

import json
from collections.abc import Iterator
from itertools import batched, islice
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.workload import Sample
from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.template import Template

type Chat = list[dict[str, Any]]

TRAIN, GROUPS = "gsm8k_train.jsonl", "gsm8k_groups.jsonl"


def read_rows(file: Path, count: int) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8-sig") as lines:
        rows = [json.loads(line) for line in islice(filter(str.strip, lines), count)]
    if len(rows) < count:
        raise ValueError(f"{file} has {len(rows)} rows, but {count} are needed.")
    return rows


def exchange(question: str, answer: str, **options: Any) -> Chat:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **options}]


class Gsm8k:
    def __init__(self, data: Path, model: Path) -> None:
        self._data, self._template = data, Template(model)

    def chats(self, count: int) -> list[Chat]:
        return [exchange(row["question"], row["answer"]) for row in read_rows(self._data / TRAIN, count)]

    def encode(self, chats: list[Chat]) -> list[Sample]:
        rows = self._template.batch_encode([{"messages": chat} for chat in chats])
        return [{name: row[name] for name in ("input_ids", "labels")} for row in rows]

    def _solved(self, count: int, shots: int) -> Iterator[tuple[list[Chat], list[bool]]]:
        """Problem i has the training rows from `shots` x i on as its earlier turns."""
        examples = read_rows(self._data / TRAIN, count * shots)
        for index, problem in enumerate(read_rows(self._data / GROUPS, count)):
            own = examples[index * shots : (index + 1) * shots]
            turns = [turn for row in own for turn in exchange(row["question"], row["answer"], loss=False)]
            solutions = [entry for entry in problem.values() if isinstance(entry, dict)]
            chats = [turns + exchange(problem["question"], entry["solution"]) for entry in solutions]
            yield chats, [entry["is_correct"] for entry in solutions]

    def groups(self, count: int, shots: int) -> list[Sample]:
        """Each problem's 4 solutions. An advantage is whether one is right, less the mean of its group."""
        return [
            sample | {"advantage": right - mean(rewards)}
            for chats, rewards in self._solved(count, shots)
            for sample, right in zip(self.encode(chats), rewards, strict=True)
        ]

    def pairs(self, count: int, shots: int) -> tuple[list[Sample], list[dict[str, Chat]]]:
        """Each problem's last solution over its first, encoded and as rows of a file."""
        chats = [chat for own, _ in self._solved(count, shots) for chat in (own[-1], own[0])]
        rows = [{"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in batched(chats, 2)]
        return list(map(_up_to_last_label, self.encode(chats))), rows


def _up_to_last_label(sample: Sample) -> Sample:
    """TRL scores every token after the prompt, so what a template writes after the end of a turn is cut."""
    last = max(index for index, label in enumerate(sample["labels"]) if label != IGNORE_INDEX)
    return {name: values[: last + 2] for name, values in sample.items()}
