"""Learn how a chat template opens and closes an assistant turn, by rendering a few made-up chats."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from twinkle_mcore.template.renderer import (
    ANSWER,
    ARGUMENT,
    CALL_ID,
    CALL_MESSAGE,
    FOLLOW_UP,
    QUESTION,
    RESULT,
    RESULT_MESSAGE,
    TOOL_NAME,
    Renderer,
    say,
)

_ASK, _REPLY, _ASK_AGAIN = say("user", QUESTION), say("assistant", ANSWER), say("user", FOLLOW_UP)


class Opening(NamedTuple):
    """The text between the previous message's content and the first character that the assistant writes."""

    always: str
    prompted: str  # The whole generation prompt, which may go on with, say, a thinking tag that only some turns have.


class Stop(NamedTuple):
    """The token that ends a turn, inside a chat and at its end. None where the template writes none."""

    inner: str | None
    final: str | None


class TurnSyntax:
    """The openings and stop tokens of one template."""

    def __init__(self, renderer: Renderer, tokenizer: Any) -> None:
        self._renderer = renderer
        self._eos: str | None = tokenizer.eos_token
        markers = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        if ANSWER not in renderer.probe(_ASK, _REPLY):
            raise ValueError("The chat template does not write the assistant's message.")
        self._prompts = renderer.probe(_ASK, add_generation_prompt=True) != renderer.probe(_ASK)
        self.after_user = self._opening([_ASK], QUESTION)
        self.after_tool = self._opening([_ASK, CALL_MESSAGE, RESULT_MESSAGE], RESULT)
        user_closing = self._common_start(self.after_user.always, _after(renderer.probe(_ASK), QUESTION))
        self.header = Opening(*(text.removeprefix(user_closing) for text in self.after_user))
        self.before_user = _after(renderer.probe(_ASK, _REPLY, _ASK_AGAIN), ANSWER).partition(FOLLOW_UP)[0]
        self.answer_stop = self._answer_stop()
        self.call_stop = self._call_stop()

    def _opening(self, context: list[dict[str, Any]], last_words: str) -> Opening:
        probe = self._renderer.probe
        turns = [probe(*context, _REPLY), probe(*context, _REPLY, _ASK_AGAIN)]
        leads = [_after(text, last_words).partition(ANSWER)[0] for text in turns if text]
        if self._renderer.writes_tool_calls and (call := probe(*context, CALL_MESSAGE)):
            leads.append(_after(call, last_words))
        prompt = _after(probe(*context, add_generation_prompt=True), last_words)
        always = self._common_start(*leads, prompt) if self._prompts else self._common_start(*leads).rstrip(" ")
        # Some templates repeat the call's id or name after its result; only what follows those is constant.
        constant_from = max(always.rfind(word) + len(word) if word in always else 0 for word in (CALL_ID, TOOL_NAME))
        return Opening(always[constant_from:], (prompt if self._prompts else always)[constant_from:])

    def _answer_stop(self) -> Stop:
        inner = self._markers_between(ANSWER, FOLLOW_UP, _ASK, _REPLY, _ASK_AGAIN)
        final = self._markers_between(ANSWER, FOLLOW_UP, _ASK, _REPLY)
        always_prompts = not self._prompts and final == self._marker.findall(self.after_user.always)
        if (shared := inner[: _shared_length(inner, final)]) and not always_prompts:
            stop = self._eos if self._eos in shared else shared[-1]
            return Stop(stop, stop)
        return Stop(next(iter(inner), None), next(iter(final), None))

    def _call_stop(self) -> Stop:
        inner = self._markers_between(ARGUMENT, RESULT, _ASK, CALL_MESSAGE, RESULT_MESSAGE)
        final = self._markers_between(ARGUMENT, RESULT, _ASK, CALL_MESSAGE)
        if self.answer_stop.final is None:  # The marker of the next role is what ends a turn.
            return Stop(next(iter(inner[len(final) :]), None), None)
        if not final or self.answer_stop.final in final:
            return self.answer_stop
        return Stop(final[-1], final[-1])

    def _markers_between(self, start: str, end: str, *messages: dict[str, Any]) -> list[str]:
        return self._marker.findall(_after(self._renderer.probe(*messages), start).partition(end)[0])

    def _common_start(self, *texts: str) -> str:
        """The longest shared prefix that does not end inside a marker."""
        length = _shared_length(*texts)
        for text in texts:
            for marker in self._marker.finditer(text):
                if marker.start() < length < marker.end():
                    length = marker.start()
        return texts[0][:length] if texts else ""


def _after(text: str, word: str) -> str:
    return text.partition(word)[2]


def _shared_length(*sequences: Sequence[str]) -> int:
    differing = (index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, sequences), default=0))
