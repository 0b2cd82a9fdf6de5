"""Recognise a chat, a preference pair or plain text in a row by the row's columns."""

from collections.abc import Collection, Mapping
from typing import Any

from twinkle_mcore.dataset.dialects import read_history, read_messages
from twinkle_mcore.preprocessor import Row, alpaca_question, make_messages
from twinkle_mcore.template.chat import as_text, read_content, refuse_media

_CHATS = ("messages", "conversations", "conversation")
_EXCHANGES = (
    ("question", "answer"),
    ("query", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
)
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
# A table has no missing cells, only empty ones. An empty answer is still an answer.
_ABSENT_IF_EMPTY = {*_CHATS, *_REJECTED, *(asks for asks, _ in _EXCHANGES), "chosen", "history", "system"}
_ASIDES = ("tools", "text", "chat_template_kwargs")
# In these, a string is always one turn's text.
TURN_COLUMNS = frozenset({*(name for exchange in _EXCHANGES for name in exchange), "chosen", *_REJECTED})
KNOWN_COLUMNS = frozenset({*_ABSENT_IF_EMPTY, *_ASIDES, *(answers for _, answers in _EXCHANGES), "input"})


def to_trajectories(row: Row, withhold_answer: bool, keep_rejected: bool) -> list[Row]:
    """The row with `messages` or `text`; for a preference pair, the chosen and the rejected one.

    A withheld last answer becomes the `ground_truth` of its `user_data`.
    """
    refuse_media(row, "The row")  # Before anything else is said of its columns.
    known = _known_columns(row)
    row = row | {name: known[name] for name in _ASIDES if name in known}
    if is_pair(known):
        chosen, rejected = (_with_system(side, known) for side in _pair(known))
        if keep_rejected and not withhold_answer:
            return [{**row, "messages": side} for side in _without_shared_labels(chosen, rejected)]
        messages = chosen
    elif (found := _chat(known, needs_answer=not withhold_answer)) is not None:
        messages = _with_system(found, known)
    elif "text" in known:
        return [row]
    else:
        forms = ["messages", "conversations", *map("/".join, _EXCHANGES), "chosen/rejected", "text"]
        hint = " In a table the header must come first, before any title." if "" in row else ""
        raise ValueError(
            f"No chat found in the columns {list(row)}. Expected one of: {', '.join(forms)}. "
            f"Give others these names with --columns or rename_columns().{hint}"
        )
    return [_withheld(row, messages) if withhold_answer else {**row, "messages": messages}]


def is_pair(row: Row) -> bool:
    return any(str(name).lower() in _REJECTED and value not in (None, "", []) for name, value in row.items())


def preferring(row: Row, columns: Collection[str]) -> Row:
    """If those columns complete a form, the row's other forms are set aside, as they might be recognised first."""
    forms = [*({name} for name in (*_CHATS, "text")), *map(set, _EXCHANGES)]
    present, wanted = _known_columns(row).keys(), {name.lower() for name in columns}
    completed = [form for form in forms if form <= present and form & wanted]
    if not completed:
        return row
    rivals = set().union(*forms) - set().union(*completed) - wanted
    return {f"unused_{name}" if str(name).lower() in rivals else name: value for name, value in row.items()}


def _known_columns(row: Row) -> Row:
    """Columns are recognised in any case; where two differ only in that, the lower-case one counts."""
    known: Row = {}
    for name, value in row.items():
        key = str(name).lower()
        if key not in KNOWN_COLUMNS or value is None or (key in _ABSENT_IF_EMPTY and value in ("", [])):
            continue
        if key == name or key not in known:
            known[key] = value
    return known


def _chat(row: Row, needs_answer: bool) -> list[Row] | None:
    for column in _CHATS:
        if column in row:
            return read_messages(row[column], repr(column))
    asked = [exchange for exchange in _EXCHANGES if exchange[0] in row]
    answered = [exchange for exchange in asked if exchange[1] in row]
    if not asked:
        filled = [name for name in row if row[name] != "" or not row.get("text")]
        if unasked := next((exchange for exchange in _EXCHANGES if exchange[1] in filled), None):
            raise ValueError(f"The row has {unasked[1]!r} but its {unasked[0]!r} is missing or empty.")
        return None
    question, answer = (answered or asked)[0]
    if not answered and needs_answer:
        raise ValueError(f"The row has {question!r} but no {answer!r}.")
    prompt = _turns(alpaca_question(row) if question == "instruction" else row[question], question, "user")
    if answered:  # The answers inside a prompt are context for the completion.
        prompt = [*map(_untrained, prompt), *_turns(row[answer], answer, "assistant")]
    return (read_history(row["history"]) if "history" in row else []) + prompt


def _turns(value: Any, column: str, role: str) -> list[Row]:
    """A column holds one turn's text or, as in TRL's conversational format, messages."""
    if isinstance(value, Mapping):
        value = value.get("messages", [value])
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        if all("type" in item and "role" not in item for item in value):
            return [{"role": role, "content": read_content(value, role)}]
        return read_messages(value, repr(column))
    return [{"role": role, "content": as_text(value, repr(column))}]


def _pair(row: Row) -> tuple[list[Row], list[Row]]:
    column = next(name for name in _REJECTED if name in row)
    chat = _chat(row, needs_answer=False) or []
    is_answered = bool(chat) and chat[-1].get("role") == "assistant"
    prompt = chat[:-1] if is_answered else chat

    def side(name: str) -> list[Row]:
        turns = _turns(row[name], name, "assistant")
        if turns[-1].get("role") != "assistant":
            raise ValueError(f"{name!r} must end with the assistant's answer.")
        if turns[0].get("role") != "assistant":  # It repeats the prompt.
            has_system = bool(prompt) and prompt[0].get("role") == "system" != turns[0].get("role")
            return prompt[:has_system] + turns
        if not prompt:
            raise ValueError(f"{name!r} has no question: add a 'prompt', or write it as a whole list of messages.")
        return prompt + turns

    if "chosen" not in row and not is_answered:
        raise ValueError(f"The row has {column!r} but no chosen answer.")
    return side("chosen") if "chosen" in row else chat, side(column)


def _without_shared_labels(chosen: list[Row], rejected: list[Row]) -> list[list[Row]]:
    """What both sides have in common is their prompt, and is not scored."""
    most = min(len(chosen), len(rejected)) - 1
    shared = next((index for index in range(most) if chosen[index] != rejected[index]), most)
    return [[*map(_untrained, side[:shared]), *side[shared:]] for side in (chosen, rejected)]


def _untrained(message: Row) -> Row:
    return {"loss": False, **message} if message.get("role") == "assistant" else message


def _with_system(messages: list[Row], row: Row) -> list[Row]:
    if "system" in row and messages and messages[0].get("role") != "system":
        return make_messages(as_text(row["system"], "'system'"), None, None) + messages
    return messages


def _withheld(row: Row, messages: list[Row]) -> Row:
    if not messages or messages[-1].get("role") != "assistant":
        return {**row, "messages": messages}
    *messages, answer = messages
    user_data = list(row.get("user_data") or [])
    if all(pair[0] != "ground_truth" for pair in user_data):
        content = answer.get("content")
        user_data.append(("ground_truth", read_content("" if content is None else content, "assistant")))
    return {**row, "messages": messages, "user_data": user_data}
