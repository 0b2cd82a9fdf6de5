"""Find the characters of a rendered chat that the assistant wrote.

They are looked for only in the gaps between what the others said, so no text of theirs can pass for an answer. No
prefix of the chat is rendered, so the cost does not grow with the turns, and templates may rewrite earlier ones.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from twinkle_mcore.template.chat import Chat
from twinkle_mcore.template.quotes import NOT_FOUND, Quote, QuoteFinder
from twinkle_mcore.template.renderer import Renderer
from twinkle_mcore.template.turn_syntax import Opening, TurnSyntax


class Span(NamedTuple):
    """Characters `start` to `end` are the assistant's. `missing_stop` should follow them but is not in the text."""

    start: int
    end: int
    turns: list[int]  # the indices of its messages; several if the template joins them
    missing_stop: str | None = None


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    omits_system: bool = False


class SpanFinder:
    """Renders chats and locates their assistant turns."""

    def __init__(self, renderer: Renderer, tokenizer: Any) -> None:
        self._quote_finder = QuoteFinder(renderer)
        self._syntax = TurnSyntax(renderer, tokenizer)
        self._eos: str | None = tokenizer.eos_token

    def stop_tokens(self) -> list[str]:
        """Those with which a trained turn can end."""
        stops = (self._syntax.answer_stop, self._syntax.call_stop)
        return [token for inner, final in stops for token in (final or inner or self._eos, inner) if token]

    def render(self, chat: Chat) -> Rendered:
        """The template's text for the whole chat, and the assistant's spans in it."""
        text, quotes = self._quote_finder.render(chat)
        starts = sorted(quote.start for quote in quotes.values())
        spans: list[Span] = []
        for previous, turns in _assistant_runs(chat.messages, quotes):
            following = bisect_left(starts, previous.end + 1 if previous else 0)
            is_final = following == len(starts)
            limit = len(text) if is_final else starts[following]
            start = self._run_start(text, previous, limit)
            spans.extend(self._split_run(text, start, limit, chat, turns, is_final))
        omits_system = any(
            index not in quotes and message["role"] != "assistant" and message["content"].strip()
            for index, message in enumerate(chat.messages)
        )
        return Rendered(text, spans, omits_system)

    def _run_start(self, text: str, previous: Quote | None, limit: int) -> int:
        openings = [self._syntax.header] if self._syntax.header.always else []
        position = previous.end if previous else 0
        if previous and (previous.role in ("user", "tool") or not openings):
            openings.insert(0, self._syntax.after_tool if previous.role == "tool" else self._syntax.after_user)
            if text.startswith(previous.padding + openings[0].always, position):
                position += len(previous.padding)
        for opening in openings:
            if (found := text.find(opening.always, position, limit)) >= 0:
                return _skip(opening, text, found)
        raise ValueError(NOT_FOUND)

    def _split_run(
        self, text: str, start: int, limit: int, chat: Chat, turns: list[int], is_final: bool
    ) -> Iterator[Span]:
        """Consecutive assistant messages share a gap; the headers between them are not the assistant's."""
        header = self._syntax.header
        joined = []
        for turn in turns[:-1]:
            joined.append(turn)
            if header.always and (found := text.find(header.always, start, limit)) >= 0:
                yield self._close(text, start, found, chat, joined, is_final=False)
                start, joined = _skip(header, text, found), []
        yield self._close(text, start, limit, chat, [*joined, turns[-1]], is_final)

    def _close(self, text: str, start: int, limit: int, chat: Chat, turns: list[int], is_final: bool) -> Span:
        inner, final = self._stops(chat.messages[turns[-1]])
        stop = final if is_final else inner
        # The last occurrence, because the answer itself may quote the stop token.
        if stop and (found := text.rfind(stop, start, limit)) >= 0:
            return Span(start, found + len(stop), turns)
        body = text[start:limit].rstrip()
        if not is_final:
            body = body.removesuffix(self._syntax.before_user.rstrip()).rstrip()
        return Span(start, start + len(body), turns, stop or inner or self._eos)

    def _stops(self, turn: dict[str, Any]) -> tuple[str | None, str | None]:
        return self._syntax.call_stop if "tool_calls" in turn else self._syntax.answer_stop


def _skip(opening: Opening, text: str, position: int) -> int:
    is_prompted = len(opening.prompted) > len(opening.always) and text.startswith(opening.prompted, position)
    return position + len(opening.prompted if is_prompted else opening.always)


def _assistant_runs(
    messages: list[dict[str, Any]], quotes: dict[int, Quote]
) -> Iterator[tuple[Quote | None, list[int]]]:
    """Yield each run of assistant messages with the quote that is rendered last before it."""
    before: list[Quote] = []
    turns: list[int] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            turns.append(index)
        elif index in quotes:
            if turns:
                yield _last_rendered(before), turns
                before, turns = [], []
            before.append(quotes[index])
        elif message["role"] in ("user", "tool"):
            raise ValueError(f"The chat template leaves out message {index + 1}, from the {message['role']}.")
    if turns:
        yield _last_rendered(before), turns


def _last_rendered(quotes: list[Quote]) -> Quote | None:
    # Templates may move the system prompt to a later turn, and sort tool results.
    spoken = [quote for quote in quotes if quote.role in ("user", "tool")]
    return max(spoken or quotes, key=lambda quote: quote.end, default=None)
