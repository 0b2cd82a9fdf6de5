"""`Template`: tokenize chats, label the assistant's turns and enforce the maximum length."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, cast

from twinkle_mcore.data_format import IGNORE_INDEX, InputFeature
from twinkle_mcore.runtime.hub import first_line, resolve_model
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.template.chat import Chat, read_chat
from twinkle_mcore.template.renderer import Renderer
from twinkle_mcore.template.spans import Span, SpanFinder

_STRATEGY_EFFECTS = {
    "raise": "refused",
    "left": "cut to their end",
    "right": "cut to their start",
    "split": "split",
    "delete": "dropped",
}
_DEFAULT_CHAT_TEMPLATE = (
    r"{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    r"{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    r"{% if add_generation_prompt %}Assistant:{% endif %}"
)
_BARE_TEXT_TEMPLATE = (
    r"{% for message in messages %}{{ message.content }}"
    r"{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
)


class Encoded(NamedTuple):
    """What became of one trajectory: its rows (none if dropped or faulty, several if split), and why."""

    features: list[InputFeature]
    too_long: bool = False
    error: ValueError | None = None


class Template:
    """Encodes chats with the chat template of `model_id`'s tokenizer."""

    def __init__(
        self,
        model_id: str | os.PathLike[str],
        use_chat_template: bool = True,
        max_length: int | None = 8192,
        truncation_strategy: str = "raise",
        default_system: str | None = None,
        enable_thinking: bool = True,
    ) -> None:
        if truncation_strategy not in _STRATEGY_EFFECTS:
            raise ValueError(
                f"Unknown truncation_strategy {truncation_strategy!r}. Choose one of {', '.join(_STRATEGY_EFFECTS)}."
            )
        if max_length is not None and (not isinstance(max_length, int) or max_length < 1):
            raise ValueError(f"max_length must be a positive integer or None, not {max_length!r}.")
        self.model_id = os.fspath(model_id)
        self.max_length = max_length
        self.truncation_strategy = truncation_strategy
        self.default_system = default_system
        self.tokenizer = _load_tokenizer(model_id)
        if not use_chat_template:
            _install(self.tokenizer, _BARE_TEXT_TEMPLATE)
        elif not self.tokenizer.chat_template:
            get_logger().info(
                f"{self.model_id} has no chat template, so turns are written as 'User: ...', 'Assistant: ...'."
            )
            _install(self.tokenizer, _DEFAULT_CHAT_TEMPLATE)
        self._renderer = Renderer(self.tokenizer, enable_thinking)
        self._span_finder = SpanFinder(self._renderer, self.tokenizer)
        self._marker_ids = {index for token, index in self.tokenizer.get_added_vocab().items() if token.strip()}
        self._warned_of_tools = False

    def encode(self, trajectory: Mapping[str, Any], add_generation_prompt: bool = False) -> InputFeature:
        """Return the trajectory's fields with `input_ids`, shifted `labels` and the other token fields added."""
        (outcome,) = self.try_encode([trajectory], add_generation_prompt)
        if outcome.error:
            raise outcome.error
        if len(outcome.features) != 1:
            raise ValueError(
                f"The chat is over max_length={self.max_length}, so truncation_strategy="
                f"{self.truncation_strategy!r} gives {len(outcome.features)} rows: use batch_encode."
            )
        self.log_truncation(outcome.too_long, 1)
        return outcome.features[0]

    def batch_encode(
        self, trajectories: Iterable[Mapping[str, Any]], add_generation_prompt: bool = False
    ) -> list[InputFeature]:
        """Encode many trajectories. With `split` and `delete` the result may have more or fewer rows."""
        outcomes = self.try_encode(trajectories, add_generation_prompt)
        for number, outcome in enumerate(outcomes, 1):
            if outcome.error:
                raise ValueError(f"Chat {number} of {len(outcomes)}: {outcome.error}")
        self.log_truncation(sum(outcome.too_long for outcome in outcomes), len(outcomes))
        return [feature for outcome in outcomes for feature in outcome.features]

    def try_encode(
        self, trajectories: Iterable[Mapping[str, Any]], add_generation_prompt: bool = False
    ) -> list[Encoded]:
        """One outcome per trajectory, from one call to the tokenizer. A faulty chat does not stop the others."""
        trajectories = list(trajectories)
        outcomes: dict[int, Encoded] = {}
        rendered: dict[int, tuple[str, list[Span]]] = {}
        for index, trajectory in enumerate(trajectories):
            try:
                rendered[index] = self._render(read_chat(trajectory, self.default_system), add_generation_prompt)
            except ValueError as error:
                outcomes[index] = Encoded([], error=error)
        tokens = self._tokenize([text for text, _ in rendered.values()])
        for (index, (_, spans)), (ids, offsets) in zip(rendered.items(), tokens, strict=True):
            outcomes[index] = self._fit(trajectories[index], ids, self._labels(ids, offsets, spans))
        return [outcomes[index] for index in range(len(trajectories))]

    def log_truncation(self, too_long: int, total: int) -> None:
        """Report how many chats the truncation strategy changed."""
        if too_long:
            effect = _STRATEGY_EFFECTS[self.truncation_strategy]
            get_logger().warning(f"{too_long:d} of {total} chats are over {self.max_length} tokens and were {effect}.")

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Token ids to text. Masked labels are left out, so `decode(labels)` shows what is trained on."""
        kept = [int(token) for token in token_ids if token != IGNORE_INDEX]
        return self.tokenizer.decode(kept, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def concat_input_feature(self, prompt_feature: Mapping[str, Any], new_tokens: Sequence[int]) -> InputFeature:
        """Append a sampled completion to an encoded prompt. Exactly the new tokens are labelled, and none is cut."""
        prompt = [int(token) for token in prompt_feature["input_ids"]]
        completion = [int(token) for token in new_tokens]
        if not prompt:
            raise ValueError("The prompt has no tokens, so nothing predicts the completion's first one.")
        fields = dict(prompt_feature)
        if fields.get("messages"):
            answer = {"role": "assistant", "content": self.decode(completion, skip_special_tokens=True)}
            fields["messages"] = [*fields["messages"], answer]
        return _feature(fields, prompt + completion, [IGNORE_INDEX] * (len(prompt) - 1) + completion + [IGNORE_INDEX])

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the tokenizer files and the chat template in use."""
        self.tokenizer.save_pretrained(os.fspath(directory))

    def _render(self, chat: Chat, add_generation_prompt: bool) -> tuple[str, list[Span]]:
        if not self._renderer.writes_tool_calls and any("tool_calls" in message for message in chat.messages):
            raise ValueError(f"The chat has tool calls, which the chat template of {self.model_id} does not write.")
        if chat.tools and not self._renderer.writes_tools and not self._warned_of_tools:
            self._warned_of_tools = True
            get_logger().warning(f"The chat template of {self.model_id} leaves the 'tools' of every chat out.")
        text, spans = (
            (self._renderer.render(chat, True), []) if add_generation_prompt else self._span_finder.render(chat)
        )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The chat holds half of a surrogate pair, {text[error.start]!a}.") from None
        return text, spans

    def _tokenize(self, texts: list[str]) -> Iterable[tuple[list[int], list[tuple[int, int]]]]:
        if not texts:
            return []
        # The chat template writes the special tokens itself; adding them again would double the BOS.
        tokens = self.tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=True, return_attention_mask=False, verbose=False
        )
        return zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)

    def _labels(self, ids: list[int], offsets: list[tuple[int, int]], spans: list[Span]) -> list[int]:
        """Every token that overlaps a span is the label of the position before it."""
        labels = [IGNORE_INDEX] * len(ids)
        for span in spans:
            first = max(bisect_right(offsets, span.start, key=itemgetter(1)), 1)
            if first < len(ids) and offsets[first][0] < span.start and ids[first] in self._marker_ids:
                first += 1  # A role marker that swallows the space after it, as Phi-3's do, is still the prompt's.
            end = max(bisect_left(offsets, span.end, key=itemgetter(0)), 1)
            labels[first - 1 : end - 1] = ids[first:end]
            if span.missing_stop and ids:
                labels[end - 1] = self.tokenizer.convert_tokens_to_ids(span.missing_stop)
        return labels

    def _fit(self, fields: Mapping[str, Any], ids: list[int], labels: list[int]) -> Encoded:
        limit = self.max_length
        if limit is None or len(ids) <= limit:
            return Encoded([_feature(fields, ids, labels)])
        if self.truncation_strategy == "raise":
            problem = (
                f"The chat has {len(ids)} tokens, over max_length={limit}: raise that, or set truncation_strategy."
            )
            return Encoded([], too_long=True, error=ValueError(problem))
        starts: dict[str, Iterable[int]] = {
            "left": [len(ids) - limit],
            "right": [0],
            "split": range(0, len(ids), limit),
            "delete": [],
        }
        windows = [slice(start, start + limit) for start in starts[self.truncation_strategy]]
        return Encoded([_feature(fields, ids[window], labels[window]) for window in windows], too_long=True)


