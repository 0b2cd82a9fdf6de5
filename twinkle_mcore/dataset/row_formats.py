"""Recognise a chat in a row by the row's columns."""

from typing import Any

from twinkle_mcore.preprocessor import AlpacaProcessor, Row, make_messages
from twinkle_mcore.template.chat import as_dicts, as_text, read_content

_PAIRS = (("question", "answer"), ("query", "response"), ("prompt", "completion"))


def to_trajectory(row: Row, withhold_answer: bool) -> Row:
    """Return the row with `messages`. A withheld last answer becomes the `ground_truth` of its `user_data`."""
    filled = {name: value for name, value in row.items() if value is not None}
    # Columns are recognised in any case; where two differ only in that, the lower-case one counts.
    messages = _messages(
        {str(name).lower(): filled.get(str(name).lower(), filled[name]) for name in filled},
        needs_answer=not withhold_answer,
    )
    if not (withhold_answer and messages and _role(messages[-1]) == "assistant"):
        return {**row, "messages": messages}
    *messages, answer = messages
    user_data = list(row.get("user_data") or [])
    if all(pair[0] != "ground_truth" for pair in user_data):
        user_data.append(
            ("ground_truth", read_content("" if answer.get("content") is None else answer["content"], "assistant"))
        )
    return {**row, "messages": messages, "user_data": user_data}


def _messages(row: Row, needs_answer: bool) -> list[Any]:
    if row.get("messages") is not None:
        messages = as_dicts(row["messages"], "'messages'")
    elif row.get("history"):
        raise ValueError("The column 'history' is not supported: write the earlier turns as 'messages'.")
    else:
        messages = _from_columns(row, needs_answer)
    if row.get("system") and messages and _role(messages[0]) != "system":
        return make_messages(as_text(row["system"], "'system'"), None, None) + messages
    return messages


def _from_columns(row: Row, needs_answer: bool) -> list[Any]:
    asked = [pair for pair in _PAIRS if row.get(pair[0]) is not None]
    answered = [pair for pair in asked if row.get(pair[1]) is not None]
    if not answered and row.get("instruction") is not None:
        return AlpacaProcessor().preprocess(row)["messages"]
    if not asked:
        known = ", ".join(["messages", *("/".join(pair) for pair in _PAIRS), "instruction/output"])
        raise ValueError(f"No chat found in the columns {list(row)}. Expected one of: {known}.")
    question, answer = (answered or asked)[0]
    if not answered and needs_answer:
        raise ValueError(f"The row has {question!r} but no {answer!r}.")
    return _turns(row, question, "user") + (_turns(row, answer, "assistant") if answered else [])


def _turns(row: Row, column: str, role: str) -> list[Any]:
    """A column holds one turn's text or, as in TRL's conversational format, a list of messages."""
    value = row[column]
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        return value
    return [{"role": role, "content": as_text(value, repr(column))}]


def _role(message: Any) -> str:
    return str(message.get("role")).strip().lower()
