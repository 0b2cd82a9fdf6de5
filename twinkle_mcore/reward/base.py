"""The interface of a reward, and how to read what it is given."""

from collections.abc import Callable, Mapping
from typing import Any

from twinkle_mcore.data_format import SampleResponse


class Reward:
    """Subclass it and define `__call__(trajectories, ground_truths)`, which returns a float for each trajectory."""

    __call__: Callable[..., list[float]]


def rows_of(item: Any) -> list[Mapping[str, Any]]:
    """A trajectory as it is, or one for each sequence of a sampler's response."""
    if isinstance(item, SampleResponse):
        return [
            {"messages": [{"role": "assistant", "content": sequence.decoded}], **(sequence.new_input_feature or {})}
            for sequence in item.sequences
        ]
    if not isinstance(item, Mapping):
        raise TypeError(f"A reward takes a list of trajectories or of sampler responses, not of {type(item).__name__}.")
    return [item]


def completion_of(row: Mapping[str, Any]) -> str:
    """The text of the last assistant message."""
    answers = [message for message in row.get("messages") or () if message.get("role") == "assistant"]
    if not answers:
        raise ValueError("A trajectory has no assistant message to reward.")
    content = answers[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def find_ground_truth(row: Mapping[str, Any]) -> Any:
    return dict(row.get("user_data") or ()).get("ground_truth", row.get("ground_truth"))


def ground_truth_of(row: Mapping[str, Any]) -> str:
    if (truth := find_ground_truth(row)) is None:
        raise ValueError("A trajectory has no `ground_truth` in its `user_data`. Add it there, or pass ground_truths.")
    return str(truth)
