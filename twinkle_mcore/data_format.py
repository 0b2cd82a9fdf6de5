"""The plain values that pass between datasets, templates, models, losses and samplers."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

from twinkle_mcore.runtime.checks import non_negative, positive_int

if TYPE_CHECKING:
    from torch import Tensor

IGNORE_INDEX = -100
"""The label of a position that is not trained on."""

PAIR_SIDES = ("chosen", "rejected")
"""The fields of an encoded preference row, each an `InputFeature`, in the order in which batches alternate them."""


class FunctionSpec(TypedDict, total=False):
    name: str
    description: str
    parameters: dict[str, Any] | str


class Tool(TypedDict, total=False):
    """A function that the assistant may call."""

    type: Literal["function"]
    function: FunctionSpec


class FunctionCall(TypedDict, total=False):
    name: str
    arguments: dict[str, Any] | str


class ToolCall(TypedDict, total=False):
    """One call that the assistant makes."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict, total=False):
    """One turn of a chat."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]]
    tool_calls: list[ToolCall]
    tool_call_id: str
    reasoning_content: str


class Trajectory(TypedDict, total=False):
    """A chat before it is encoded."""

    messages: list[Message]
    tools: list[Tool]
    user_data: list[tuple[str, str]]
    images: list[Any]
    videos: list[Any]
    audios: list[Any]
    prompt: str


class InputFeature(TypedDict, total=False):
    """One unpadded sample. Labels are already shifted: `labels[i]` is the target after `input_ids[i]`."""

    input_ids: list[int]
    labels: list[int]
    attention_mask: list[int]
    position_ids: list[int]
    completion_mask: list[int]
    length: int


class ModelOutput(TypedDict, total=False):
    """The result of a forward pass. `logps` and `logits` have one entry per sample, aligned with its labels."""

    loss: float
    logps: "list[Tensor]"
    logits: "list[Tensor] | None"


class LossOutput(TypedDict):
    """A loss as a sum and a count, so that it can be divided once by the count over all micro-batches and ranks."""

    loss: "Tensor"
    num_tokens: "int | Tensor"
    weight: "NotRequired[float | Tensor]"


type StopReason = Literal["length", "stop", "abort", "error"]
type TokenLogprobs = list[tuple[int, float]]


@dataclass
class SamplingParams:
    """How to continue a prompt. docs/sampling.md describes each field."""

    max_tokens: int | None = None
    seed: int | None = None
    stop: str | Sequence[str | int] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    num_samples: int = 1

    def __post_init__(self) -> None:
        for name in ("max_tokens", "logprobs", "prompt_logprobs"):
            if (value := getattr(self, name)) is not None and not (_is_whole(value) and value >= 0):
                raise ValueError(f"{name} must be None or a whole number of at least 0, not {value!r}.")
        if self.seed is not None and not _is_whole(self.seed):
            raise ValueError(f"seed must be None or a whole number, not {self.seed!r}.")
        if not _is_whole(self.top_k) or not (self.top_k == -1 or self.top_k >= 1):
            raise ValueError(f"top_k must be a whole number of at least 1, or -1 for all tokens, not {self.top_k!r}.")
        non_negative("temperature", self.temperature)
        if not 0 < non_negative("top_p", self.top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if not non_negative("repetition_penalty", self.repetition_penalty):
            raise ValueError("repetition_penalty must be above 0; 1 is no penalty.")
        positive_int("num_samples", self.num_samples)
        if not all(stop if isinstance(stop, str) else _is_whole(stop) and stop >= 0 for stop in self.stops):
            raise ValueError(f"stop takes strings that are not empty and token ids, not {self.stop!r}.")

    @property
    def stops(self) -> list[Any]:
        """`stop` as a list."""
        return [] if self.stop is None else list(self.stop) if isinstance(self.stop, list | tuple) else [self.stop]


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@dataclass
class SampledSequence:
    """One completion. `token_logprobs` has each sampled token's own value, whatever `logprobs` was asked to hold."""

    stop_reason: StopReason
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None = None
    decoded: str | None = None
    new_input_feature: InputFeature | None = None
    token_logprobs: list[float] | None = None


@dataclass
class SampleResponse:
    """The completions of one prompt. Nothing predicts a prompt's first token, so its scores begin with None."""

    sequences: list[SampledSequence]
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[float | None] | None = None
    topk_prompt_logprobs: list[TokenLogprobs | None] | None = None

    def get(self, key: str, default: Any = None) -> Any:
        """A field of the first sequence's row, so that a reward written for trajectories can read a response."""
        return (self.sequences[0].new_input_feature or {}).get(key, default)
