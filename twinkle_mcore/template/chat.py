"""Check a trajectory and bring it to one form, so that different spellings of a chat give the same tokens."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA_FIELDS = frozenset(
    f"{medium}{suffix}{plural}"
    for medium in ("image", "video", "audio")
    for suffix in ("", "_url", "_path")
    for plural in ("", "s")
)
_PART_TYPES = {"text", "input_image", "input_audio", *_MEDIA_FIELDS}
_LOSS_FIELDS = ("loss", "weight", "loss_scale")  # ms-swift's and OpenAI's names for "train on this message".
_REASONING_ALIASES = ("thinking", "reasoning")
_SWITCH = {True: True, False: False, "true": True, "false": False, "1": True, "0": False}


class Chat(NamedTuple):
    """Roles are lower case, contents are strings, and tool arguments and parameters are dicts."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    variables: Mapping[str, Any] | None = None  # for the chat template
    untrained: frozenset[int] = frozenset()  # indices of the assistant messages that get no labels


def read_chat(trajectory: Mapping[str, Any], default_system: str | None = None) -> Chat:
    """Return the trajectory's chat without changing the trajectory, or raise a ValueError that says what is wrong."""
    if not isinstance(trajectory, Mapping):
        raise TypeError(f"A trajectory is a dict with 'messages', not {type(trajectory).__name__}.")
    refuse_media(trajectory, "The row")
    written = trajectory.get("messages")
    if written is None and trajectory.get("prompt") is not None:
        written = [{"role": "user", "content": trajectory["prompt"]}]
    messages = []
    for number, message in enumerate(as_dicts(written, "'messages'"), 1):
        try:
            messages.append(_read_message(message))
        except ValueError as error:
            raise ValueError(f"Message {number}: {error}") from None
    if not messages:
        raise ValueError("The chat has no 'messages'.")
    if default_system is not None and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": default_system})
    untrained = frozenset(index for index, message in enumerate(messages) if not message.pop("loss", True))
    tools = [_read_function(tool, "parameters") for tool in as_dicts(trajectory.get("tools"), "'tools'")]
    variables = parse_if_string(trajectory.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise ValueError("'chat_template_kwargs' must be an object.")
    return Chat(messages, tools, {name: value for name, value in variables.items() if value is not None}, untrained)


def refuse_media(fields: Mapping[str, Any], what: str) -> None:
    """Without its picture or sound, a chat would teach the model to make the answer up."""
    for name, value in fields.items():
        if str(name).lower() not in _MEDIA_FIELDS or value is None:
            continue
        if not isinstance(value, str | list | tuple) or value not in ("", "[]", [], ()):
            raise ValueError(f"{what} has {name!r}, but only text is supported. Remove it to train on the text alone.")


def reasoning_of(message: Mapping[str, Any]) -> str:
    """What the assistant thought, whether it has a field of its own or opens the content."""
    inline, closed, _ = message["content"].partition("</think>")
    return (message.get("reasoning_content") or (inline.rpartition("<think>")[2] if closed else "")).strip()


def as_text(value: Any, what: str) -> str:
    """A string as it is, and a number or a boolean as JSON writes it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    found = "missing" if value is None else repr(value) if isinstance(value, float) else f"a {type(value).__name__}"
    raise ValueError(f"{what} must be text, but is {found}.")


def as_dicts(value: Any, what: str) -> list[Mapping[str, Any]]:
    """A list of dicts, which tabular files often store as a JSON string."""
    if value is None or value == "":
        return []
    value = parse_if_string(value, what)
    if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) for item in value):
        raise ValueError(f"{what} must be a list of objects.")
    return list(value)


def parse_if_string(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is a string that is not valid JSON ({error}).") from None


def _read_message(written: Mapping[str, Any]) -> dict[str, Any]:
    # Arrow gives every message the keys of all the others, and templates test whether a key is present.
    message = {key: value for key, value in written.items() if value is not None}
    role = as_text(message.get("role"), "'role'").strip().lower()
    if role not in _ROLES:
        raise ValueError(f"the role {message['role']!r} is not one of {', '.join(_ROLES)}.")
    message["role"] = role
    if len(message) == 2 and type(message.get("content")) is str:
        return message
    refuse_media(message, "it")
    switches = [_read_switch(field, message.pop(field)) for field in _LOSS_FIELDS if field in message]
    if role == "assistant" and not all(switches):
        message["loss"] = False
    for field in _REASONING_ALIASES:
        if field in message:
            message.setdefault("reasoning_content", message.pop(field))
    if "function_call" in message:  # OpenAI's older form of one tool call.
        message.setdefault("tool_calls", [parse_if_string(message.pop("function_call"), "'function_call'")])
    if calls := as_dicts(message.pop("tool_calls", None), "'tool_calls'"):
        if role != "assistant":
            raise ValueError(f"only the assistant can have 'tool_calls', not the {role}.")
        message["tool_calls"] = [_read_function(call, "arguments") for call in calls]
    if "reasoning_content" in message:
        message["reasoning_content"] = as_text(message["reasoning_content"], "'reasoning_content'")
    may_be_silent = bool(calls) or "reasoning_content" in message
    message["content"] = read_content(message.get("content", "" if may_be_silent else None), role)
    return message


def _read_switch(field: str, value: Any) -> bool:
    key = value.strip().lower() if isinstance(value, str) else value
    if not isinstance(key, str | int | float) or key not in _SWITCH:
        raise ValueError(f"{field!r} must be true, false, 1 or 0, not {value!r}.")
    return _SWITCH[key]


def read_content(content: Any, role: str) -> str:
    """A message's content as one string. A tool may return any JSON value."""
    is_parts = isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content)
    if role == "tool" and isinstance(content, dict | list):
        is_parts = is_parts and any(str(part.get("type")) in _PART_TYPES for part in content)
        if not is_parts:
            return json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        return as_text(content, "'content'")
    for part in content:
        if part.get("type") not in ("text", None):
            raise ValueError(f"'content' has a part of type {part['type']!r}, but only text is supported.")
        refuse_media(part, "'content'")
    return "".join(as_text(part.get("text"), "a part's 'text'") for part in content)


def _read_function(written: Mapping[str, Any], payload: str) -> dict[str, Any]:
    """Read a tool (whose payload is `parameters`) or a call (`arguments`), with or without its `function` wrapper."""
    if written.get("function") is None:
        function = {key: value for key, value in written.items() if key not in ("id", "type", "function")}
        written = {"id": written.get("id"), "type": "function", "function": function}
    function = written["function"]
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a tool or tool call has no function 'name'.")
    function = {key: value for key, value in function.items() if value is not None}
    if payload == "arguments" or payload in function:
        what = f"{payload!r} of {function['name']!r}"
        function[payload] = parse_if_string(function.get(payload) or {}, what)
        if not isinstance(function[payload], dict):
            raise ValueError(f"{what} must be a JSON object.")
    wrapper = {key: value for key, value in written.items() if value is not None}
    return {"type": "function", **wrapper, "function": function}
