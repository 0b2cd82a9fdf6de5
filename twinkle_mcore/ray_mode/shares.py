"""Divide a driver's batch between data ranks, and put their results together again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from twinkle_mcore.ray_mode.team import Team
from twinkle_mcore.runtime.arrays import as_array, is_sequence
from twinkle_mcore.runtime.mesh import DeviceMesh

type Rows = Sequence[Mapping[str, Any]]

_BY_PAIR = ("ref_chosen_logps", "ref_rejected_logps")
_BY_SAMPLE = ("logps", "logits", "predictions")


def run_by_data_rank(
    team: Team, mesh: DeviceMesh, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
) -> list[Any]:
    """One tuple of arguments, and one result, for each data rank."""
    data_ranks = [mesh.data_rank_of(rank) for rank in range(mesh.world_size)]
    pending = team.start(function, [arguments[data_rank] for data_rank in data_ranks])
    return [pending.result(data_ranks.index(data_rank)) for data_rank in range(mesh.data_world_size)]


@dataclass(frozen=True)
class Shares:
    """Contiguous runs of whole units, such as pairs. Lower ranks take the remainder."""

    slices: list[slice]
    widths: list[int]  # of each row; 0 for a chat that is still to be encoded

    @classmethod
    def of(cls, rows: Rows, ranks: int, unit: int = 1) -> "Shares":
        each, extra = divmod(-(-len(rows) // unit), ranks)
        ends = accumulate((unit * (each + (rank < extra)) for rank in range(ranks)), initial=0)
        widths = [len(ids) if is_sequence(ids := row.get("input_ids", 0)) else 0 for row in rows]
        return cls([slice(*bounds) for bounds in pairwise(ends)], widths)

    def keywords(self, given: Mapping[str, Any], aligns: bool) -> list[dict[str, Any]]:
        """`aligns` is for a loss that reads a matrix as wide as the longest row by position."""
        return [self._share(given, "", own, aligns) for own in self.slices]

    def _share(self, value: Any, name: str, own: slice, aligns: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: self._share(inner, key, own, aligns) for key, inner in value.items()}
        if not is_sequence(value) or name == "expert_load":  # in a result that is passed on, it is by layer
            return value
        unit, units = (2, "pairs") if name in _BY_PAIR else (1, "samples")
        if len(value) != (count := len(self.widths) // unit):
            raise ValueError(f"The loss keyword {name} has {len(value)} entries, but `inputs` has {count} {units}.")
        part = value[own.start // unit : own.stop // unit]
        if isinstance(part, list | tuple):
            return part
        if aligns and part.ndim > 1 and all(self.widths) and part.shape[1] == max(self.widths, default=0):
            part = part[:, : max(self.widths[own], default=0)]
        # A copy, or pickling would send the whole tensor.
        return part if isinstance(part, np.ndarray) else part.detach().to("cpu", copy=True)


def joined_outputs(outputs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    whole = dict(outputs[0])
    for name in _BY_SAMPLE:
        if any(output.get(name) is not None for output in outputs):
            whole[name] = [entry for output in outputs for entry in output.get(name) or ()]
    return whole


def prompt_places(rows: Rows, ranks: int) -> list[list[int]]:
    """Equal prompts go to one rank: they share a prefill, and apart they would share their seeds."""
    alike: dict[object, list[int]] = {}
    for place, row in enumerate(rows):
        alike.setdefault(_prompt(row), []).append(place)
    places: list[list[int]] = [[] for _ in range(ranks)]
    for group in alike.values():
        min(places, key=len).extend(group)
    return places


def _prompt(row: Mapping[str, Any]) -> object:
    if row.get("input_ids") is None:
        return repr([row.get(name) for name in ("messages", "tools", "prompt")])
    ids, mask = as_array(row["input_ids"]), row.get("attention_mask")
    if mask is not None and as_array(mask).shape == ids.shape:
        ids = ids[as_array(mask) != 0]
    return repr(ids.tolist())
