"""Turn the rows of common datasets into chats, for `Dataset.map`, and the base class for `Dataset.filter`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from twinkle_mcore.template.chat import as_text

Row = dict[str, Any]
Columns = dict[str, list[Any]]


class RowError(ValueError):
    """A fault in row `index` of a batch. The dataset adds the row's file and line."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def to_columns(rows: Sequence[Mapping[str, Any]]) -> Columns:
    """Rows as a dict of columns, with None where a row lacks a key."""
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def to_rows(columns: Mapping[str, Sequence[Any]]) -> list[Row]:
    """A dict of equally long columns as rows."""
    for name, values in columns.items():
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise TypeError(f"The column {name!r} must be a list with one value per row, not {type(values).__name__}.")
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class Preprocessor:
    """Override `preprocess` to work on one row, or `__call__` to work on a dict of columns."""

    def __call__(self, columns: Columns) -> Columns:
        results = []
        for index, row in enumerate(to_rows(columns)):
            try:
                results.append(self.preprocess(row))
            except ValueError as error:
                raise RowError(index, str(error)) from error
        return to_columns(results)

    def preprocess(self, row: Row) -> Row:
        """Return the fields to add to the row or to replace in it."""
        raise NotImplementedError(f"{type(self).__name__} must define preprocess or __call__.")


class DataFilter(ABC):
    """Decides for each row whether it stays."""

    @abstractmethod
    def __call__(self, row: Row) -> bool: ...


class SelfCognitionProcessor(Preprocessor):
    """Fills `{{NAME}}` and `{{AUTHOR}}` in the `query` and `response` columns."""

    def __init__(self, model_name: str = "twinkle robot", model_author: str = "twinkle lab") -> None:
        self.model_name = model_name
        self.model_author = model_author

    def preprocess(self, row: Row) -> Row:
        query, response = (
            _text(row, column).replace("{{NAME}}", self.model_name).replace("{{AUTHOR}}", self.model_author)
            for column in ("query", "response")
        )
        return {"messages": make_messages("You are a helpful assistant.", query, response)}


class GSM8KProcessor(Preprocessor):
    """Asks `question` and keeps the number after `####` in `answer` as the ground truth."""

    def __init__(self, system: str | None = None, add_assistant: bool = False) -> None:
        default = "Work through the problem step by step, then put the final number in \\boxed{}."
        self.system = default if system is None else system
        self.add_assistant = add_assistant

    def preprocess(self, row: Row) -> Row:
        question, answer = _text(row, "question"), _text(row, "answer")
        _, marker, number = answer.rpartition("####")
        if not marker or not number.strip():
            raise ValueError("'answer' does not end in '#### <number>'.")
        return {
            "messages": make_messages(self.system, question, answer if self.add_assistant else None),
            "user_data": [*(row.get("user_data") or []), ("ground_truth", number.split()[0].replace(",", ""))],
        }


class AlpacaProcessor(Preprocessor):
    """Asks `instruction`, followed by `input` on a new line if there is one, and answers with `output`."""

    def preprocess(self, row: Row) -> Row:
        return {"messages": make_messages(row.get("system"), alpaca_question(row), _text(row, "output"))}


PREPROCESSORS: dict[str, type[Preprocessor]] = {
    processor.__name__: processor for processor in (SelfCognitionProcessor, GSM8KProcessor, AlpacaProcessor)
}


def make_messages(system: str | None, question: str | None, answer: str | None) -> list[Row]:
    """A chat of the turns that are given."""
    turns = {"system": system or None, "user": question, "assistant": answer}
    return [{"role": role, "content": content} for role, content in turns.items() if content is not None]


def alpaca_question(row: Row) -> str:
    return _text(row, "instruction") + ("" if row.get("input") in (None, "") else "\n" + _text(row, "input"))


def _text(row: Row, column: str) -> str:
    return as_text(row.get(column), repr(column))
