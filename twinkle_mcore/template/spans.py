"""Find the characters of a rendered chat that the assistant wrote.

The chat is rendered a second time with anchors around what the system, the user and the tools said. That shows where
their text lies whatever it contains, and the assistant's turns are then looked for only in the gaps. Two renderings
serve any number of turns, and no prefix of the chat is rendered, so templates that rewrite earlier turns work too.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from twinkle_mcore.template.chat import Chat
from twinkle_mcore.template.renderer import Renderer
from twinkle_mcore.template.turn_syntax import Opening, TurnSyntax

_NONCE = f"Qz{secrets.token_hex(6)}"  # Plain ASCII survives a template's `tojson`.
_ANCHOR = re.compile(rf"{_NONCE}([BE])(\d+)Z")
# Templates trim contents and test them for enclosing tags, so the anchors go inside both.
_TAGGED = re.compile(r"(<\w+>).*(</\w+>)", re.DOTALL)
_NOT_FOUND = "The assistant's turns cannot be told apart in what the chat template makes of this chat."


class Span(NamedTuple):
    """Characters `start` to `end` are the assistant's. `missing_stop` should follow them but is not in the text."""

    start: int
    end: int
    missing_stop: str | None = None


class _Quote(NamedTuple):
    """Where the content of another speaker's message lies. `padding` is its trailing space, which may be trimmed."""

    start: int
    end: int
    role: str
    padding: str


class SpanFinder:
    """Renders chats and locates their assistant turns."""

    def __init__(self, renderer: Renderer, tokenizer: Any) -> None:
        self._renderer = renderer
        self._syntax = TurnSyntax(renderer, tokenizer)
        self._eos: str | None = tokenizer.eos_token

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The template's text for the whole chat, and the assistant's spans in it."""
        text, quotes = self._render_with_quotes(chat)
        starts = sorted(quote.start for quote in quotes.values())
        spans: list[Span] = []
        for previous, turns in _assistant_runs(chat.messages, quotes):
            following = bisect_left(starts, previous.end + 1 if previous else 0)
            is_final = following == len(starts)
            limit = len(text) if is_final else starts[following]
            start = self._run_start(text, previous, limit)
            spans.extend(self._split_run(text, start, limit, turns, is_final))
        return text, spans

    def _render_with_quotes(self, chat: Chat) -> tuple[str, dict[int, _Quote]]:
        # The two renderings differ if an anchor makes an empty system prompt look filled, or if the template prints
        # the date and midnight falls between them. The second attempt covers both.
        for skip_if_empty in ((), ("system", "developer")):
            text = self._renderer.render(chat)
            messages = [_anchored(message, index, skip_if_empty) for index, message in enumerate(chat.messages)]
            pieces = _ANCHOR.split(self._renderer.render(Chat(messages, chat.tools)))
            if "".join(pieces[::3]) == text:
                return text, _read_anchors(pieces, chat.messages)
        raise ValueError(_NOT_FOUND)

    def _run_start(self, text: str, previous: _Quote | None, limit: int) -> int:
        openings = [self._syntax.header] if self._syntax.header.always else []
        position = previous.end if previous else 0
        if previous and (previous.role in ("user", "tool") or not openings):
            openings.insert(0, self._syntax.after_tool if previous.role == "tool" else self._syntax.after_user)
            if text.startswith(previous.padding + openings[0].always, position):
                position += len(previous.padding)
        for opening in openings:
            if (found := text.find(opening.always, position, limit)) >= 0:
                return _skip(opening, text, found)
        raise ValueError(_NOT_FOUND)

    def _split_run(
        self, text: str, start: int, limit: int, turns: list[dict[str, Any]], is_final: bool
    ) -> Iterator[Span]:
        """Consecutive assistant messages share a gap; the headers between them are not the assistant's."""
        header = self._syntax.header
        for turn in turns[:-1]:
            if header.always and (found := text.find(header.always, start, limit)) >= 0:
                yield self._close(text, start, found, turn, is_final=False)
                start = _skip(header, text, found)
        yield self._close(text, start, limit, turns[-1], is_final)

    def _close(self, text: str, start: int, limit: int, turn: dict[str, Any], is_final: bool) -> Span:
        inner, final = self._stops(turn)
        stop = final if is_final else inner
        # The last occurrence, because the answer itself may quote the stop token.
        if stop and (found := text.rfind(stop, start, limit)) >= 0:
            return Span(start, found + len(stop))
        body = text[start:limit].rstrip()
        if not is_final:
            body = body.removesuffix(self._syntax.before_user.rstrip()).rstrip()
        return Span(start, start + len(body), stop or inner or self._eos)

    def _stops(self, turn: dict[str, Any]) -> tuple[str | None, str | None]:
        return self._syntax.call_stop if "tool_calls" in turn else self._syntax.answer_stop


def _skip(opening: Opening, text: str, position: int) -> int:
    is_prompted = len(opening.prompted) > len(opening.always) and text.startswith(opening.prompted, position)
    return position + len(opening.prompted if is_prompted else opening.always)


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


def _read_anchors(pieces: list[str], messages: list[dict[str, Any]]) -> dict[int, _Quote]:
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
            quotes[index] = _Quote(starts.get(index, position), position, messages[index]["role"], padding)
    return quotes


def _assistant_runs(
    messages: list[dict[str, Any]], quotes: dict[int, _Quote]
) -> Iterator[tuple[_Quote | None, list[dict[str, Any]]]]:
    """Yield each run of assistant messages with the quote that is rendered last before it."""
    before: list[_Quote] = []
    turns: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            turns.append(message)
        elif index in quotes:
            if turns:
                yield _last_rendered(before), turns
                before, turns = [], []
            before.append(quotes[index])
        elif message["role"] in ("user", "tool"):
            raise ValueError(f"The chat template leaves out message {index + 1}, from the {message['role']}.")
    if turns:
        yield _last_rendered(before), turns


def _last_rendered(quotes: list[_Quote]) -> _Quote | None:
    # Templates may move the system prompt to a later turn, and sort tool results.
    spoken = [quote for quote in quotes if quote.role in ("user", "tool")]
    return max(spoken or quotes, key=lambda quote: quote.end, default=None)
