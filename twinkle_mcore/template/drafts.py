"""The text of each sample and the parts of it to label, before tokenizing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from twinkle_mcore.template.chat import Chat, reasoning_of
from twinkle_mcore.template.renderer import Renderer
from twinkle_mcore.template.spans import Span, SpanFinder

_THINK, _END_THINK = "<think>", "</think>"


class Draft(NamedTuple):
    text: str
    spans: list[Span]
    notes: list[str]  # one for each thing that the template left out
    turn: int = 0  # Which of the assistant's messages, from 1, the sample ends with; 0 for a whole chat.
    is_plain: bool = False  # No template wrote it, so it still needs its BOS and EOS.


class Drafter:
    """Writes a chat whole, as a prompt, or turn by turn."""

    def __init__(self, tokenizer: Any, enable_thinking: bool, model_id: str) -> None:
        self._model_id = model_id
        self._renderer = Renderer(tokenizer, enable_thinking)
        self._span_finder = SpanFinder(self._renderer, tokenizer)
        self.stop_tokens = self._span_finder.stop_tokens()
        sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        added = tokenizer.added_tokens_decoder.values() if sanitizes else ()
        self._escaped = [token.content for token in added if token.special]

    def plain(self, text: str, is_prompt: bool) -> Draft:
        if not text.strip():
            raise ValueError("'text' is empty.")
        return Draft(_checked(text), [] if is_prompt else [Span(0, len(text), [])], [], is_plain=True)

    def prompt(self, chat: Chat) -> Draft:
        notes = self._check(chat)
        return Draft(_checked(self._renderer.render(chat, add_generation_prompt=True)), [], notes)

    def whole(self, chat: Chat) -> Draft:
        notes = self._check(chat)
        text, spans, omits_system = self._span_finder.render(chat)
        if chat.untrained:
            spans = [span for span in spans if _is_trained(span, chat)]
        notes += ["system"] * omits_system
        notes += _lost_reasoning(text, spans, chat)
        return Draft(_checked(text), spans, notes)

    def each_turn(self, chat: Chat) -> list[Draft]:
        """A sample for each trained answer: the prompt that inference would give, and the answer as a last turn."""
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        trained = [(turn, index) for turn, index in enumerate(answers, 1) if index not in chat.untrained]
        if not trained:
            return [self.whole(chat)]
        notes, drafts, omits_system = self._check(chat), [], False
        for turn, index in trained:
            so_far = chat._replace(messages=chat.messages[: index + 1])
            text, (*_, span), omits_system = self._span_finder.render(so_far)
            if len(span.turns) > 1:
                raise ValueError("The chat template joins consecutive answers, so they cannot be trained one by one.")
            prompt, answer = text[: span.start], text[span.start : span.end]
            if index:
                asked = self._renderer.render(chat._replace(messages=chat.messages[:index]), add_generation_prompt=True)
                prompt, answer = _as_sampled(asked, prompt, answer, reasoning_of(chat.messages[index]))
            text, span = prompt + answer, span._replace(start=len(prompt), end=len(prompt + answer))
            drafts.append(Draft(_checked(text), [span], list(_lost_reasoning(text, [span], so_far)), turn))
        drafts[-1].notes.extend(notes + ["system"] * omits_system)
        return drafts

    def _check(self, chat: Chat) -> list[str]:
        if not self._renderer.writes_tool_calls and any("tool_calls" in message for message in chat.messages):
            raise ValueError(f"The chat has tool calls, which the chat template of {self._model_id} does not write.")
        for token in self._escaped:
            if any(token in message["content"] for message in chat.messages):
                raise ValueError(f"The chat holds {token}, which {self._model_id} would read as text at inference.")
        notes = ["tools"] if chat.tools and not self._renderer.writes_tools else []
        return notes + ["empty answer"] * any(map(_is_empty_answer, chat.messages))


def _is_empty_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and len(message) == 2 and not message["content"].strip()


def _as_sampled(asked: str, before: str, answer: str, reasoning: str) -> tuple[str, str]:
    """Put an answer after the generation prompt `asked`, where the whole chat has `before` in its place."""
    if (before + answer).startswith(asked):
        return asked, (before + answer)[len(asked) :]
    if asked.rstrip().endswith(_THINK):
        # The prompt opens the reasoning, so the model has to close it, even if the template would have dropped it.
        if _END_THINK in answer:
            return asked, answer.lstrip().removeprefix(_THINK).lstrip("\n")
        return asked, f"{reasoning}\n{_END_THINK}\n\n{answer.lstrip()}"
    if asked.rstrip().endswith(_END_THINK) and _END_THINK in answer:
        return before, answer  # A prompt that rules reasoning out cannot have led to this answer.
    return asked, answer


def _is_trained(span: Span, chat: Chat) -> bool:
    switches = {turn not in chat.untrained for turn in span.turns}
    if len(switches) > 1:
        raise ValueError("The chat template joins consecutive answers, so their 'loss' must be the same.")
    return switches.pop()


def _lost_reasoning(text: str, spans: list[Span], chat: Chat) -> Iterator[str]:
    for span in spans:
        for turn in span.turns:
            reasoning = reasoning_of(chat.messages[turn])
            if reasoning and text.find(reasoning, span.start, span.end) < 0:
                yield "last reasoning" if turn == len(chat.messages) - 1 else "earlier reasoning"


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The chat holds half of a surrogate pair, {text[error.start]!a}.") from None
    return text
