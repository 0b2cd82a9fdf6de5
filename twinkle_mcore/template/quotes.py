"""Find where a rendered chat holds what the system, the user and the tools said, whatever that text contains.

Most chats come out as their contents with fixed text between them, which a comparison confirms. Any other chat is
rendered a second time, with anchors around those contents.
"""

import re
import secrets
from typing import Any, NamedTuple

from twinkle_mcore.template.chat import Chat
from twinkle_mcore.template.renderer import Renderer, say

_NONCE = f"Qz{secrets.token_hex(6)}"  # Plain ASCII survives a template's `tojson`.
_ANCHOR = re.compile(rf"{_NONCE}([BE])(\d+)Z")
# Templates trim contents and test them for enclosing tags, so the anchors go inside both.
_TAGGED = re.compile(r"(<\w+>).*(</\w+>)", re.DOTALL)
_MOST_OUTLINES = 256
NOT_FOUND = "The assistant's turns cannot be told apart in what the chat template makes of this chat."


class Quote(NamedTuple):
    """Where the content of another speaker's message lies. `padding` is its trailing space, which may be trimmed."""

    start: int
    end: int
    role: str
    padding: str


class _Outline(NamedTuple):
    """A chat's text around its contents: `fixed[i]` comes before the content of message `order[i]`."""

    fixed: list[str]
    order: list[int]


class QuoteFinder:
    """Renders chats and locates the contents of all speakers but the assistant."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._outlines: dict[tuple[str, ...], _Outline] = {}

    def render(self, chat: Chat) -> tuple[str, dict[int, Quote]]:
        """The template's text for the whole chat, and the quotes by the index of their message."""
        text = self._renderer.render(chat)
        if (quotes := self._by_outline(chat, text)) is not None:
            return text, quotes
        # The two renderings differ if an anchor makes an empty system prompt look filled, or if the template prints
        # the date and midnight falls between them. The second attempt covers both.
        for skip_if_empty in ((), ("system", "developer")):
            messages = [_anchored(message, index, skip_if_empty) for index, message in enumerate(chat.messages)]
            pieces = _ANCHOR.split(self._renderer.render(chat._replace(messages=messages)))
            if "".join(pieces[::3]) == text:
                return text, _read_anchors(pieces, chat.messages)
            text = self._renderer.render(chat)
        raise ValueError(NOT_FOUND)

    def _by_outline(self, chat: Chat, text: str) -> dict[int, Quote] | None:
        if chat.tools or any(len(message) > 2 for message in chat.messages):
            return None
        roles = tuple(message["role"] for message in chat.messages)
        if roles not in self._outlines:
            if len(self._outlines) >= _MOST_OUTLINES:
                return None
            pieces = _ANCHOR.split(self._renderer.probe(*(say(r, f"{_NONCE}B{i}Z") for i, r in enumerate(roles))))
            self._outlines[roles] = _Outline(pieces[::3], [int(number) for number in pieces[2::3]])
        fixed, order = self._outlines[roles]
        for trim in (str, str.strip):
            quotes, pieces, position = {}, [], 0
            for before, index in zip(fixed, order, strict=False):
                content = trim(chat.messages[index]["content"])
                start = position + len(before)
                position = start + len(content)
                pieces += (before, content)
                if roles[index] != "assistant":
                    quotes[index] = Quote(start, position, roles[index], "")
            if order and "".join(pieces) + fixed[-1] == text:
                return quotes
        return None


def _inner_bounds(content: str) -> tuple[int, int]:
    """Where the anchors go: inside the surrounding space and inside a pair of enclosing tags."""
    end = len(content.rstrip())
    start = min(len(content) - len(content.lstrip()), end)
    tagged = _TAGGED.fullmatch(content, start, end)
    return (tagged.end(1), tagged.start(2)) if tagged else (start, end)


def _anchored(message: dict[str, Any], index: int, skip_if_empty: tuple[str, ...]) -> dict[str, Any]:
    content = message["content"]
    if message["role"] == "assistant" or (message["role"] in skip_if_empty and not content.strip()):
        return message
    start, end = _inner_bounds(content)
    marked = f"{content[:start]}{_NONCE}B{index}Z{content[start:end]}{_NONCE}E{index}Z{content[end:]}"
    return {**message, "content": marked}


def _read_anchors(pieces: list[str], messages: list[dict[str, Any]]) -> dict[int, Quote]:
    """`pieces` is text, then each anchor's side and message index, then text, and so on."""
    quotes, starts, position = {}, {}, 0
    for before, side, number in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        position += len(before)
        index = int(number)
        if side == "B":
            starts[index] = position
        else:
            content = messages[index]["content"]
            padding = content[_inner_bounds(content)[1] :]
            quotes[index] = Quote(starts.get(index, position), position, messages[index]["role"], padding)
    return quotes
