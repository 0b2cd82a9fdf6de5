"""The names and shapes that tensors have in published files, where they differ from a loaded model's."""

import bisect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from twinkle_mcore.bridge.tiles import Box, Shapes, Tile, whole_box

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


class Stored(NamedTuple):
    """A tensor in a file, which is the rows of a loaded one from `first_row` on."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0


@dataclass(frozen=True, kw_only=True)
class StoredNames:
    renames: tuple[tuple[str, str], ...] = ()  # a regular expression in a loaded name, and what files have there
    other_renames: tuple[tuple[str, str], ...] = ()  # the same, for files that were saved again
    per_expert: tuple[str, str, str] | None = None  # an expert's gate, up and down, where files hold them apart
    stacked_when_published: bool = False  # and so `per_expert` only for files that were saved again
    derived: tuple[str, ...] = ("rotary_emb.inv_freq",)  # endings of stored tensors that follow from the config
    carried: tuple[str, ...] = ()  # beginnings of those that are not trained, but that an export must keep
    carries_extra_layers: bool = False  # numbered on from the last, for multi-token prediction

    def forms(self, name: str, shape: tuple[int, ...]) -> list[list[Stored]]:
        """The ways in which a file may hold the tensor, the published one first."""
        spellings = dict.fromkeys([_renamed(name, self.renames), name, _renamed(name, self.other_renames)])
        return [form for spelling in spellings for form in self._forms_named(spelling, shape)]

    def _forms_named(self, name: str, shape: tuple[int, ...]) -> list[list[Stored]]:
        forms = [[Stored(name, shape)]]
        if self.per_expert and (stacked := _STACKED.fullmatch(name)):
            leaves = self.per_expert[:2] if stacked[2] == "gate_up_proj" else self.per_expert[2:]
            height = shape[1] // len(leaves)
            names = [f"{stacked[1]}.{expert}.{leaf}.weight" for expert in range(shape[0]) for leaf in leaves]
            apart = [Stored(own, (height, shape[2]), index * height) for index, own in enumerate(names)]
            forms.insert(self.stacked_when_published, apart)
        return forms

    def is_carried(self, name: str, layers: int) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name) if self.carries_extra_layers else None
        return name.startswith(self.carried) or (layer is not None and int(layer[1]) >= layers)


def _renamed(name: str, renames: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


class StoredLayout:
    """How one checkpoint holds each tensor: in the form whose names are `present`, or else as published."""

    def __init__(self, names: StoredNames, shapes: Shapes, present: Collection[str] = ()) -> None:
        self.stored: Mapping[str, list[Stored]] = {
            name: next((form for form in forms if form[0].name in present), forms[0])
            for name, shape in shapes.items()
            for forms in [names.forms(name, shape)]
        }

    def shapes(self, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """Of the stored tensors that make up these loaded ones."""
        return {own.name: own.shape for name in names for own in self.stored[name]}

    def split(self, tile: Tile) -> Iterator[Tile]:
        """The same memory, as tiles of stored tensors."""
        stored = self.stored[tile.name]
        for own in stored[bisect.bisect_right(stored, tile.box.row, key=lambda own: own.first_row) - 1 :]:
            shared = tile.box.overlap(whole_box(own.shape)._replace(row=own.first_row))
            if shared is None:
                return
            box = Box(shared.row - own.first_row, shared.column, shared.rows, shared.columns)
            yield Tile(own.name, own.shape, box, tile.values[shared.within(tile.box)])
