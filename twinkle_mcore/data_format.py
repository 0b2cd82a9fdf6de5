"""The plain dicts that pass between datasets, templates, models and losses."""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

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