class Qwen3_5Template(Template):
    """`Template` under the name that Twinkle programs use for Qwen3.5. Text only."""


def _feature(fields: Mapping[str, Any], ids: list[int], labels: list[int]) -> InputFeature:
    tokens = InputFeature(
        input_ids=ids,
        labels=labels,
        attention_mask=[1] * len(ids),
        position_ids=list(range(len(ids))),
        completion_mask=[int(label != IGNORE_INDEX) for label in labels],
        length=len(ids),
    )
    return cast(InputFeature, {**fields, **tokens})


def _load_tokenizer(model_id: str | os.PathLike[str]) -> Any:
    from transformers import AutoTokenizer

    folder = resolve_model(model_id, weights=False)
    # Given only a config, transformers builds an empty tokenizer that turns every text into nothing.
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")):
        raise FileNotFoundError(f"{model_id} has no tokenizer files.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library reports a damaged file as a bare Exception.
        raise ValueError(f"The tokenizer of {model_id} could not be loaded: {first_line(error)}") from None
    if not tokenizer.is_fast:
        raise ValueError(f"The tokenizer of {model_id} gives no character offsets: it needs a tokenizer.json.")
    return tokenizer


def _install(tokenizer: Any, chat_template: str) -> None:
    """Give the tokenizer one of our templates, which begins with BOS if the model was trained with one."""
    if tokenizer.eos_token is None:
        raise ValueError("The tokenizer has no EOS token to end an answer with.")
    adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    tokenizer.chat_template = "{{ bos_token }}" * adds_bos + chat_template
