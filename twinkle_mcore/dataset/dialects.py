"""Read the lists of turns that ShareGPT, LLaMA-Factory and ms-swift write as OpenAI's messages."""

from collections.abc import Mapping
from typing import Any

from twinkle_mcore.preprocessor import Row, make_messages
from twinkle_mcore.template.chat import as_dicts, as_text, parse_if_string, refuse_media

_OPENAI_ROLES = ("system", "user", "assistant")
_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "function_call": "tool_call",
}


def read_messages(value: Any, what: str) -> list[Row]:
    """A new list. Whatever is still wrong with a message is left for the template to report."""
    messages: list[Row] = []
    for written in as_dicts(value, what):
        if len(written) == 2 and written.get("role") in _OPENAI_ROLES and "content" in written:
            messages.append(dict(written))
            continue
        message = {_KEYS.get(key := str(name).lower(), key): item for name, item in written.items() if item is not None}
        if "role" not in message and "assistant" in message:
            refuse_media(message, "A turn")
            question = as_text(message.get("human", message.get("user")), "'human'")
            messages += make_messages(message.get("system"), question, as_text(message["assistant"], "'assistant'"))
            continue
        if isinstance(role := message.get("role"), str):
            message["role"] = _ROLES.get(role.strip().lower(), role.strip().lower())
        if message.get("role") == "tool_call":
            _add_calls(messages, message)
        else:
            messages.append(message)
    return messages


def read_history(value: Any) -> list[Row]:
    """Earlier turns as [question, answer] pairs, or as messages."""
    turns = parse_if_string(value, "'history'")
    if isinstance(turns, list | tuple) and all(isinstance(turn, Mapping) for turn in turns):
        return read_messages(turns, "'history'")
    if not isinstance(turns, list | tuple) or not all(isinstance(t, list | tuple) and len(t) == 2 for t in turns):
        raise ValueError("'history' must be a list of [question, answer] pairs.")
    return [said for turn in turns for said in make_messages(None, *(as_text(text, "'history'") for text in turn))]


def _add_calls(messages: list[Row], message: Row) -> None:
    """A call that is a message of its own belongs to the assistant's turn before it, if there is one."""
    calls = parse_if_string(message.pop("content", None), "A tool call")
    calls = as_dicts(calls if isinstance(calls, list) else [calls], "A tool call")
    if not messages or messages[-1].get("role") != "assistant":
        messages.append({**message, "role": "assistant", "content": ""})
    messages[-1]["tool_calls"] = [*as_dicts(messages[-1].get("tool_calls"), "'tool_calls'"), *calls]
