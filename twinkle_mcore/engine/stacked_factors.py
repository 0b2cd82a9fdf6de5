"""Stack LoRA's factors once a call, and add up their gradients, for all like layers at a time.

Layer by layer, and through Megatron's hook on each parameter, that is over a third of a step's kernel launches.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from twinkle_mcore.layers.adapter import AdapterWeights, LoraSite

# Bounds the memory of gradients that wait to be added.
_MOST_WAITING_ELEMENTS = 2**24

type _Side = Literal["a", "b"]


class _Block(NamedTuple):
    """Where one pair lies in its site's stacked factors."""

    ranks: slice
    rows: Tensor | slice
    ratio: float  # of its scale to the site's


def _blocks(site: LoraSite) -> Iterator[_Block]:
    rank = row = 0
    for pair in site.factors:
        ranks, rows = slice(rank, rank + len(pair.a)), slice(row, row + len(pair.b))
        ratio = 1.0 if pair.scale == site.scale else pair.scale / site.scale
        yield _Block(ranks, rows if site.rows is None else site.rows[rows], ratio)
        rank, row = ranks.stop, rows.stop


@torch.no_grad()
def _stacked(sites: Sequence[LoraSite]) -> tuple[Tensor, Tensor]:
    """[sites, rank, in] and [sites, out, rank]. B lies by columns, as the ops read it and return its gradient."""
    a = torch.cat([pair.a for site in sites for pair in site.factors]).unflatten(0, (len(sites), -1))
    b = a.new_zeros(*a.shape[:2], sites[0].out_features).mT
    for index, block in enumerate(_blocks(sites[0])):
        values = torch.stack([site.factors[index].b for site in sites])
        b[:, block.rows, block.ranks] = values if block.ratio == 1 else values * block.ratio
    return a, b


def _add_to_sums(sites: Sequence[LoraSite], side: _Side, gradients: list[Tensor]) -> None:
    whole = torch.stack(gradients) if side == "a" else torch.stack([gradient.T for gradient in gradients]).mT
    for index, block in enumerate(_blocks(sites[0])):
        part = whole[:, block.ranks] if side == "a" else whole[:, block.rows, block.ranks]
        if not part.numel():
            continue
        # CUDA adds many tensors in one launch only if they are like their sums in dtype and strides.
        part = torch.empty(part.shape, dtype=torch.float32, device=part.device).copy_(part)
        sums = [vars(getattr(site.factors[index], side))["main_grad"] for site in sites]
        torch._foreach_add_(sums, part.unbind(), alpha=1 if side == "a" else block.ratio)


class _Waiting:
    """Gradients that have arrived. It refers to no stacked tensor, so their hooks make no cycle."""

    def __init__(self, groups: Sequence[Sequence[LoraSite]]) -> None:
        self._groups, self._elements = groups, 0
        self._gradients: defaultdict[tuple[int, _Side], dict[int, Tensor]] = defaultdict(dict)

    def take(self, group: int, side: _Side, member: int, leaf: Any) -> None:
        if member in self._gradients.get((group, side), ()) or self._elements >= _MOST_WAITING_ELEMENTS:
            self.add_to_sums()
        self._gradients[group, side][member], leaf.grad = leaf.grad, None
        self._elements += leaf.numel()

    def add_to_sums(self) -> None:
        while self._gradients:
            (group, side), arrived = self._gradients.popitem()
            _add_to_sums([self._groups[group][member] for member in arrived], side, list(arrived.values()))
        self._elements = 0


class StackedFactors:
    """`weights` stands for the adapter until that changes. Call `add_gradients` after the last backward pass."""

    def __init__(self, adapter: AdapterWeights, trains: bool) -> None:
        self.weights = replace(adapter, lora=dict(adapter.lora))
        groups = [[adapter.lora[module] for module in modules] for modules in adapter.alike]
        self._waiting = _Waiting(groups)
        for group, (modules, sites) in enumerate(zip(adapter.alike, groups, strict=True)):
            for member, (a, b) in enumerate(zip(*_stacked(sites), strict=True)):
                if trains:
                    a, b = self._leaf(a, group, "a", member), self._leaf(b, group, "b", member)
                self.weights.lora[modules[member]] = replace(sites[member], stack=(a, b))

    def _leaf(self, values: Tensor, group: int, side: _Side, member: int) -> Tensor:
        leaf = values.detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(partial(self._waiting.take, group, side, member))
        return leaf

    def add_gradients(self) -> None:
        self._waiting.add_to_sums()
