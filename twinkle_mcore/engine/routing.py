"""Carry samples to the data rank that the plan chose, and their results back."""

from collections.abc import Sequence
from itertools import accumulate

import torch.distributed as dist

from twinkle_mcore.engine.planner import Plan
from twinkle_mcore.runtime.messages import exchange_values


class Routing:
    def __init__(self, plan: Plan, group: dist.ProcessGroup) -> None:
        self._group = group
        self._home = [rank for rank, count in enumerate(plan.counts) for _ in range(count)]
        self._runner = {sample: rank for rank, share in enumerate(plan.assigned) for sample in share}
        first = [0, *accumulate(plan.counts)][group.rank()]
        self._passed = range(first, first + plan.counts[group.rank()])
        self._running = plan.assigned[group.rank()]
        self._moves = any(self._runner[sample] != home for sample, home in enumerate(self._home))

    def to_runners[T](self, items: list[T]) -> list[T]:
        """From one item per sample passed here to one per sample run here."""
        return self._move(items, self._passed, [self._runner[sample] for sample in self._passed], self._running)

    def to_homes[T](self, items: list[T]) -> list[T]:
        return self._move(items, self._running, [self._home[sample] for sample in self._running], self._passed)

    def _move[T](self, items: list[T], held: Sequence[int], ranks: list[int], wanted: Sequence[int]) -> list[T]:
        if not self._moves:
            return items
        outgoing: list[dict[int, T]] = [{} for _ in range(self._group.size())]
        for sample, rank, item in zip(held, ranks, items, strict=True):
            outgoing[rank][sample] = item
        arrived, outgoing[self._group.rank()] = outgoing[self._group.rank()], {}
        for parcel in exchange_values(outgoing, self._group):
            arrived |= parcel
        return [arrived[sample] for sample in wanted]
